"""Replays the first step that fails: before its update, or on a GPU later, from a `Shadow`."""

import contextlib
import math
import operator
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, shards
from gradwatch.backends.torch.backend import TorchBackend
from gradwatch.backends.torch.inspection.nests import arrays_in
from gradwatch.backends.torch.inspection.replay import shadow
from gradwatch.backends.torch.inspection.replay.awaited import Awaited
from gradwatch.backends.torch.inspection.replay.ranks import Ranks
from gradwatch.backends.torch.inspection.replay.replay import Replay
from gradwatch.backends.torch.inspection.rerun.calls import Call
from gradwatch.backends.torch.inspection.rerun.reach import Reach
from gradwatch.backends.torch.inspection.scene import Scene
from gradwatch.backends.torch.stats import tensors
from gradwatch.chain.processors import CheckGradient
from gradwatch.recording.inspections import Replayed


class _Suspect(NamedTuple):
    """A step that may have failed."""

    calls: list[Call]
    # That whose gradients did, unless only the loss did, and the updates that the step had made.
    backend: TorchBackend | None = None
    updates: int = 0


class Latch:
    def __init__(
        self,
        backends: Sequence[TorchBackend],
        calls: Sequence[Call],
        scene_of: Callable[[Call], Scene],
    ) -> None:
        """`calls` always holds those of the latest step."""
        self._backends, self._calls, self._scene_of = backends, calls, scene_of
        self._ranks, self._is_sharded = Ranks(), False
        self._awaited: Awaited[_Suspect] = Awaited()
        self._postponed: Optimizer | None = None
        # The variables that each optimizer had when the shadow was made.
        self._shadowed: list[object] = []
        self.arm(False)

    def arm(self, armed: bool) -> None:
        self._is_armed = self.is_unprepared = armed
        self.replayed: Replayed | Exception | None = None
        self._shadow: shadow.Shadow | None = None
        self._awaited.clear()

    @property
    def is_armed(self) -> bool:
        return self._is_armed and self.replayed is None

    def prepare(self, reach: Reach) -> None:
        """Make a shadow, if one would serve.

        A check waits anyway, and processes must replay at the same time to tell each other.
        """
        self.is_unprepared, weights = False, reach.parameters
        self._is_sharded = any(map(shards.is_sharded, weights))
        checks = any(isinstance(s, CheckGradient) for b in self._backends for s in b.chain)
        is_useless = self._shadow or checks or shards.has_peers() or reach.obstacle
        if self.is_armed and not is_useless and shadow.is_affordable(weights):
            self._shadow, self._shadowed = shadow.Shadow(weights), self._names()

    def keep_if(self, optimizer: Optimizer, failure: Tensor | float) -> None:
        """This waits for the device only where the weights cannot be kept without."""
        if not self._calls:
            return
        if isinstance(failure, Tensor):
            if not tensors.is_on_host(failure) and self._keeps_on_device(failure):
                self._awaited.add(failure, self._suspect(optimizer))
                return
            failure = failure.tolist()
        if math.isfinite(failure):
            return
        if internals.backward_id() >= 0:
            self._postponed = optimizer
        elif self.catch_up(waiting=True):
            self._replay(self._suspect(optimizer))

    def after_call(self) -> None:
        """No replay can run within a backward pass, where some optimizers step."""
        optimizer, self._postponed = self._postponed, None
        if optimizer is not None:
            self.keep_if(optimizer, math.nan)

    def note_loss(self, loss: Tensor | float) -> None:
        is_sound = isinstance(loss, float) and math.isfinite(loss)
        if not is_sound and self._calls and self.is_armed:
            self._awaited.add(loss, _Suspect(list(self._calls)))
            self.catch_up(waiting=False)

    def catch_up(self, *, waiting: bool) -> bool:
        """Replay a step that has turned out to have failed. Returns whether it is still armed."""
        if self.is_armed and (suspect := self._awaited.first_failed(waiting=waiting)):
            self._replay(suspect)
        return self.is_armed

    def _keeps_on_device(self, failure: Tensor) -> bool:
        """A sharded model is not replayed, so it needs no weights."""
        if self._shadow and all(map(operator.is_, self._shadowed, self._names())):
            with contextlib.suppress(RuntimeError):  # a weight has moved, or changed its type
                self._shadow.fill_if(failure)
                return True
        if self._shadow:
            self.catch_up(waiting=True)
            self._shadow = None
        return self._is_sharded

    def _names(self) -> list[object]:
        return [backend.names for backend in self._backends]

    def _suspect(self, optimizer: Optimizer) -> _Suspect:
        failed = next(backend for backend in self._backends if backend.optimizer is optimizer)
        updates = sum(backend.calls() for backend in self._backends) - self._calls[0].after
        return _Suspect(list(self._calls), failed, updates)

    def _replay(self, suspect: _Suspect) -> None:
        self._awaited.clear()
        calls, failed, updates = suspect
        try:
            began, scene = time.monotonic(), self._scene_of(calls[-1])
            with self._shadow.in_place() if self._shadow else contextlib.nullcontext():
                found = Replay(scene, failed, updates).run(calls)
            origin = found.origin
            if not scene.reach.obstacle:
                origin = self._ranks.agreed(origin, found.call.after, time.monotonic() - began)
            batch = found.call.in_numpy() if origin is found.origin else None
            saved = [array for array in arrays_in(batch) if array.dtype != object]
            arrays = {f"arr_{place}": array for place, array in enumerate(saved)}
            optimizer, is_chief = failed and failed.optimizer, self._backends[0].is_chief
            self.replayed = Replayed(
                origin, optimizer, found.weight, batch, arrays if is_chief else {}
            )
        except Exception as error:  # it is raised where the session warns of it
            self.replayed = error
