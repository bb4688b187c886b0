"""Findings that several attempts share."""

import numpy as np
import pytest

import gradwatch as gw
from tests.checks.answers import incidents
from tests.synthetic import START_TIME, steady, write_log, write_run


def failing(step, column=0):
    norms = steady()
    norms[step:, column] = np.nan
    return norms


def diagnosed(folder):
    return gw.diagnose(gw.open_run(folder))


@pytest.mark.parametrize(
    ("count", "words"), [(2, "attempt 0."), (3, "attempts 0 and 1."), (8, "7 earlier attempts.")]
)
def test_a_nan_that_every_attempt_meets_is_one_finding(tmp_path, count, words):
    for _ in range(count):
        write_run(tmp_path, failing(60))
    [finding] = diagnosed(tmp_path)
    assert (finding.severity, finding.attempt, finding.superseded) == ("error", count - 1, False)
    assert finding.message.endswith(f"at that step in {words}")
    assert len(incidents(gw.open_run(tmp_path))) == count


def test_repeats_that_a_sound_attempt_replaced_are_one_note(tmp_path):
    for norms in (failing(60), failing(60), failing(60), steady()):
        write_run(tmp_path, norms)
    [finding] = diagnosed(tmp_path)
    assert (finding.severity, finding.attempt, finding.superseded) == ("info", 2, True)
    assert finding.evidence["earlier_attempts"] == 2


def test_another_step_or_variable_is_another_finding(tmp_path):
    for norms in (failing(50), failing(60, column=2), failing(60)):
        write_run(tmp_path, norms)
    assert [(f.attempt, f.step) for f in diagnosed(tmp_path)] == [(2, 60), (0, 50), (1, 60)]


def test_a_restart_that_recovers_from_the_same_nan_clears_the_error(tmp_path):
    write_log(tmp_path, {"loss": [3, 2, np.nan]})
    write_log(tmp_path, {"loss": {1: 2, 2: np.nan, 3: 1}}, time=START_TIME + 9)
    assert [(f.severity, f.attempt) for f in diagnosed(tmp_path)] == [("info", 1)]


def test_a_cause_and_its_consequence_that_both_repeat_are_reported_once(tmp_path):
    norms = failing(60)
    norms[55] *= 1000
    write_run(tmp_path, norms)
    write_run(tmp_path, norms[20:], first_step=20)
    assert [(f.kind, f.attempt, f.follows) for f in diagnosed(tmp_path)] == [
        ("spike", 1, None),
        ("non_finite", 1, "spike"),
    ]


def test_each_attempt_names_the_norm_that_failed_in_it(tmp_path):
    for attempt, (g, d) in enumerate([(np.nan, 1.0), (1.0, np.nan)]):
        write_log(tmp_path, {"grad_norm_g": [g], "grad_norm_d": [d]}, time=START_TIME + attempt)
    assert {f.attempt: f.tag for f in diagnosed(tmp_path)} == {0: "grad_norm_g", 1: "grad_norm_d"}
