"""The life cycle: what is written, and when."""

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradwatch as gw
from gradwatch.recording import drain
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session
from gradwatch.recording.step_info import StepInfo
from tests.recording.fake import Fake, train, watching


@pytest.fixture
def no_timed_drains(monkeypatch):
    monkeypatch.setattr(drain, "_SECONDS_BETWEEN_DRAINS", 1e9)


def test_the_host_needs_no_framework_no_tracker_and_nothing_that_reads(tmp_path):
    code = """if True:
        import pathlib, sys
        sys.modules.update(dict.fromkeys("tensorflow keras torch jax wandb mlflow pandas".split()))
        import gradwatch.recording.callback, gradwatch.recording.watcher
        from tests.recording.fake import Fake, train
        train(pathlib.Path(sys.argv[1]), Fake(), 3)
        try:
            train(pathlib.Path(sys.argv[1]), Fake(), 3, stop_on="error")
        except ModuleNotFoundError as error:
            print(error)
    """
    command, root = [sys.executable, "-c", code, tmp_path], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "needs pandas" in done.stdout, done.stderr
    assert len(gw.open_run(tmp_path).steps()) == 3


def test_each_step_is_written_with_what_the_loop_knows(tmp_path):
    with watching(tmp_path, Fake()) as session:
        for i in range(6):
            session.step(3 * i, 4 * i, loss=i / 2, epoch=i // 3, batch=i % 3, scalars={"x": -i})
    run = gw.open_run(tmp_path)
    assert run.steps()[["step", "global_norm", "loss", "epoch", "batch"]].values.tolist() == [
        [i, 5 * i, i / 2, i // 3, i % 3] for i in range(6)
    ]
    assert run.stats("b/bias").norm.tolist() == [4 * i for i in range(6)]
    assert run.scalars("x").value.tolist() == [-i for i in range(6)]


def test_steps_reach_the_disk_while_training_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(drain, "_SECONDS_BETWEEN_DRAINS", 0.1)
    with watching(tmp_path, fake := Fake()) as session:
        for _ in range(4):
            session.step(loss=1.0)
        fake.call(1, 1)
        run, deadline = gw.open_run(tmp_path), time.monotonic() + 60
        while len(run.steps()) < 5 and time.monotonic() < deadline:
            time.sleep(0.05)
            run.refresh()
        assert len(run.steps()) == 5
        fake.infos.append(StepInfo(5, time.time(), loss=0.25))
    run.refresh()
    assert run.scalars("loss")[["step", "value"]].values.tolist() == [[4, 0.25]]


@pytest.mark.usefixtures("no_timed_drains")
@pytest.mark.parametrize("calls_a_step", [1, 3])
def test_training_waits_before_a_small_buffer_can_overrun(tmp_path, calls_a_step):
    with watching(tmp_path, fake := Fake(room=8)) as session:
        for _ in range(50):
            for _ in range(calls_a_step - 1):
                fake.call(1, 1)
            session.step()
    assert gw.open_run(tmp_path).steps().step.tolist() == list(range(50 * calls_a_step))


@pytest.mark.usefixtures("no_timed_drains")
def test_an_overrun_warns_and_keeps_the_latest_steps(tmp_path):
    fake = Fake(room=8)
    with pytest.warns(gw.GradWatchWarning, match="More than 8"), watching(tmp_path, fake):
        [fake.call(1, 1) for _ in range(20)]
    assert gw.open_run(tmp_path).steps().step.tolist() == list(range(12, 20))


def test_only_the_chief_writes(tmp_path):
    fake = Fake()
    fake.is_chief = False
    train(tmp_path / "run", fake, 3)
    assert not (tmp_path / "run").exists()


def test_a_loop_that_never_calls_the_optimizer_is_told(tmp_path):
    with pytest.warns(gw.GradWatchWarning, match="Unused"), watching(tmp_path, Fake()) as session:
        session.after_steps(1)


def test_updates_that_went_unseen_are_told(tmp_path):
    def unseen():
        with watching(tmp_path, fake := Fake()) as session:
            session.step()
            fake.counter += 2
            session.step()

    with pytest.warns(gw.GradWatchWarning, match="did not see"):
        unseen()


def test_training_that_ends_with_no_word_is_noticed_and_written(tmp_path):
    ended, noticed = threading.Event(), threading.Event()
    with watching(tmp_path, Fake(), is_abandoned=ended.is_set, on_abandoned=noticed.set) as session:
        for _ in range(3):
            session.step()
        ended.set()
        assert noticed.wait(60)
        assert len(gw.open_run(tmp_path).steps()) == 3


def test_print_gradient_prints_each_step(tmp_path, capsys):
    with watching(tmp_path, Fake([gw.PrintGradient("b/.*")]), verbose=False) as session:
        session.step(1, 6)
        session.step(1, np.inf)
    assert (
        capsys.readouterr().out == "step 0: b/bias norm 6 rms 3\nstep 1: b/bias norm inf rms inf\n"
    )


def test_stock_tensorboard_has_the_loss_and_the_rate_and_a_run_has_them_once(tmp_path):
    fake, rates = Fake(), [0.5] * 30 + [0.25, 0.125]
    with watching(tmp_path, fake) as session:
        for step, rate in enumerate(rates):
            fake.rate = rate
            session.step(loss=None if step == 3 else step / 4)
    board = EventAccumulator(str(tmp_path)).Reload()
    loss, rate = (
        {point.step: point.value for point in board.Scalars(f"gradwatch/{name}")}
        for name in ("loss", "learning_rate")
    )
    assert loss == {step: step / 4 for step in range(32) if step != 3}
    assert rate.items() >= {0: 0.5, 30: 0.25, 31: 0.125}.items()
    assert len(rate) < len(rates)
    assert not gw.open_run(tmp_path).scalars().tag.str.contains("loss|rate").any()
    assert not any("gradwatch" in column for column in gw.summarize(tmp_path))


def test_a_fetch_that_fails_warns_once_and_costs_no_other_optimizer_its_steps(tmp_path):
    fakes = {"broken": Fake(), "sound": Fake()}
    fetch = fakes["broken"].fetch
    fakes["broken"].fetch = lambda before: fetch(before) and 1 / 0
    source = SimpleNamespace(describes_every_call=False, collect=lambda: [[], []])
    arguments = tmp_path, fakes, source, Options(), contextlib.ExitStack()
    session = Session(*arguments, if_unused="Unused.", subfolder=str)
    session.start()
    [fake.call(1, 1) for fake in fakes.values()]
    with pytest.warns(gw.GradWatchWarning, match="could not record some steps"):
        session.flush()
    assert len(gw.open_run(tmp_path / "sound").steps()) == 1
    fakes["broken"].fetch = fetch
    fakes["broken"].call(1, 1)
    session.close()  # a second warning, of an overrun, would blame the loop
    assert gw.open_run(tmp_path / "broken").steps().step.tolist() == [1]
