"""The ways to start the dashboard, and the places that it can be started on."""

import re
import shutil
from pathlib import Path

import plotly.graph_objects as go
import s3fs
from moto.server import ThreadedMotoServer
from playwright.sync_api import expect

from gradwatch import charts
from gradwatch.dashboard.server import LOOPBACK, choose_port
from tests.app.visitor import PAGES, started, visiting
from tests.charts.test_layers import write_probes
from tests.synthetic import Attempt, steady, write_log

APP = Path(__file__).parents[2] / "app"


def streamlit_run(*arguments, cwd):
    return started(
        "streamlit", "run", APP, f"--server.port={choose_port(LOOPBACK, 0)}", *arguments, cwd=cwd
    )


def test_streamlit_run_opens_on_the_sample_runs(page, tmp_path):
    with streamlit_run(cwd=tmp_path) as address, visiting(page, address) as visitor:
        visitor.open()
        visitor.choose("Run", "nan-spread")
        expect(visitor.page.locator(".gw-verdict")).to_contain_text("NaN or Inf")
        for title in list(PAGES)[1:]:
            visitor.go_to(title)
            expect(visitor.main.locator(".main-svg").first).to_be_visible()


def test_plotly_holds_the_traces_of_our_charts_and_is_not_cached_for_other_apps(visitor, folder):
    Attempt(folder).phase(steady())
    visitor.open(run=folder.name)
    visitor.traces("global-norm")
    sources = "".join(file.read_text() for file in Path(charts.__file__).parent.rglob("*.py"))
    used = set(re.findall(r'"type": "(\w+)"', sources)) & set(go.layout.template.Data())
    assert set(visitor.page.evaluate("Object.keys(Plotly.PlotSchema.get().traces)")) == used

    script = visitor.page.locator("link[href*=PlotlyChart]").first.evaluate("link => link.href")
    headers = visitor.page.request.get(script).headers
    assert headers["cache-control"] == "no-cache"
    again = visitor.page.request.get(script, headers={"if-none-match": headers["etag"]})
    assert again.status == 304


def test_a_missing_and_then_empty_folder_is_followed_until_it_gains_a_run(page, tmp_path):
    with (
        streamlit_run("--", "--logdir", "runs", cwd=tmp_path) as address,
        visiting(page, address) as visitor,
    ):
        visitor.open()
        visitor.reads("runs does not exist")
        (tmp_path / "runs").mkdir()
        visitor.reads("There are no runs in")
        attempt = Attempt(tmp_path / "runs" / "first")
        expect(visitor.page.locator(".gw-title")).to_have_text("first")
        attempt.phase(steady(25))
        assert len(visitor.traces("global-norm")["global norm"]["x"]) == 25
        shutil.rmtree(tmp_path / "runs" / "first")
        visitor.reads("There is no run at 'first'")
        visitor.settles()


def test_serve_reads_a_bucket_with_the_users_tag_pattern(page, tmp_path):
    s3 = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
    s3.start()
    try:
        endpoint = f"http://{LOOPBACK}:{s3.get_host_and_port()[1]}"
        env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        bucket = s3fs.S3FileSystem(key="dummy", secret="dummy", endpoint_url=endpoint)
        bucket.mkdir("served")  # moto keeps buckets for the whole process, so the name is its own
        ours = Attempt(tmp_path / "ours").phase(steady())
        write_probes(ours, [0], steady(1, 2), ["dense_0", "dense_1"])
        for name, file in [
            ("ours", ours.path),
            ("theirs", write_log(tmp_path / "theirs", {"mine/fc/size": [1, 2, 3]})),
        ]:
            bucket.put_file(file, f"served/{name}/{file.name}")
        options = ["--port", 0, "--tag", "mine/<var>/size"]
        with (
            started("gradwatch", "serve", "s3://served", *options, env=env) as address,
            visiting(page, address) as visitor,
        ):
            visitor.open("Variables")
            expect(visitor.rows("heatmap")).to_have_count(4)
            visitor.go_to("Layers")
            visitor.sees_rows("layers", ["dense_0", "dense_1"])
            visitor.go_to("Variables")
            visitor.choose("Run", "theirs")
            visitor.sees_rows("heatmap", ["fc"])
    finally:
        s3.stop()
