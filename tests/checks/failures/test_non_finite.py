import numpy as np
import pytest

import gradwatch as gw
from gradwatch.checks.failures.incidents import MAX_TRACED
from gradwatch.events.block import ABSENT, Outcome
from tests.checks.answers import alarms, falling, incidents, notes
from tests.synthetic import Attempt, layer_names, steady, write_log, write_run


def outcomes(outcome, where, steps=100):
    column = np.full(steps, Outcome.APPLIED)
    column[where] = outcome
    return column


def test_the_source_is_named_although_a_clip_spreads_it(tmp_path):
    norms = steady(100, 6)
    norms[60, :3] = norms[61:] = np.nan
    steps = np.arange(100)
    write_run(tmp_path, norms, chain=[gw.GlobalNormClip(50)], epoch=steps // 25, batch=steps % 25)
    run = gw.open_run(tmp_path)

    [incident] = incidents(run)
    assert (incident.first_step, incident.last_step, incident.recovered) == (60, 99, False)
    assert (incident.made_by, incident.spread_by, incident.spread_to) == (None, 0, 6)
    assert incident.nearest_clean == "dense_2"
    assert incident.harmed_trainable == tuple(layer_names(6))

    [finding] = gw.diagnose(run)
    assert (finding.kind, finding.severity, finding.tap) == ("non_finite", "error", "raw")
    assert finding.variables == ["dense_1/kernel", "dense_0/kernel", "dense_0/bias"]
    assert (finding.step, finding.epoch, finding.batch) == (60, 2, 10)
    assert "epoch 2, batch 10" in finding.message
    assert "CheckGradient() first in the chain" in finding.advice


@pytest.mark.parametrize("hidden", [False, True])
def test_a_stage_that_makes_it_is_blamed_even_if_a_later_one_hides_it(recorded, hidden):
    norms, mapped = steady(), steady()
    mapped[30, 1] = np.inf
    chain = [gw.MapGradient(abs), gw.ValueClip(-9, 9)]
    [finding] = recorded(norms, chain=chain, after={0: mapped, 1: norms if hidden else mapped})
    assert (finding.step, finding.variables, finding.stage) == (30, ["dense_0/bias"], 0)
    assert ("harmed_weights" in finding.evidence) != hidden
    assert ("CheckGradient() right after MapGradient" in finding.advice) != hidden


def test_a_skipped_step_is_reported_with_the_statistics_that_it_damaged(tmp_path):
    norms = steady()
    norms[40] = np.nan
    attempt = Attempt(tmp_path).phase(norms, outcome=outcomes(Outcome.SKIPPED, 40))
    attempt.audit(44, non_trainable=["norm/moving_mean"])
    [finding] = gw.diagnose(gw.open_run(tmp_path))
    assert (finding.severity, finding.evidence["outcome"]) == ("error", "skipped")
    assert "'norm/moving_mean'" in finding.message
    assert "reached the weights" not in finding.message


def test_a_late_audit_blames_the_first_failed_forward_pass(tmp_path):
    norms, loss = steady(), falling()
    norms[[30, 40, 50]], loss[[40, 50]] = np.nan, np.nan
    outcome = outcomes(Outcome.SKIPPED, [30, 40, 50])
    Attempt(tmp_path).phase(norms, outcome=outcome, loss=loss).audit(63, non_trainable=["mean"])
    assert [i.harmed for i in incidents(gw.open_run(tmp_path))] == [False, True, True]


def test_a_bad_batch_in_every_epoch_is_one_finding(tmp_path):
    norms = steady(2000)
    norms[7::10, 2] = np.nan
    write_run(tmp_path, norms, outcome=outcomes(Outcome.SKIPPED, slice(7, None, 10), 2000))
    run = gw.open_run(tmp_path)
    [finding] = gw.diagnose(run)
    assert (finding.step, finding.last_step, finding.evidence["failed_steps"]) == (7, 1997, 200)
    assert len(incidents(run)) == MAX_TRACED + 2


def test_a_nan_in_the_accumulator_is_one_incident_with_the_step_that_applies_it(tmp_path):
    norms, total = steady(12), np.full((12, 4), ABSENT)
    norms[5, 0], total[3::4], total[7, 0] = np.nan, 1.0, np.nan
    outcome = outcomes(Outcome.ACCUMULATED, np.arange(12) % 4 < 3, 12)
    write_run(tmp_path, norms, chain=[gw.FilterNoneGrad()], after={0: total}, outcome=outcome)
    [incident] = incidents(gw.open_run(tmp_path))
    assert (incident.first_step, incident.last_step) == (5, 7)
    assert incident.harmed_trainable == ("dense_0/kernel",)


def scaler_run(skipped, steps=100):
    norms = steady(steps)
    norms[skipped, 0] = np.inf
    outcome = outcomes(Outcome.OVERFLOW, skipped, steps)
    scale = 2.0 ** (15 - np.cumsum(np.append(0, outcome[:-1] == Outcome.OVERFLOW)))
    return {"norms": norms, "outcome": outcome, "loss_scale": scale}


def test_a_scaler_may_overflow_at_first_and_now_and_then(recorded):
    assert recorded(**scaler_run([0, 1, 2, 3, 4, 5, 70, 99]), loss=falling()) == []


def test_a_scaler_that_keeps_skipping_is_a_warning(recorded):
    run = scaler_run(slice(30, None, 3)) | {"loss_scale": 1024.0}
    assert alarms(recorded(**run)) == [("loss_scale", 30)]


def test_a_collapsed_scale_is_a_warning(recorded):
    assert alarms(recorded(**scaler_run(slice(50, 68), 1000))) == [("loss_scale", 50)]


def test_an_overflow_that_never_ends_is_an_error(recorded):
    first, second = recorded(**scaler_run(slice(50, None)))
    assert (first.kind, second.kind, second.follows) == ("non_finite", "loss_scale", "non_finite")
    assert (first.severity, second.variables) == ("error", ["dense_0/kernel"])


def test_a_nan_loss_is_no_routine_overflow(recorded):
    loss = np.where(np.arange(100) == 50, np.nan, falling())
    assert alarms(recorded(**scaler_run([50]), loss=loss)) == [("non_finite", 50)]


def test_a_nan_loss_with_finite_gradients_is_reported(recorded):
    loss = np.where(np.arange(100) >= 80, np.nan, falling())
    assert alarms(recorded(steady(), loss=loss)) == [("non_finite", 80)]


@pytest.mark.parametrize("resumes_at", [0, 40])
def test_a_nan_that_a_restart_replaced_is_only_a_note(tmp_path, resumes_at):
    norms = steady()
    norms[60:] = np.nan
    write_run(tmp_path, norms)
    write_run(tmp_path, steady(), first_step=resumes_at)
    [finding] = gw.diagnose(gw.open_run(tmp_path))
    assert (finding.severity, finding.step, finding.attempt) == ("info", 60, 0)
    assert finding.superseded


def test_a_later_phase_and_keras_tags_repeat_no_finding(tmp_path):
    norms = steady()
    norms[60:] = np.nan
    Attempt(tmp_path).phase(norms).phase(steady() * np.nan)
    write_log(tmp_path / "validation", {"epoch_loss": [1.0, np.nan, np.nan]})
    assert alarms(gw.diagnose(gw.open_run(tmp_path))) == [("non_finite", 60)]


def test_tags_are_grouped_by_whether_they_recovered(logged):
    nan = np.nan
    error, info = logged(
        {"accuracy": [1, 1, nan], "loss": [2, 1, nan], "reward": [nan, 1, 1], "length": [nan, 1, 1]}
    )
    assert (error.severity, error.tag, error.step) == ("error", "loss", 2)
    assert "'accuracy'" in error.message
    assert (info.severity, info.evidence["tags"]) == ("info", 2)


def test_another_tools_variable_is_named_once(logged):
    findings = logged(
        {
            "grad_norm/a.weight": [1, 1, np.inf, np.nan],
            "grad_norm/b.weight": [1, 1, 1, np.nan],
            "loss": [2, 1, 1, np.nan],
        }
    )
    assert [(f.severity, f.step, f.variables) for f in findings] == [("error", 2, ["a.weight"])]


def test_another_tools_norm_that_recovered_is_info(logged):
    assert notes(findings := logged({"grad_norm": [np.inf, 1.0, 1.1]})) == ["non_finite"]
    assert findings[0].tag == "grad_norm"


def test_the_deviation_of_one_element_is_no_failure(logged):
    assert logged({"gradient_mean/b": [0.1, 0.2], "gradient_std/b": [np.nan, np.nan]}) == []
