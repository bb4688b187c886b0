"""Addresses that people saved from a release still open the same view."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import gradwatch as gw
from tests.app.browser import browser_for_tests
from tests.app.visitor import visiting
from tests.release.test_pytorch_fixtures import RUNS as PYTORCH_RUNS
from tests.synthetic import write_log

RUNS = Path(__file__).parents[1] / "fixtures" / "release-d51d9b2" / "runs"


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    """Opens an address, and gives the visitor."""
    logs = tmp_path_factory.mktemp("served") / "logs"
    write_log(logs / "other", {"mine/fc/size": [1.0, 2.0, 4.0]})
    command = [sys.executable, "-m", "gradwatch", "serve", RUNS, PYTORCH_RUNS, logs, "--port", "0"]
    with (
        browser_for_tests() as browser,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            with visiting(browser.new_page(), address) as visitor:

                def go(url, title):
                    visitor.page.goto(address + url)
                    visitor.arrives_at(title)
                    return visitor

                yield go
        finally:
            server.kill()


def test_run_and_steps(go):
    visitor = go("/?run=runs/unfrozen&steps=2-5", "Overview")
    assert visitor.traces("global-norm")["global norm"]["x"] == [2, 3, 4, 5]
    visitor = go(f"/?run={RUNS / 'unfrozen'}&steps=9-", "Overview")
    assert visitor.traces("global-norm")["global norm"]["x"] == [9, 10, 11]


def test_match_var_stat_and_at(go):
    view = "run=runs/with_a_chain&match=.*/kernel&var=body/kernel&stat=rms&at=applied"
    visitor = go(f"/variables?{view}", "Variables")
    expect(visitor.rows("heatmap")).to_have_count(2)
    expected = gw.open_run(RUNS / "with_a_chain").stats("body/kernel", at="applied")["rms"]
    np.testing.assert_allclose(visitor.traces("lines")["body/kernel"]["y"], expected, 1e-6)


def test_attempt(go):
    visitor = go("/variables?run=runs/restarted&attempt=0&var=head/bias", "Variables")
    expected = gw.open_run(RUNS / "restarted", attempt=0).stats("head/bias")["norm"]
    np.testing.assert_allclose(visitor.traces("lines")["head/bias"]["y"], expected, 1e-6)


def test_tag(go):
    visitor = go("/variables?run=logs/other&tag=mine/<var>/size", "Variables")
    assert visitor.traces("lines")["fc"]["y"] == [1, 2, 4]


def test_the_other_pages_with_step_and_with(go):
    go("/non-finite?run=runs/failed&step=8", "Non-finite").reads("body/kernel")
    go("/rules?run=runs/with_a_chain&step=0", "Rules").reads("GlobalNormClip")
    visitor = go("/compare?run=runs/mixed&with=runs/failed&with=runs/unfrozen", "Compare")
    assert set(visitor.traces("global_norm")) >= {"runs/mixed", "runs/failed", "runs/unfrozen"}


def test_layers_with_layer_stat_and_step(go):
    visitor = go("/layers?run=pytorch/guarded&layer=body&stat=max_abs&step=7", "Layers")
    expected = gw.open_run(PYTORCH_RUNS / "guarded").activations("body")["max_abs"]
    np.testing.assert_allclose(visitor.traces("layer-lines")["body"]["y"], expected, 1e-6)
    visitor.reads("The data at step 7")


def test_runs_with_folder_pick_sort_and_order(go):
    view = f"folder={PYTORCH_RUNS}&pick=guarded&pick=large&sort=parameters&order=descending"
    visitor = go(f"/runs?{view}", "Runs")
    visitor.reads("Compare 2 runs")
    expect(visitor.page.get_by_test_id("stProgress")).to_have_count(0)
    expect(visitor.page.locator("[role=grid] tbody tr")).to_contain_text(["large", "guarded"])


def test_compare_with_metric(go):
    visitor = go("/compare?run=pytorch/guarded&with=pytorch/large&metric=output_rms", "Compare")
    expected = gw.open_run(PYTORCH_RUNS / "large").scalars("output_rms")["value"]
    np.testing.assert_allclose(visitor.traces("metric-0")["pytorch/large"]["y"], expected, 1e-6)
