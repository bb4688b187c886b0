"""Shows probes and replay the training step: see `gradwatch.recording.inspections.Inspector`."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from gradwatch.backends.torch.backend import TorchBackend
from gradwatch.backends.torch.inspection.listening import Listener
from gradwatch.backends.torch.inspection.probes.probing import Probing
from gradwatch.backends.torch.inspection.replay.latch import Latch
from gradwatch.backends.torch.inspection.rerun.calls import STUDIED_CALLS, Call, Step
from gradwatch.backends.torch.inspection.rerun.reach import Reach
from gradwatch.backends.torch.inspection.scene import Scene
from gradwatch.backends.torch.inspection.sites import run_step
from gradwatch.chain.problems import warn
from gradwatch.events.inspections import Cut, Probe
from gradwatch.recording.faults import unknown
from gradwatch.recording.inspections import Replayed
from gradwatch.recording.options import Options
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


class Inspector:
    def __init__(self, backends: Sequence[TorchBackend], probe_every: int | None) -> None:
        self._backends, self._probing = backends, Probing(backends, probe_every)
        # The calls of the latest step.
        self._calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        # How many updates came before the first step, the latest, and the latest loss.
        self._first = self._began = self._noted = self._updates()
        self._latch = Latch(backends, self._calls, self._scene_of)
        self._has_given_up = False
        # A trainer knows that its last step has come, whose probe then takes no second run.
        self.is_last = False
        for backend in backends:
            backend.keep_failures(self._latch)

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
            step.end_study()
            self._latch.after_call()
        except Exception as error:
            self._give_up(error)
        return result

    def _begin(self, step: Step, args: Any, kwargs: Any) -> Scene | None:
        """The scene, if this call is to be probed."""
        for backend in self._backends:
            backend.settle()
        self._latch.catch_up(waiting=False)
        if self._calls:
            self._calls[-1].step.overwrites |= self._calls[-1].was_overwritten
        if (updates := self._updates()) != self._began:
            self._calls.clear()
            self._began = updates
        scene, is_due = None, self._probing.is_due(begins=not self._calls, is_last=self.is_last)
        if is_due or step.calls < STUDIED_CALLS:
            scene = self._scene(step, args, kwargs)
            step.study(scene.reach)
        # Only a whole step shows how much memory training needs.
        if (is_due or self._latch.is_unprepared) and updates > self._first:
            self._latch.prepare((scene or self._scene(step, args, kwargs)).reach)
        self._calls.append(Call(step, args, kwargs, updates))
        step.calls += 1
        return scene if is_due else None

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
        own = [(b.model, b.optimizer, b.chain) for b in self._backends]
        reach = Reach([step.function, *step.uses, args, kwargs, own], list(step.changes))
        return Scene(self._backends, reach)

    def _scene_of(self, call: Call) -> Scene:
        return self._scene(call.step, call.args, call.kwargs)

    def note_loss(self, loss: torch.Tensor | float | None) -> None:
        """After a call. The first loss after an update is that step's."""
        noted, self._noted = self._noted, self._updates()
        if noted != self._noted and loss is not None:
            self._latch.note_loss(loss)

    def arm(self, armed: bool) -> None:
        self._latch.arm(armed)

    def is_open(self) -> bool:
        return self._latch.replayed is None

    def replay(self) -> Replayed:
        self._latch.catch_up(waiting=True)
        if isinstance(replayed := self._latch.replayed, Exception):
            raise replayed
        if replayed:
            return replayed
        if self._calls and (why := self._scene_of(self._calls[-1]).reach.obstacle):
            return Replayed(unknown(f"the step cannot be replayed: {why}"))
        return Replayed(unknown("its batch did not go through the wrapped step"))

    def probe(self, step: int) -> Probe | None:
        return self._probing.probe(step, self._calls, self._scene_of)

    def cuts(self) -> Sequence[tuple[object, Cut]]:
        return self._probing.cuts
