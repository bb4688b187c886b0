"""Takes probes: from the real step where it can, and else from a second run of its forward pass."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.backend import TorchBackend
from gradwatch.backends.torch.inspection.nests import local
from gradwatch.backends.torch.inspection.probes.cuts import cuts_of
from gradwatch.backends.torch.inspection.probes.prober import Prober
from gradwatch.backends.torch.inspection.rerun.calls import Call
from gradwatch.backends.torch.inspection.rerun.sandbox import undone
from gradwatch.backends.torch.inspection.rerun.undo import Stop, UndoLog
from gradwatch.backends.torch.inspection.scene import Scene
from gradwatch.backends.torch.inspection.sites import run_step
from gradwatch.events.inspections import Cut, Probe
from gradwatch.recording.measuring.summaries import number

_MOMENTS = ("exp_avg_sq", "square_avg")
_MOMENT_SAMPLE = 16


class Probing:
    def __init__(self, backends: Sequence[TorchBackend], every: int | None) -> None:
        self._backends, self._every = backends, every
        self._is_on = every is not None and backends[0].is_chief
        self._taken: tuple[Call, Probe | Exception] | None = None
        self._listening: tuple[Prober, Call] | None = None
        self._is_first, self._is_late = True, False
        self.cuts: list[tuple[object, Cut]] = []

    def is_due(self, *, begins: bool, is_last: bool) -> bool:
        """Before a call. Of a step's micro-batches, one is probed."""
        if not self._is_on or not (begins or is_last):
            return False
        if not begins:
            return self._taken is None
        is_round = self._backends[0].step_number() % (self._every or 1) == 0
        return self._is_first or is_round or is_last

    def run(self, scene: Scene, call: Call, args: Any, kwargs: Any) -> Any:
        """Make the real call. Only the first probe cannot wait until after it."""
        self._taken = None
        if not scene.can_listen:
            if self._is_first:
                self._rerun(scene, call)
                self._is_first, self._is_late = False, self._taken is None
            return run_step(call.step.function, args, kwargs)
        prober, result = Prober(scene, is_real=True), None
        self._listening = prober, call
        try:
            with prober.listening():
                result = run_step(call.step.function, args, kwargs)
            return result
        finally:
            self._stop_listening(result)

    def _stop_listening(self, result: Any) -> None:
        if self._listening:
            (prober, call), self._listening = self._listening, None
            self._take(prober, call, result)

    def probe(
        self, step: int, calls: Sequence[Call], scene: Callable[[Call], Scene]
    ) -> Probe | None:
        """`calls` are those of the latest step, and `scene` makes the scene of one."""
        self._stop_listening(None)  # the step may call `watcher.step` itself
        if self._is_on and calls and not (self._taken and self._taken[0] in calls):
            self._taken = None
            self._rerun(scene(calls[-1]), calls[-1])
        taken, self._taken, is_late, self._is_late = self._taken, None, self._is_late, False
        if taken is None:
            return None
        if isinstance(taken[1], Exception):
            self._is_on = False
            raise taken[1]
        return replace(taken[1], step=step, is_late=is_late, second_moment=self._second_moment())

    def _rerun(self, scene: Scene, call: Call) -> None:
        """It holds the layers up to whatever must not run twice."""
        if scene.reach.obstacle or not call.is_intact:
            return
        prober, undo_log, result = Prober(scene, is_real=False), UndoLog(), None
        try:
            with contextlib.suppress(Stop), undone(scene.reach, undo_log, prober, id) as stand_ins:
                scene.names |= {
                    new: scene.names[p] for p, new in stand_ins.items() if p in scene.names
                }
                result = call.repeat(undo_log)
        except Exception as error:  # the real step may well raise the same
            self._taken = call, error
        else:
            self._take(prober, call, result)

    def _take(self, prober: Prober, call: Call, result: Any) -> None:
        prober.finish(result, is_for_backward=call.step.batch is not None)
        self._taken = call, prober.conclude(call.batch)
        for backend in self._backends if self._is_first else ():
            found = cuts_of(backend.names, prober.reached, prober.has_no_gradient)
            self.cuts += [(backend.optimizer, cut) for cut in found]
        self._is_first = False

    def _second_moment(self) -> float | None:
        states = [state for backend in self._backends for state in backend.optimizer.state.values()]
        moments = [s[key] for s in states for key in _MOMENTS if isinstance(s, dict) and key in s]
        chosen = [local(moment) for moment in moments[:: max(1, len(moments) // _MOMENT_SAMPLE)]]
        with internals.unobserved():
            means = [float(m.mean(dtype=torch.float32)) for m in chosen if _is_real(m)]
        return number(math.sqrt(statistics.median(means))) if means else None


def _is_real(moment: torch.Tensor) -> bool:
    return bool(moment.is_floating_point() and moment.numel() and type(moment) is torch.Tensor)
