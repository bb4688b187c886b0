"""`stop_on` in a PyTorch loop, and under the two trainers."""

import contextlib
import pickle
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers

import gradwatch as gw
import gradwatch.lightning
import gradwatch.transformers
from tests.backends.torch import loops as m
from tests.backends.torch.test_trainers import Manual, Module, fit, gpt2
from tests.recording.findings import NAN, SPIKE, scripted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")


def trainee():
    model = m.mlp()
    return model, torch.optim.SGD(model.parameters(), 0.01)


def test_the_example_stops_its_own_diverging_run_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "unattended.py"))
    why, steps = names["watcher"].stopped_by, gw.open_run(tmp_path).steps()
    assert steps.finite.all()
    assert steps.loss[: why.step].min() < steps.loss[0] / 2 < steps.loss.tail(50).median()
    assert why.step < len(steps) == names["schedule"].last_epoch < names["STEPS"]
    assert why.message in capsys.readouterr().out


def test_a_stop_passes_through_except_exception_and_an_inner_watcher(tmp_path):
    outer, inner, heard = trainee(), trainee(), []
    with scripted() as checks, gw.watch(tmp_path / "a", outer[1], stop_on="warning") as first:
        tell = checks.tell
        with gw.watch(tmp_path / "b", inner[1], on_finding=heard.append) as second:
            for number, batch in enumerate(m.batches(9)):
                with contextlib.suppress(Exception):
                    m.train(*inner, [batch], second)
                    m.train(*outer, [batch], first)
                if number == 2:
                    tell(SPIKE)
                    checks.at_the_end = [NAN]
        pytest.fail("The outer block was not left.")
    assert (first.stopped_by, second.stopped_by, heard[:1]) == (SPIKE, None, [NAN])
    assert [len(gw.open_run(tmp_path / name).steps()) for name in "ab"] == [4, 4]
    with scripted(), first:
        m.train(*outer, m.batches(2), first)
    assert (first.stopped_by, len(gw.open_run(tmp_path / "a").steps())) == (None, 6)


@pytest.mark.parametrize("calls_step", ["never", "inside"])
def test_a_wrapped_step_is_stopped_between_its_runs(tmp_path, calls_step):
    model, optimizer = trainee()
    with scripted() as checks, gw.watch(tmp_path, optimizer, stop_on="warning") as watcher:
        own = watcher if calls_step == "inside" else None
        step = watcher.wrap(lambda *batch: m.train(model, optimizer, [batch], own))
        for number, batch in enumerate(m.batches(9)):
            step(*batch)
            if number == 2:
                checks.tell(SPIKE)
    steps = gw.open_run(tmp_path).steps()
    assert (watcher.stopped_by, len(steps)) == (SPIKE, 3 + (calls_step == "inside"))


def test_a_loop_that_cannot_be_stopped_is_told(tmp_path):
    def train():
        model, optimizer = trainee()
        with scripted() as checks, gw.watch(tmp_path, optimizer, stop_on="warning"):
            m.train(model, optimizer, m.batches(2))
            checks.tell(SPIKE)

    with pytest.warns(gw.GradWatchWarning, match="stop_on could not end this loop"):
        train()


def finds_at(number, checks):
    def on_train_batch_start(trainer, module, batch, index):
        if index == number:
            checks.tell(SPIKE)

    return lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=on_train_batch_start)


def test_lightning_ends_its_accumulation_saves_and_stops_before_min_epochs(tmp_path):
    callback = gradwatch.lightning.GradWatch(tmp_path / "run", stop_on="warning")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "saved")
    options = {"min_epochs": 2, "min_steps": 5, "accumulate_grad_batches": 2}
    with scripted() as checks:
        callbacks = callback, saver, finds_at(2, checks)
        trainer = fit(
            module := Module(), tmp_path, *callbacks, enable_checkpointing=True, **options
        )
    assert (len(module.losses), len(gw.open_run(tmp_path / "run").steps())) == (4, 2)
    assert torch.load(saver.best_model_path, weights_only=False)["global_step"] == 2
    assert (trainer.min_epochs, trainer.min_steps) == (2, 5)
    assert pickle.loads(pickle.dumps(callback)).stopped_by == SPIKE


def test_each_optimizer_s_run_is_checked_and_forwarded_under_its_name(tmp_path):
    sent = set()
    callback = gradwatch.lightning.GradWatch(tmp_path, log_to=lambda m, step: sent.update(m))
    with scripted() as checks:
        fit(Manual(), tmp_path, callback, batches=2)
    assert checks.followed == {tmp_path / "optimizer_0": 0, tmp_path / "optimizer_1": 0}
    assert sent > {"gradwatch/optimizer_0/global_norm", "gradwatch/optimizer_1/global_norm"}


@pytest.mark.parametrize(("strategy", "saved"), [("steps", 1), ("epoch", 1), ("no", 0)])
def test_hugging_face_saves_if_it_ever_would_and_stops(tmp_path, strategy, saved):
    class Finds(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **given):
            if state.global_step == 1:
                checks.tell(SPIKE)

        def on_save(self, args, state, control, **given):
            saves.append(state.global_step)

    options = {"stop_on": "warning", "probe_every": None, "replay": False}
    callback, saves = gradwatch.transformers.GradWatch(tmp_path / "run", **options), []
    with scripted() as checks:
        result = gpt2(tmp_path, callback, Finds(), save_strategy=strategy).train()
    assert (result.global_step, callback.stopped_by, saves) == (2, SPIKE, [2] * saved)
    assert len(gw.open_run(tmp_path / "run").steps()) == 2
