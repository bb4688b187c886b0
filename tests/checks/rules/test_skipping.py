"""What is said of the steps that `SkipSpikes` skipped."""

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.chain.wrappers import Accumulate
from gradwatch.charts.rules.skipping import skipped
from gradwatch.events.block import ABSENT, Outcome
from gradwatch.runs.reduce.chains import newest_chain
from tests.synthetic import steady, write_run

STEPS = np.arange(300)
GUARD = gw.SkipSpikes()


def with_garbage(steps, *, skips=None, chain=(GUARD,)):
    """The arguments of a run in epochs of 50 steps, whose norm and loss leap on `steps`."""
    norms, loss = steady(len(STEPS)), np.linspace(2, 0.5, len(STEPS))
    norms[steps] *= [1000, 1, 1, 1]
    loss[steps] = 500
    outcome = np.where(np.isin(STEPS, steps if skips is None else skips), Outcome.SKIPPED, 0)
    places = {"epoch": STEPS // 50, "batch": STEPS % 50}
    return {"norms": norms, "loss": loss, "chain": chain, "outcome": outcome, **places}


def test_skips_are_one_note_with_their_batches_and_no_other_finding(recorded):
    run = with_garbage([70, 71, 72, 205, 299])
    [note] = recorded(**run)
    assert (note.kind, note.severity, note.stage) == ("skipped_spikes", "info", 0)
    assert (note.step, note.epoch, note.batch, note.last_step) == (70, 1, 20, 299)
    assert note.variables == ["dense_0/kernel"]
    assert "5 of 300 updates" in note.message
    assert "step 205 (epoch 4, batch 5)" in note.message
    norms = np.linalg.norm(run["norms"], axis=1)
    assert note.evidence["norm"] == pytest.approx(norms[70])
    assert note.evidence["usual_norm"] == pytest.approx(np.median(norms[:70]))


def test_without_the_guard_the_same_run_warns_and_offers_it(recorded):
    spike, jump = recorded(**with_garbage([70, 205], skips=[], chain=()))
    assert (spike.kind, spike.severity, jump.kind) == ("spike", "warning", "loss_spike")
    assert "SkipSpikes()" in spike.advice


def test_a_spike_that_the_guard_let_through_still_warns(recorded):
    found = recorded(**with_garbage([70, 205], skips=[70]))
    assert (found[0].kind, found[0].severity, found[0].step) == ("spike", "warning", 205)
    assert "SkipSpikes" not in found[0].advice


def test_frequent_skips_are_a_warning(recorded):
    [found] = recorded(**with_garbage(STEPS[10::5]))
    assert (found.severity, found.evidence["skipped_steps"]) == ("warning", 58)
    assert "53 more" in found.message


def test_garbage_in_every_epoch_is_named_by_its_batches(recorded):
    [note] = recorded(**with_garbage([*STEPS[20::50], *STEPS[9::50]]))
    assert note.message.endswith("All were at batches 9 and 20.")


def test_a_full_streak_says_where_it_ended(recorded):
    [note] = recorded(**with_garbage(STEPS[100:110]))
    assert "After 10 skips in a row, step 110 was let through." in note.advice


@pytest.mark.parametrize(("action", "spikes"), [("skip", [70, 151, 152]), ("raise", [70])])
def test_what_a_check_skipped_or_held_is_no_spike(tmp_path, action, spikes):
    run = with_garbage(spikes, skips=[70, 150, 151, 152], chain=[gw.CheckGradient(action), GUARD])
    run["norms"][150, 1] = np.nan
    write_run(tmp_path, **run, block_steps=151)
    run = gw.open_run(tmp_path)
    failure, note = gw.diagnose(run)
    assert (failure.kind, failure.step, failure.last_step) == ("non_finite", 150, 150)
    assert (note.stage, note.evidence["skipped_steps"]) == (1, len(spikes))
    assert skipped(newest_chain(run))["step"].tolist() == spikes
    changed = run.rules().groupby("processor")["steps_changed"].max()
    assert changed.to_dict() == {"CheckGradient": 0, "SkipSpikes": len(spikes)}


def test_a_nan_that_the_optimizer_itself_skipped_is_no_spike(recorded):
    run = with_garbage([], skips=[150])
    run["norms"][150, 1] = np.nan
    assert [finding.kind for finding in recorded(**run)] == ["non_finite"]


def test_the_micro_batches_of_a_skipped_total_did_no_harm_either(recorded):
    run = with_garbage([121], skips=[122], chain=[Accumulate(3, "sum"), GUARD])
    run["outcome"][STEPS % 3 < 2] = Outcome.ACCUMULATED
    totals = np.full(run["norms"].shape, ABSENT)
    totals[2::3] = run["norms"].reshape(-1, 3, 4).sum(axis=1)
    [note] = recorded(**run, after={0: totals})
    assert (note.step, note.stage) == (122, 1)
    assert note.evidence["norm"] == pytest.approx(np.linalg.norm(totals[122]))
    assert "1 of 100 updates" in note.message
    assert "accumulated" in note.advice


def test_a_skip_that_a_restart_replaced_is_not_counted(tmp_path):
    write_run(tmp_path, **with_garbage([70, 205]))
    write_run(tmp_path, steady(), first_step=200, chain=[GUARD])
    run = gw.open_run(tmp_path)
    assert [f.evidence["skipped_steps"] for f in gw.diagnose(run)] == [1]
    assert skipped(newest_chain(run))[["step", "epoch", "batch"]].values.tolist() == [[70, 1, 20]]
    assert set(run.rules()["steps_changed"]) == {1}
