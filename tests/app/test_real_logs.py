"""Public logs of other tools, which are kept outside the project."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gradwatch.dashboard.child import running_dashboard
from tests.app.visitor import PAGES

LOGS = Path(__file__).parents[3] / "shared" / "logs"
if not LOGS.is_dir():
    pytest.skip("The public logs are not in ../shared/logs.", allow_module_level=True)
RUNS = json.loads((LOGS / "expected.json").read_text())["runs"]


@pytest.fixture(scope="module")
def address():
    with running_dashboard([str(LOGS)], port=0) as url:
        yield url


@pytest.mark.parametrize("expected", RUNS, ids=lambda run: run["name"])
def test_a_real_log_draws_on_the_pages(visitor, expected):
    visitor.open("Compare", run=expected["name"], **{"with": "hf-trainer"})
    if expected["name"] == "gan-grad-norms":
        visitor.sidebar.get_by_text("Other logs").click()
        visitor.type("Add a tag pattern", "meta/gradient/<var>/norm/value")
        visitor.reads("3 variables")
    variables = expected["gradient_variables"]
    # Layers shows only probes, which no other tool writes.
    for title in (title for title in reversed(PAGES) if title != "Layers"):
        if title != "Compare":
            visitor.go_to(title)
        expect(visitor.page.locator(".gw-title")).to_have_text(expected["name"])
        expect(visitor.main.locator(".gw-banner.gw-error:not(.gw-verdict)")).to_have_count(0)
        if not variables:
            visitor.reads("GradWatch(logdir)")
        if expected["scalar_points"] and title != "Rules":
            expect(visitor.main.locator(".main-svg").first).to_be_visible()
        if title == "Overview" and expected["ends_inside_a_record"]:
            visitor.reads("ends inside a record")
        if title == "Variables" and variables:
            expect(visitor.rows("heatmap")).to_have_count(len(variables))
            estimated = "(estimated)" in visitor.chart("heatmap").inner_text()
            assert estimated == (expected["name"] == "allennlp")
        if title == "Non-finite" and expected["first_nonfinite"]:
            assert "NaN or Inf" in visitor.traces("scalar")
