"""Shows probes and replay the training step: see `gradwatch.recording.inspections.Inspector`."""

import contextlib
import math
import operator
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, shards, tensors
from gradwatch.backends.torch.backend import TorchBackend
from gradwatch.backends.torch.inspection import shadow
from gradwatch.backends.torch.inspection.awaited import Awaited
from gradwatch.backends.torch.inspection.listening import Listener
from gradwatch.backends.torch.inspection.nests import arrays_in
from gradwatch.backends.torch.inspection.probes.probing import Probing
from gradwatch.backends.torch.inspection.replay.origins import unknown
from gradwatch.backends.torch.inspection.replay.ranks import Ranks
from gradwatch.backends.torch.inspection.replay.replay import Replay
from gradwatch.backends.torch.inspection.rerun.calls import STUDIED_CALLS, Call, Step
from gradwatch.backends.torch.inspection.rerun.reach import Reach
from gradwatch.backends.torch.inspection.scene import Scene, chain_of
from gradwatch.backends.torch.inspection.sites import run_step
from gradwatch.chain.problems import warn
from gradwatch.chain.processors import CheckGradient
from gradwatch.events.inspections import Cut, Probe
from gradwatch.recording.inspections import Replayed
from gradwatch.recording.recorder import Options
from gradwatch.recording.session import Session

# Of one step's micro-batches.
_MOST_CALLS = 256


def inspected(
    session: Session, backends: Sequence[TorchBackend], options: Options
) -> "Inspector | None":
    """The session's new inspector, if the options ask for one."""
    if not (options.replay or options.probe_every):
        return None
    session.inspect_with(inspector := Inspector(backends, options.probe_every))
    return inspector


class _Suspect(NamedTuple):
    """A step that may have failed."""

    calls: list[Call]
    # That whose gradients did, unless only the loss did, and the updates that the step had made.
    backend: TorchBackend | None = None
    updates: int = 0


class Inspector:
    """A failed step is replayed before its update, or on a GPU later, from a `Shadow`."""

    def __init__(self, backends: Sequence[TorchBackend], probe_every: int | None) -> None:
        self._backends, self._probing = backends, Probing(backends, probe_every)
        self._is_armed, self._ranks = False, Ranks()
        self._replayed: Replayed | Exception | None = None
        # The calls of the latest step, and how many updates came before it, and before its loss.
        self._calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._first = self._began = self._noted = self._updates()
        self._awaited: Awaited[_Suspect] = Awaited()
        # With the variables that each optimizer had when it was made.
        self._shadow: shadow.Shadow | None = None
        self._shadowed: list[object] = []
        self._needs_shadow = self._is_sharded = False
        self._postponed: Optimizer | None = None
        self._has_given_up = False
        # A trainer knows that its last step has come, whose probe then takes no second run.
        self.is_last = False
        for backend in backends:
            backend.keep_failures(self)

    def run(self, step: Step, args: Any, kwargs: Any) -> Any:
        """Call the step's function."""
        if self._has_given_up or Listener.is_rerunning() or not torch.is_grad_enabled():
            return step.function(*args, **kwargs)
        probed = None
        try:
            probed = self._begin(step, args, kwargs)
        except Exception as error:  # whatever went wrong with observing, training must go on
            self._give_up(error)
        if probed:
            result = self._probing.run(probed, self._calls[-1], args, kwargs)
        else:
            result = run_step(step.function, args, kwargs)
        try:
            self._end(step)
        except Exception as error:
            self._give_up(error)
        return result

    def _begin(self, step: Step, args: Any, kwargs: Any) -> Scene | None:
        """The scene, if this call is to be probed."""
        for backend in self._backends:
            backend.settle()
        self._is_still_armed(waiting=False)
        if self._calls:
            self._calls[-1].step.overwrites |= self._calls[-1].was_overwritten
        if (updates := self._updates()) != self._began:
            self._calls.clear()
            self._began = updates
        scene, is_due = None, self._probing.is_due(begins=not self._calls, is_last=self.is_last)
        if is_due or step.calls < STUDIED_CALLS:
            scene = self._scene(step, args, kwargs)
            step.study(scene.reach)
        self._needs_shadow |= is_due and self._shadow is None
        if self._needs_shadow and updates > self._first and self.is_armed:
            self._make_shadow((scene or self._scene(step, args, kwargs)).reach)
        self._calls.append(Call(step, args, kwargs, updates))
        step.calls += 1
        return scene if is_due else None

    def _end(self, step: Step) -> None:
        step.end_study()
        if self._postponed is not None:
            optimizer, self._postponed = self._postponed, None
            self._keep(optimizer)

    def close(self) -> None:
        """Let go of the batches."""
        self._calls.clear()
        self.arm(False)

    def _give_up(self, error: Exception) -> None:
        self._has_given_up = True
        self._calls.clear()
        warn(f"gradwatch cannot probe or replay this step, and training goes on: {error!r}")

    def _updates(self) -> int:
        return sum(backend.calls() for backend in self._backends)

    def _scene(self, step: Step, args: Any, kwargs: Any) -> Scene:
        own = [(b.model, b.optimizer, chain_of(b)) for b in self._backends]
        reach = Reach([step.function, *step.uses, args, kwargs, own], list(step.changes))
        return Scene(self._backends, reach)

    def _scene_of(self, call: Call) -> Scene:
        return self._scene(call.step, call.args, call.kwargs)

    @property
    def is_armed(self) -> bool:
        return self._is_armed and self._replayed is None

    def keep_if(self, optimizer: Optimizer, failure: torch.Tensor | float) -> None:
        """This waits for the device only where the weights cannot be kept without."""
        if isinstance(failure, torch.Tensor):
            if not self._calls:
                return
            if not tensors.is_on_host(failure) and self._keeps_on_device(failure):
                self._awaited.add(failure, self._suspect(optimizer))
                return
            failure = failure.tolist()
        if not math.isfinite(failure):
            self._keep(optimizer)

    def _keeps_on_device(self, failure: torch.Tensor) -> bool:
        """A sharded model is not replayed, so it needs no weights."""
        if self._shadow and all(map(operator.is_, self._shadowed, self._names())):
            with contextlib.suppress(RuntimeError):  # a weight has moved, or changed its type
                self._shadow.fill_if(failure)
                return True
        if self._shadow and self._is_still_armed(waiting=True):
            self._shadow = None
        return self._is_sharded

    def _make_shadow(self, reach: Reach) -> None:
        """A check waits anyway. Processes must replay at the same time, to tell each other."""
        self._needs_shadow, weights = False, reach.parameters
        self._is_sharded = any(map(shards.is_sharded, weights))
        checks = any(isinstance(s, CheckGradient) for b in self._backends for s in chain_of(b))
        if not (checks or shards.has_peers() or reach.obstacle) and shadow.is_affordable(weights):
            self._shadow, self._shadowed = shadow.Shadow(weights), self._names()

    def _names(self) -> list[object]:
        return [backend.names for backend in self._backends]

    def _suspect(self, optimizer: Optimizer) -> _Suspect:
        failed = next(backend for backend in self._backends if backend.optimizer is optimizer)
        return _Suspect(list(self._calls), failed, self._updates() - self._began)

    def _keep(self, optimizer: Optimizer) -> None:
        """The optimizer's gradients have failed, and its weights are still intact."""
        if internals.backward_id() >= 0:
            self._postponed = optimizer
        elif self._is_still_armed(waiting=True) and self._calls:
            self._replay(self._suspect(optimizer))

    def note_loss(self, loss: torch.Tensor | float | None) -> None:
        """After a call. The first loss after an update is that step's."""
        noted, self._noted = self._noted, self._updates()
        if noted != self._noted and loss is not None and self._calls and self.is_armed:
            self._awaited.add(loss, _Suspect(list(self._calls)))
            self._is_still_armed(waiting=False)

    def _is_still_armed(self, *, waiting: bool) -> bool:
        """After replaying any step that has turned out to have failed."""
        if self.is_armed and (suspect := self._awaited.first_failed(waiting=waiting)):
            self._replay(suspect)
        return self.is_armed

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
            self._replayed = Replayed(
                origin, optimizer, found.weight, batch, arrays if is_chief else {}
            )
        except Exception as error:  # it is raised where the session warns of it
            self._replayed = error

    def arm(self, armed: bool) -> None:
        self._is_armed, self._replayed = armed, None
        self._shadow, self._needs_shadow = None, armed
        self._awaited.clear()

    def is_open(self) -> bool:
        return self._replayed is None

    def replay(self) -> Replayed:
        self._is_still_armed(waiting=True)
        if isinstance(self._replayed, Exception):
            raise self._replayed
        if (
            self._replayed is None
            and self._calls
            and (why := self._scene_of(self._calls[-1]).reach.obstacle)
        ):
            return Replayed(unknown(f"the step cannot be replayed: {why}"))
        return self._replayed or Replayed(unknown("its batch did not go through the wrapped step"))

    def probe(self, step: int) -> Probe | None:
        return self._probing.probe(step, self._calls, self._scene_of)

    def cuts(self) -> Sequence[tuple[object, Cut]]:
        return self._probing.cuts
