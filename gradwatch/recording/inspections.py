"""Decides when to probe and when to replay, and keeps what they find. Its session calls it."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from gradwatch.causes.set_up import mistakes
from gradwatch.chain.dialects import dialect_for
from gradwatch.chain.problems import tell
from gradwatch.events.block import Records
from gradwatch.events.inspections import Cut, Origin, Probe, Replay
from gradwatch.events.untrusted import printable
from gradwatch.recording.failures import Failure
from gradwatch.recording.options import Options
from gradwatch.recording.recorder import Recorder

MOST_REPLAYS = 3


@dataclass(frozen=True)
class Replayed:
    origin: Origin
    # The optimizer under which it failed, as `Backend.optimizer`, if that is known.
    optimizer: object = None
    # The variable that was broken already, as in `Backend.variables`.
    weight: object = None
    # The batch, in the structure that the step got, and its arrays by name.
    batch: object = None
    arrays: Mapping[str, Records] = field(default_factory=dict)


class Inspector(Protocol):
    """A backend's view of the whole training step. Only the training thread calls it."""

    def arm(self, armed: bool) -> None:
        """While it is armed, the first step that fails is kept, with its batch and its weights."""

    def is_open(self) -> bool:
        """False while a failed step is kept."""

    def probe(self, step: int) -> Probe | None:
        """Look at the latest batch, or at the one that is kept."""

    def replay(self) -> Replayed:
        """Run the step that is kept again. A second call gives the same answer."""

    def cuts(self) -> Sequence[tuple[object, Cut]]:
        """Why some variables have no gradient, each with its optimizer."""


class Inspections:
    def __init__(
        self,
        inspector: Inspector,
        recorders: Sequence[Recorder],
        options: Options,
        flush: Callable[[], None],
    ) -> None:
        self._inspector, self._recorders = inspector, recorders
        self._options, self._flush = options, flush
        self.failed_batch: object = None
        self._replays, self._armed = 0, options.replay
        # The recorder and the replay of the failure that is still going on.
        self._ongoing: tuple[Recorder, Replay] | None = None
        # A probe is due once the loop has taken more steps than this.
        self.next_probe: float = 0 if options.probe_every else math.inf
        self._probed: int | None = None
        self._has_looked_for_cuts = False
        inspector.arm(self._armed)
        for recorder in recorders:
            recorder.alarms.awaits_replay = options.replay
        self._thread = threading.get_ident()
        _OPEN.add(self)

    def close(self) -> None:
        _OPEN.discard(self)

    def replay_others(self) -> None:
        for other in self._others():
            if other._armed and not other._inspector.is_open():
                with other._trying_to("replay"):
                    other._inspector.replay()

    def after_steps(self, steps: int, *, last: bool = False) -> None:
        """`steps` counts the loop's steps in this session."""
        due = steps > self.next_probe or (last and self._probed not in (None, steps))
        if due or any(recorder.alarms.pending for recorder in self._recorders):
            self._flush()
            if due and (self._probed is None or self._is_sound(since_arming=True)):
                self._probe(steps)
            elif due:
                self.next_probe = steps - 1 + (self._options.probe_every or 1)
            self._replay()
        if self._ongoing and self._is_sound():
            self._rearm()
        if not self._has_looked_for_cuts:
            self._look_for_cuts()
        for other in self._others() if last and self._ongoing else ():
            other._catch_up()

    def _look_for_cuts(self) -> None:
        self._has_looked_for_cuts = True
        with self._trying_to("trace"):
            for optimizer, cut in self._inspector.cuts():
                recorder = self._recorder_of(optimizer, self._recorders)
                step = recorder.last_step + (not recorder.has_recorded)
                recorder.documents.append(replace(cut, step=step))

    def _others(self) -> list["Inspections"]:
        """The other watchers of the same loop, such as that of a GAN's second model."""
        return [o for o in list(_OPEN) if o is not self and o._thread == threading.get_ident()]

    def _catch_up(self) -> None:
        self._flush()
        self._replay()

    def _trains(self, replayed: Replayed) -> bool:
        backends = [recorder.backend for recorder in self._recorders]
        own = [part for b in backends for part in (b.optimizer, *b.variables().values())]
        return any(part is replayed.optimizer or part is replayed.weight for part in own)

    def _is_sound(self, *, since_arming: bool = False) -> bool:
        alarms = [recorder.alarms for recorder in self._recorders]
        return all(a.is_sound and not (since_arming and self._armed and a.pending) for a in alarms)

    def _probe(self, steps: int) -> None:
        working = [recorder for recorder in self._recorders if recorder.has_recorded]
        is_first, every = self._probed is None, self._options.probe_every or 1
        step = working[0].last_step if working else 0
        calls_a_step = working[0].calls_a_step if working else 1
        self.next_probe, self._probed = math.inf, None  # for good, if this one fails
        with self._trying_to("probe"):
            if working and (probe := self._inspector.probe(step)):
                for recorder in working:
                    recorder.documents.append(replace(probe, step=recorder.last_step))
                if is_first and self._options.verbose and working[0].backend.is_chief:
                    _tell_mistakes(probe, working[0])
            self.next_probe = steps - 1 + math.ceil((every - step % every) / calls_a_step)
            self._probed = steps

    def _replay(self) -> None:
        failing = {r: failure for r in self._recorders if (failure := r.alarms.take_pending())}
        has_failed = bool(failing)
        if failing and self._armed:
            self._armed, self._replays = False, self._replays + 1
            replayed = Replayed(Origin("unknown", cause="the replay failed"))
            with self._trying_to("replay"):
                replayed = self._inspector.replay()
            self._inspector.arm(False)
            for other in self._others():
                if other._trains(replayed):
                    other._catch_up()
                    self._ongoing = self._ongoing or other._ongoing
            if self._ongoing is None:
                self._explain(replayed, failing)
        for recorder, failure in failing.items():
            if self._ongoing and self._ongoing[0] is not recorder:
                first, replay = self._ongoing
                link = Replay(failure.step, replay.origin, first.folder().name, replay.step)
                recorder.documents.append(link)
                recorder.alarms.explain(failure, replay.origin, quietly=True)
            else:
                recorder.alarms.explain(failure, None)
        if has_failed:
            self._flush()  # a live check is waiting for the origin

    def _explain(self, replayed: Replayed, failing: dict[Recorder, Failure]) -> None:
        """For the recorder under which it began, which is taken out of `failing`."""
        in_order = sorted(failing, key=lambda recorder: failing[recorder].wall_time)
        culprit = self._recorder_of(replayed.optimizer, in_order)
        failure = failing.pop(culprit)
        replay = Replay(failure.step, _refined(replayed.origin, failure))
        self._ongoing = culprit, replay
        culprit.documents.append(replay)
        culprit.alarms.explain(failure, replay.origin)
        self._keep(replayed, culprit, failure.step)

    def _rearm(self) -> None:
        self._flush()
        if self._is_sound():
            self._replay()
            self._ongoing, self._armed = None, self._replays < MOST_REPLAYS
            self._inspector.arm(self._armed)

    def _keep(self, replayed: Replayed, recorder: Recorder, step: int) -> None:
        if self.failed_batch is None:
            self.failed_batch = replayed.batch
        if self._options.save_batch and replayed.arrays:
            with self._trying_to("save the batch of"):
                path = recorder.folder() / f"failed-batch-{step}.npz"
                np.savez(path, **replayed.arrays)  # type: ignore[arg-type]

    def _recorder_of(self, optimizer: object, among: Sequence[Recorder]) -> Recorder:
        return next((r for r in among if r.backend.optimizer is optimizer), among[0])

    def _trying_to(self, action: str) -> contextlib.AbstractContextManager[None]:
        return self._recorders[0].warnings.trying_to(f"{action} the step")


_OPEN: set[Inspections] = set()


def _tell_mistakes(probe: Probe, recorder: Recorder) -> None:
    for mistake in mistakes(probe, dialect_for(recorder.backend.optimizer)):
        if mistake.is_proven:
            recorder.told.add(mistake.kind)
            tell(printable(f"gradwatch: {mistake.message} {mistake.advice}"))


def _refined(origin: Origin, failure: Failure) -> Origin:
    """Weights that were broken before a step may be the work of the update before it."""
    if origin.where == "unknown" and failure.stage:
        cause = f"{failure.stage} made a finite gradient NaN or Inf"
        return Origin("chain", op=failure.stage, cause=cause, advice="Look there for an overflow.")
    if origin.where == "weights" and failure.bad_update:
        cause, advice = failure.bad_update
        return replace(origin, where="update", op=None, cause=cause, advice=advice)
    return origin
