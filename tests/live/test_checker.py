import os
import queue
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.recording.reacting.checker import Checker
from suite.replaying import replay
from tests.synthetic import Attempt, steady


@pytest.fixture
def checking():
    said = queue.SimpleQueue()
    checker = Checker(said.put, said.put)
    yield checker, said
    checker.close()


def test_it_tells_as_the_run_grows_and_the_rest_at_its_end(tmp_path, checking):
    (checker, said), tiny = checking, {"update_norm": 1e-8, "weight_norm": 1.0}
    attempt = Attempt(tmp_path).phase(steady(), loss=2.0, details=tiny)
    checker.follow(tmp_path, 0)
    attempt.steps(steady(1) * np.nan, loss=np.nan)
    told = [said.get(timeout=60)]
    checker.finish()
    told.append(said.get_nowait())
    assert told == gw.diagnose(gw.open_run(tmp_path))
    assert said.empty()


def test_a_process_that_is_killed_warns_and_holds_nothing_up(tmp_path, checking):
    checker, said = checking
    checker._process.kill()
    assert "exit code -9" in said.get(timeout=60)
    checker.follow(tmp_path, 0)
    checker.finish()


def test_the_suites_replay_writes_the_same_run_again(tmp_path):
    run = gw.open_run(Path(__file__).parents[2] / "sample_runs" / "forward-nan")
    for step in replay(run, tmp_path, [0, 7, 30]):
        assert gw.open_run(tmp_path).steps()["step"].max() == step
    again = gw.open_run(tmp_path)
    assert again.stats().equals(run.stats())
    assert gw.diagnose(again) == gw.diagnose(run)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Nothing else can hold the pipe")
def test_it_ends_with_its_parent_though_a_data_loader_holds_the_pipe():
    # The checker alone keeps the parent's stdout, so that closes when it ends.
    code = """if True:
        import os
        from gradwatch._children import ChildProcess
        checker = ChildProcess("gradwatch.live", out=1, errors=1)
        if not os.fork():
            os.close(1)
            os.read(0, 1)
        os._exit(0)
    """
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as parent:
        assert parent.wait() == 0
        assert select.select([parent.stdout], [], [], 120)[0]
        assert parent.stdout.read() == b""
