"""`on_finding` and `stop_on`, on the host. Each framework's tests have the stop itself."""

import io
import re
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import rich.console
import rich.progress
import tqdm

import gradwatch as gw
from gradwatch.chain.problems import tell
from gradwatch.recording.options import Options
from gradwatch.recording.reacting import reactions, workers
from tests.recording.fake import Fake, train, watching
from tests.recording.findings import NAN, SPIKE, Listener, scripted


@pytest.fixture
def checks():
    with scripted() as checks:
        yield checks


async def coroutine(finding): ...


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"stop_on": "info"}, "'warning' or 'error'"),
        ({"stop_on": True}, "'warning' or 'error'"),
        ({"on_finding": "print"}, "on_finding must be a function"),
        ({"on_finding": coroutine}, "plain function"),
        ({"log_to": "tensorboard"}, "'wandb', 'mlflow' or a function"),
        ({"log_to": ["wandb"]}, "'wandb', 'mlflow' or a function"),
    ],
)
def test_a_bad_value_is_refused_with_the_good_ones(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Options(**given)


def test_nothing_is_checked_unless_asked_for_and_only_by_the_chief(tmp_path, checks):
    train(tmp_path / "a", Fake(), 2)
    (worker := Fake()).is_chief = False
    train(tmp_path / "b", worker, 2, on_finding=print, log_to=print)
    assert not checks.started


def test_the_first_finding_that_is_grave_enough_stops(tmp_path, checks, capsys):
    with watching(tmp_path, Fake(), stop_on="error") as session:
        checks.tell(replace(SPIKE, message="[red]'a\x1b[2J'\nleapt."))
        session.step()
        assert session.reactions.stopped_by is None
        checks.tell(first := replace(SPIKE, severity="error"))
        checks.tell(NAN)
        session.step()
        assert len(gw.open_run(tmp_path).steps()) == 2
        session.step()
    assert session.reactions.stopped_by is first
    assert capsys.readouterr().out.splitlines() == [
        r"gradwatch: warning (spike): [red]'a\x1b[2J'\nleapt. Clip it.",
        "gradwatch: error (spike): The norm leapt. Clip it.",
        "gradwatch: error (non_finite): It is NaN. Look.",
        "gradwatch: stopping after step 1, for the error 'spike' that began at step 1.",
    ]


@pytest.mark.parametrize("first", ["recorder", "checks"])
def test_a_nan_is_announced_once_whoever_is_first(tmp_path, checks, capsys, first):
    with watching(tmp_path, Fake(), on_finding=(heard := Listener())) as session:
        session.step()
        if first == "checks":
            checks.tell(NAN)
        session.step(np.nan, 1)
        if first == "recorder":
            checks.tell(NAN)
    assert heard == [NAN]
    assert len(re.findall("non.finite", capsys.readouterr().out)) == 1


def test_a_hung_on_finding_holds_neither_training_nor_the_stop(tmp_path, checks, monkeypatch):
    monkeypatch.setattr(reactions, "_SECONDS_FOR_THE_LAST_CALLS", 0.01)
    let_go = threading.Event()

    def run():
        options = {"on_finding": lambda finding: let_go.wait(), "stop_on": "error"}
        with watching(tmp_path, Fake(), **options) as session:
            checks.tell(SPIKE)
            checks.tell(NAN)
            session.step()
            assert session.reactions.stopped_by == NAN

    with pytest.warns(gw.GradWatchWarning, match="still running"):
        run()
    let_go.set()


def test_an_exception_in_on_finding_warns_and_later_findings_still_come(tmp_path, checks):
    heard, checks.at_the_end = [], [SPIKE, NAN]

    def on_finding(finding):
        heard.append(finding)
        sys.exit("no pager")

    with pytest.warns(gw.GradWatchWarning, match="on_finding raised .*no pager") as caught:
        train(tmp_path, Fake(), 3, on_finding=on_finding, stop_on="error")
    assert (heard, len(caught)) == ([SPIKE, NAN], 1)


@pytest.mark.parametrize(
    ("error", "ends"), [(MemoryError, ["finish", "close"]), (KeyboardInterrupt, ["close"])]
)
def test_the_last_check_follows_an_error_but_never_ctrl_c(tmp_path, checks, error, ends):
    with pytest.raises(error), watching(tmp_path, Fake(), on_finding=print):
        raise error
    assert checks.ends == ends


def test_a_worker_whose_chief_is_silent_waits_once_and_goes_on():
    waits, warnings = [], []

    def get(key, seconds):
        waits.append(seconds)
        raise TimeoutError

    agreement = workers.Agreement(workers.Store(print, get), False, warnings.append)
    assert [agreement.on(None) for _ in range(4)] == [None] * 4
    assert sum(waits[1:]) < 1 < waits[0]
    assert "same stop_on" in warnings[0]


def screen(text):
    """What a terminal shows."""
    lines, column = [""], 0
    for piece in re.findall(r"\x1b\[[0-9;?]*\w|.", text, re.DOTALL):
        if piece in "\r\n":
            lines, column = lines + [""] * (piece == "\n"), 0
        elif piece.startswith("\x1b"):
            lines[-1] = "" if piece.endswith("K") else lines[-1]
        else:
            lines[-1] = lines[-1][:column] + piece + lines[-1][column + 1 :]
            column += 1
    return [line.strip() for line in lines if line.strip()]


@pytest.mark.parametrize("library", ["tqdm", "rich"])
def test_a_line_leaves_the_progress_bar_whole(library, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    if library == "tqdm":
        bar = tqdm.tqdm(desc="epoch", total=9, file=out)
    else:
        console = rich.console.Console(file=out, force_terminal=True, force_jupyter=False, width=80)
        (bar := rich.progress.Progress(console=console, auto_refresh=False)).add_task("epoch")
    with bar:
        tell("gradwatch: [b]'a'[/b] leapt.")
        line, drawn = screen(out.getvalue())
    assert line == "gradwatch: [b]'a'[/b] leapt."
    assert re.match("epoch.* 0%", drawn)
