from types import SimpleNamespace

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.events.block import Outcome
from gradwatch.events.inspections import Replay
from gradwatch.live.follower import Follower
from tests.probed import BORN, probe
from tests.synthetic import Attempt, record, steady, write_log, write_run


def falling(steps, first=0):
    return 2 / np.log(np.arange(first, first + steps) + np.e)


class Training:
    """A healthy start, and a look after each later stretch of steps."""

    def __init__(self, folder, steps=200, **options):
        self.attempt = Attempt(folder).phase(steady(steps), **{"loss": falling(steps)} | options)
        self.follower = Follower(gw.open_run(folder))

    def go(self, steps, factor=1.0, loss=None, **columns):
        first = self.attempt.next_step
        norms = steady(steps, seed=first) * np.reshape(factor, (-1, 1))
        loss = falling(steps, first) if loss is None else loss
        self.attempt.steps(norms, loss=loss, block_steps=250, **columns)
        return [(f.kind, f.step) for f in self.follower.look()]


def test_a_finite_blow_up_is_told_once_as_diagnose_tells_it(tmp_path):
    training, growth = Training(tmp_path), 1.5 ** np.arange(1, 41)
    assert training.go(100) == []
    told = training.go(40, growth, loss=growth)
    whole = [(f.kind, f.step) for f in gw.diagnose(gw.open_run(tmp_path))]
    assert told == whole
    assert "exploding" in dict(told)
    for _ in range(4):  # until the onset has left the window
        assert training.go(1000, growth[-1], loss=growth[-1]) == []


def test_a_blow_up_is_told_from_a_log_that_has_only_the_loss(tmp_path):
    write_log(tmp_path, {"loss": [*falling(200), *np.geomspace(1, 1000, 40)]})
    [finding] = Follower(gw.open_run(tmp_path)).look()
    assert (finding.kind, finding.step) == ("loss_spike", 200)


def test_a_jump_that_turns_out_to_be_a_new_level_is_never_told(tmp_path):
    training = Training(tmp_path)
    assert training.go(3, 20) == []
    assert [f.kind for f in gw.diagnose(gw.open_run(tmp_path)) if f.at_least("warning")] == [
        "spike"
    ]
    assert not any(training.go(15, 20) for _ in range(12))


def test_a_spike_is_told_once_it_is_over_and_so_is_one_much_later(tmp_path):
    training = Training(tmp_path)
    assert training.go(1, 500) == []
    assert training.go(30) == [("spike", 200)]
    assert training.go(3000) == training.go(769) == training.go(1, 500) == []
    assert training.go(30) == [("spike", 4000)]
    assert training.go(30) == []


def test_a_slow_start_waits_long_and_is_told_at_the_end_of_a_short_run(tmp_path):
    tiny = {"loss": 2.0, "details": {"update_norm": 1e-8, "weight_norm": 1.0}}
    long, short = (Training(tmp_path / name, **tiny) for name in "ab")
    assert short.go(1000, **tiny) == long.go(1000, **tiny) == []
    assert [f.kind for f in short.follower.look(has_ended=True)] == ["update_ratio"]
    assert long.go(1000, **tiny) == [("update_ratio", 0)]


def test_a_lasting_nan_is_told_at_once_and_nothing_follows_it(tmp_path):
    training = Training(tmp_path)
    assert training.go(1, np.nan, np.nan) == [("non_finite", 200)]
    assert not any(training.go(1500, np.nan, np.nan) for _ in range(3))
    assert training.follower.look(has_ended=True) == []


def test_a_warning_that_becomes_an_error_is_told_again(tmp_path):
    training, scaled = Training(tmp_path, loss_scale=1024.0), {"loss_scale": 1024.0}
    assert training.go(1, np.inf, np.nan, outcome=Outcome.OVERFLOW, **scaled) == []
    assert training.go(40, **scaled) == [("non_finite", 200)]
    training.attempt.steps(steady(5) * np.nan, loss=np.nan, **scaled)
    assert [(f.severity, f.step) for f in training.follower.look()] == [("error", 241)]
    assert training.go(5, np.nan, np.nan, **scaled) == []


def test_a_long_run_is_held_in_a_window_whose_gap_is_no_finding(tmp_path):
    training = Training(tmp_path)
    for level in np.geomspace(1, 20, 12):  # a slow drift, which the gap would make a jump
        assert training.go(2000, level) == []
    held = training.follower.run.steps()["step"]
    assert (held.iloc[0], held.iloc[-1]) == (0, 24_199)
    assert len(held) < 4600
    assert training.follower.look(has_ended=True) == []


@pytest.mark.parametrize("restarts", [False, True])
def test_what_went_wrong_before_the_first_step_is_not_told(tmp_path, restarts):
    norms = steady(300)
    norms[100] *= 500
    attempt = Attempt(tmp_path).phase(norms, loss=falling(300))
    later = steady(200, seed=1)
    (Attempt(tmp_path).phase if restarts else attempt.steps)(later, first_step=300, loss=0.3)
    assert [f.step for f in Follower(gw.open_run(tmp_path)).look()] == [100]
    assert Follower(gw.open_run(tmp_path), 300).look(has_ended=True) == []


def test_a_mistake_in_the_chain_is_told_on_the_first_step(tmp_path):
    write_run(tmp_path, steady(1), chain=[gw.ScaleGradient((".*/W", 2))])
    assert [f.kind for f in Follower(gw.open_run(tmp_path)).look()] == ["unmatched_pattern"]


def test_another_tools_overflow_and_empty_metric_pass_but_its_nan_loss_does_not(tmp_path):
    path = write_log(tmp_path, {"grad_norm": steady(3000)[:, 0], "loss": falling(3000)})
    follower = Follower(gw.open_run(tmp_path))

    def logs(step, **values):
        with path.open("ab") as file:
            file.write(record(step, {"grad_norm": 1.0, "loss": 0.25} | values, pace=1e-6))
        return [(f.kind, f.step) for f in follower.look()]

    assert logs(3000, grad_norm=np.inf) == logs(3001, reward=1.0) == logs(3002, reward=np.nan) == []
    assert logs(3003, reward=2.0) == []
    assert len(follower.run.scalars("loss")) < 2100
    assert [kind for kind, _ in logs(3004, grad_norm=np.nan, loss=np.nan)] == ["non_finite"]


def test_each_failure_waits_for_its_replay(tmp_path, monkeypatch):
    training = Training(tmp_path)
    writer = training.attempt.writer
    writer.add_inspection(probe(0))
    for step in (200, 3201):
        clock = SimpleNamespace(monotonic=lambda step=step: step)
        monkeypatch.setattr("gradwatch.live.follower.time", clock)
        assert training.go(1, np.nan, np.nan) == []
        writer.add_inspection(Replay(step, BORN))
        writer.flush()
        assert [(f.step, f.origin) for f in training.follower.look()] == [(step, BORN)]
        assert training.go(1500) == training.go(1500) == []
