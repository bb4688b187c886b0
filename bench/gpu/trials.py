"""What runs in a fresh process, which imports one framework and has the GPU to itself."""

import contextlib
import itertools
import math
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import gradwatch as gw
from bench.gpu.sizes import GPT2, ResNet
from bench.table import AGAIN, PLAIN, Clock, Spent, peak_resident_bytes, take_turns

WATCHED = "watched"
# A turn has its share of detail steps, and is long against the wait for the device that ends it.
_SECONDS_A_TURN, _DETAIL_EVERY = 2.0, 10


class Workload(NamedTuple):
    framework: str
    size: GPT2 | ResNet
    is_compiled: bool


class Trial:
    def __init__(self, workload: Workload, side: str, root: Path, stack: contextlib.ExitStack):
        own = self.training = _module(workload.framework).Training(*workload[1:])
        self._watcher = None
        if side == WATCHED:
            block = gw.watch(tempfile.mkdtemp(dir=root), own.optimizer, model=own.model)
            self._watcher = stack.enter_context(block)
        # Labels that change, so that no model converges on gradients of zero.
        self._step, self._labels = own.stepper(self._watcher), itertools.cycle(own.labels)
        self.take(2)

    def take(self, steps: int) -> Spent:
        """From an idle device to an idle device, with the last rows on disk."""
        self.training.wait()
        clock = Clock()
        for labels in itertools.islice(self._labels, steps):
            loss = self._step(self.training.inputs, labels)
            if self._watcher:
                self._watcher.step(loss=loss)
        self.training.wait()
        if self._watcher:
            self._watcher._session.flush()
        spent = clock.read().per(steps)
        if not math.isfinite(loss.item()):
            raise RuntimeError("The loss is not finite, so these steps are no ordinary ones.")
        return spent


def gpu(framework: str) -> str | None:
    return _module(framework).gpu()


def race(workload: Workload, root: Path, rounds: int) -> tuple[int, dict[str, list[Spent]]]:
    """The number of weights, and each side's step time in each round."""
    with contextlib.ExitStack() as stack:
        trials = {side: Trial(workload, side, root, stack) for side in (PLAIN, WATCHED, AGAIN)}
        seconds = min(trial.take(_DETAIL_EVERY).wall for trial in trials.values())
        length = math.ceil(_SECONDS_A_TURN / seconds / _DETAIL_EVERY) * _DETAIL_EVERY
        times = take_turns([*trials], lambda side: trials[side].take(length), rounds)
    return trials[PLAIN].training.weights, times


def peak_bytes(workload: Workload, side: str, root: Path) -> int:
    """Through two detail steps, and the first and the last probe. With no GPU, of the process."""
    with contextlib.ExitStack() as stack:
        Trial(workload, side, root, stack).take(_DETAIL_EVERY)
    module = _module(workload.framework)
    return module.peak_bytes() if module.gpu() else peak_resident_bytes()


def _module(framework: str) -> ModuleType:
    return import_module(f"bench.gpu.on_{framework}")
