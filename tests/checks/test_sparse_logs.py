"""A log that was written every 50 steps knows no exact first step, and no count of steps."""

import re

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.charts import failures, markup
from gradwatch.runs import overview
from tests.checks.answers import incidents
from tests.synthetic import steady, write_log

POINTS = np.arange(100)
CALM = steady(100, 1)[:, 0]


def from_point_40(value):
    return np.where(POINTS >= 40, value, CALM)


LOGS = {
    "nan in the norm": ("non_finite", {"grad_norm": from_point_40(np.nan)}),
    "nan in a variable": ("non_finite", {"grad_norm/a": from_point_40(np.nan)}),
    "nan in the loss": ("non_finite", {"loss": from_point_40(np.nan)}),
    "spike": ("spike", {"grad_norm": np.where(POINTS == 40, 1e3, CALM)}),
    "exploding": ("exploding", {"grad_norm": from_point_40(3.0 ** (POINTS - 38))}),
    "dead": ("dead", {"grad_norm/a/kernel": from_point_40(0), "grad_norm/b/kernel": CALM}),
    "updates": (
        "update_ratio",
        {
            "grad_norm/a": CALM,
            "w/a": CALM,
            "u/a": np.where(POINTS >= 40, 9, 1e-3),
        },
    ),
    "clipped": ("always_clipped", {"grad_norm": CALM, "clipped_gradient": CALM / 2}),
}
TAGS = {"w/<var>": "weight_norm", "u/<var>": "update_norm"}


def opened(folder, series, every, others=()):
    spread = {tag: dict(zip(every * POINTS, values, strict=True)) for tag, values in series.items()}
    return gw.open_run(write_log(folder, spread | dict(others)), tags=TAGS)


@pytest.mark.parametrize("case", LOGS)
@pytest.mark.parametrize("others", [{}, {"lr": np.ones(5000)}], ids=["alone", "rate on each step"])
def test_a_finding_claims_only_what_was_logged(tmp_path, case, others):
    kind, series = LOGS[case]
    run = opened(tmp_path, series, 50, others)
    finding = next(f for f in gw.diagnose(run) if f.kind == kind)
    shown = markup.finding(finding) + markup.verdict([finding], overview.outline(run))
    assert not re.search(r"([Aa]t|[Ff]rom) step 2,000|\d steps failed|% of steps", shown)
    if kind != "always_clipped":
        assert finding.step == 2000
        assert "etween steps 1,950 and 2,000" in finding.message
        assert shown.count("etween steps 1,950 and 2,000") == 2 + finding.at_least("warning")


@pytest.mark.parametrize("case", LOGS)
def test_a_log_of_every_step_stays_exact(tmp_path, case):
    kind, series = LOGS[case]
    finding = next(f for f in gw.diagnose(opened(tmp_path, series, 1)) if f.kind == kind)
    assert not re.search("etween steps|logged point", finding.message)


def test_an_incident_counts_logged_points(tmp_path):
    run = opened(tmp_path, LOGS["nan in a variable"][1], 50)
    [incident] = incidents(run)
    began = next(failures.facts(run, incident))
    assert began[:2] == ("Began", "between steps 1,950 and 2,000")
    assert began[2].startswith("60 logged points failed.")
    assert "60 logged points failed" in gw.diagnose(run)[0].message


def test_a_first_point_that_failed_may_have_failed_before(logged):
    [finding] = logged({"loss": {50: np.nan, 100: np.nan}})
    assert "by step 50" in finding.message
