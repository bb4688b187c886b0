"""What checking a run while it trains costs: `python -m bench.checking [PART ...]`.

The checks run in a process of their own, so their cost is that process's CPU time.
"""

import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gradwatch as gw
from bench.table import Clock, Row, at_most, main, ratios, spread, take_turns
from gradwatch.live.follower import Follower
from gradwatch.recording.reacting.checker import Checker
from tests.synthetic import Attempt, steady

# Variables, and steps a second.
_RUNS = ((20, 300), (200, 20), (500, 2))
_DRAIN_SECONDS, _DRAINS_A_LOOK = 0.8, 7


class Growing:
    """A healthy run that has come to step `start`."""

    def __init__(self, folder: Path, variables: int, pace: int, start: int = 5000) -> None:
        self.folder, self.name = folder, f"{variables} variables at {pace} steps a second"
        self._variables, self._block_steps = variables, round(pace * _DRAIN_SECONDS)
        self._attempt = Attempt(folder).phase(steady(1, variables), loss=2.0)
        # The first steps stay in the window, so write them alike.
        self.drain(64 // self._block_steps)
        self._follower = Follower(gw.open_run(folder))
        while (left := start - self._attempt.next_step) > 0:
            self._write(min(left, 10_000), None if left > 10_000 else self._block_steps)
            self._follower.look()

    def drain(self, times: int = 1, factor: float = 1) -> None:
        self._write(times * self._block_steps, self._block_steps, factor)

    def milliseconds_a_look(self) -> float:
        self.drain(_DRAINS_A_LOOK)
        clock = Clock()
        self._follower.look()
        return clock.read().cpu * 1e3

    def _write(self, count: int, block_steps: int | None, factor: float = 1) -> None:
        first = self._attempt.next_step
        norms = factor * steady(count, self._variables, seed=first)
        loss = 2 / np.log(np.arange(first, first + count) + np.e)
        self._attempt.steps(norms, loss=loss, block_steps=block_steps)


def looks(root: Path, rounds: int) -> Iterator[Row]:
    for variables, pace in _RUNS:
        run = Growing(root / str(variables), variables, pace)
        costs = [run.milliseconds_a_look() for _ in range(rounds)]
        yield Row(f"{run.name}: one look", spread(costs, " ms"))


def growth(root: Path, rounds: int) -> Iterator[Row]:
    runs = [Growing(root / str(start), 20, 20, start) for start in (5000, 500_000)]
    early, late = take_turns(runs, Growing.milliseconds_a_look, rounds).values()
    yield at_most("A look at step 500,000, against one at step 5,000", ratios(late, early), 1, "x")


def process(root: Path, rounds: int) -> Iterator[Row]:
    """The real processes, in real time and side by side. A round is one write."""
    runs = [Growing(root / str(variables), variables, pace) for variables, pace in _RUNS]
    told = [threading.Event() for _ in runs]
    checkers = [Checker(lambda finding, event=event: event.set(), print) for event in told]

    def train(drains: int) -> list[float]:
        for _ in range(drains):
            time.sleep(_DRAIN_SECONDS)
            for run in runs:
                run.drain()
        return [_cpu_seconds(checker._process.pid) for checker in checkers]

    for run, checker in zip(runs, checkers, strict=True):
        checker.follow(run.folder, 0)
    before, clock = train(25), Clock()
    after, seconds = train(rounds), clock.read().wall
    for run, start, end, event, checker in zip(runs, before, after, told, checkers, strict=True):
        yield at_most(f"{run.name}: of the time", [100 * (end - start) / seconds], 2, "%")
        assert not event.is_set()
        run.drain(factor=np.nan)
        clock = Clock()
        event.wait(60)
        yield at_most(
            f"{run.name}: from a NaN on disk to its finding", [clock.read().wall], 8, " s"
        )
        checker.close()


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    main(__doc__, {looks: 15, growth: 45, process: 75}, quick={looks: 5})
