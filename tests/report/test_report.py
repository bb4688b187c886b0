import html
import re
import tracemalloc
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import gradwatch as gw
from gradwatch.cli import app
from gradwatch.report import findings, page
from tests.app.browser import browser_for_tests
from tests.probed import SOURCE, probe, write_forward_nan, write_probed
from tests.runs.storage.test_places import s3  # noqa: F401
from tests.synthetic import Attempt, steady, write_log, write_run

HOSTILE = "</script><img src=x><b>a</b>/kernel"


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


@pytest.fixture
def runs(tmp_path):
    norms = steady(200)
    norms[60, 0], norms[150, 2] = 1e4, np.nan
    names = ["first/kernel", "first/bias", HOSTILE, "last/kernel"]
    file = write_run(tmp_path / "runs/<b>ours", norms, names=names, chain=[gw.GlobalNormClip(1e5)])
    file.write_bytes(file.read_bytes() + b"cut short")
    write_log(tmp_path / "runs/theirs", {"mine/fc": [1, 2, 3], "loss": [2, 1, np.nan]})
    return tmp_path / "runs"


def test_a_log_with_variables_but_no_size_is_reported(tmp_path):
    write_log(tmp_path / "means", {"gradient_mean/fc.weight": [0.1, 0.2, np.nan]})
    assert report(tmp_path / "means", "-o", tmp_path / "report.html").exit_code == 0
    assert "means" in (tmp_path / "report.html").read_text()


def test_the_report_draws_offline_with_names_as_text(runs, tmp_path):
    output = tmp_path / "report.html"
    assert report(runs, "-o", output, "--tag", "mine/<var>").exit_code == 0
    with browser_for_tests() as browser:
        browser.set_offline(True)
        page, requests, complaints = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.goto(output.as_uri())
        ours, theirs = page.locator("section").all()
        expect(ours.locator(".gw-verdict")).to_contain_text(f"NaN or Inf in {HOSTILE}, at step 150")
        for chart in ("Step 150, stage by stage", "by variable and step", "Which rule hit"):
            expect(
                ours.locator("figure", has_text=chart).locator(".hm image").first
            ).to_be_visible()
        expect(theirs.locator("figure", has_text="by variable and step")).to_contain_text("fc")
        expect(page.locator("figure .js-plotly-plot")).to_have_count(page.locator("figure").count())
        expect(page.locator("img, b")).to_have_count(0)
        assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [page.url]
        assert complaints == []


def test_the_report_has_every_finding_and_no_local_path(runs, tmp_path):
    report(runs / "<b>ours", "-o", tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert (
        text.count('<div class="gw-finding') == len(gw.diagnose(gw.open_run(runs / "<b>ours"))) > 1
    )
    assert "ends inside a record" in text
    assert tmp_path.name not in text


def words_of(file):
    """What a reader sees, less the charts."""
    body = re.sub(r"<(script|style).*?</\1>", "", file.read_text(), flags=re.DOTALL)
    assert "<img" not in body
    return html.unescape(re.sub(r"(<[^>]*>)+", "|", body))


def test_a_report_on_a_bucket_has_title_date_origin_and_layers(s3, tmp_path):  # noqa: F811
    files = {
        "nan": write_forward_nan(tmp_path / "nan"),
        "dead": write_probed(tmp_path / "dead", probe(0), probe(299, dead_fraction=0.97)),
        "raw": write_probed(tmp_path / "raw", probe(0, inputs=1000.0)),
    }
    for name, file in files.items():
        s3(f"sweep/{name}/{file.name}", file.read_bytes())
    assert report("s3://logs/sweep", "-o", tmp_path / "a.html").exit_code == 0
    text = words_of(tmp_path / "a.html")
    written = re.search(r"Gradient report: 3 runs\|(.*?) UTC", text)[1]
    age = datetime.now(UTC) - datetime.strptime(f"{written}+0000", "%Y-%m-%d, %H:%M%z")
    assert timedelta(0) <= age < timedelta(hours=1)
    assert "|dense_0|→|✕|gain|→|dense_1|" in text
    assert f"model.py:41|\N{EN SPACE}|{SOURCE}|Op|Log|Rows of the batch|5, 9|" in text
    assert "Share of dead units by depth at step 299" in text
    assert "|inputs|32 x 4|float64|" in text
    assert text.count("Output RMS by layer and step") == 3
    assert not re.search("s3://|127.0.0.1|/home/me", text)


def test_the_report_says_which_steps_each_share_is_over(tmp_path):
    for first_step, clip in [(0, 1), (80, 1), (180, 9)]:
        write_run(
            tmp_path / "run", steady(), chain=[gw.GlobalNormClip(clip)], first_step=first_step
        )
    report(tmp_path / "run", "-o", tmp_path / "a.html")
    text = words_of(tmp_path / "a.html")
    assert re.findall(r"Over steps (\d+) to (\d+)", text) == [("0", "179"), ("180", "279")]
    assert "A restart replaced steps 80 to 99 of attempt 0." in text


def test_a_new_kind_of_finding_gets_its_words_and_its_chart(tmp_path, monkeypatch):
    write_run(tmp_path / "run", steady())
    found = gw.Finding("sign_flip", "warning", ["dense_1/bias"], 40, "It flipped.", "", stat="rms")
    monkeypatch.setattr(findings, "diagnose", lambda run: [found])
    assert report(tmp_path / "run", "-o", tmp_path / "a.html").exit_code == 0
    text = (tmp_path / "a.html").read_text()
    assert "Sign flip in dense_1/bias, from step 40" in text
    assert "Gradient RMS of the chosen variables" in text


@pytest.mark.parametrize(
    ("path", "output", "words"),
    [
        ("missing", "a.html", "does not exist"),
        ("empty", "a.html", "no event files"),
        ("runs", "a.pdf", "in .html"),
        ("runs", "nowhere/a.html", "Cannot write"),
    ],
)
def test_bad_input_gives_one_message_and_exit_2(runs, tmp_path, path, output, words):
    (tmp_path / "empty").mkdir()
    result = report(tmp_path / path, "-o", tmp_path / output)
    [message] = result.output.splitlines()
    assert (result.exit_code, words in message) == (2, True)
    assert not (tmp_path / output).exists()


def test_many_runs_are_all_ranked_and_only_the_worst_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_DRAWN", 2)
    failed = steady()
    failed[50:] = np.nan
    for name, norms in {
        "a": steady(),
        "b": steady() * [0, 1, 1, 1],
        "c": steady(),
        "d": failed,
    }.items():
        write_run(tmp_path / "runs" / name, norms)
    newer = Attempt(tmp_path / "runs" / "e").phase(steady())
    newer.writer.add_manifest(replace(newer.manifest, format_version=2))
    newer.writer.flush()

    result = report(tmp_path / "runs", "-o", tmp_path / "all.html")
    text = (tmp_path / "all.html").read_text()
    rows = re.findall(r"</td><td>(<a .*?>)?(\w)(?:</a>)?</td>.*?</span>(\w+)", text)
    assert [(name, bool(link), word) for link, name, word in rows] == [
        ("e", False, "Could"),
        ("d", True, "NaN"),
        ("b", True, "Dead"),
        ("a", False, "No"),
        ("c", False, "No"),
    ]
    assert re.findall(r'<section id="run-\d">.*?gw-title">(\w)', text) == ["d", "b"]
    assert (result.exit_code, "Upgrade" in result.stderr, tmp_path.name in text) == (2, True, False)


def test_memory_does_not_grow_with_the_number_of_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_DRAWN", 0)
    monkeypatch.setattr(page, "get_plotlyjs", str)
    file = write_run(tmp_path / "one", steady(10_000, 2))
    peaks = {}
    for count in (2, 12):
        for index in range(count):
            (folder := tmp_path / str(count) / str(index)).mkdir(parents=True)
            (folder / file.name).hardlink_to(file)
        tracemalloc.start()
        assert report(tmp_path / str(count), "-o", tmp_path / "all.html").exit_code == 0
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[12] < 1.5 * peaks[2]
