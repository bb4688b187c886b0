"""Where a run goes on: at which step, in which phase, and in which file."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gradwatch.chain.differences import chain_differences
from gradwatch.chain.wrappers import OBSERVED
from gradwatch.events.block import Records
from gradwatch.events.manifest import Manifest
from gradwatch.events.records.history import read_history
from gradwatch.events.records.writer import EventWriter


@dataclass
class Attempt:
    """This process's file in one folder. A later `fit` or phase goes on in it."""

    folder: Path
    phase: int = 0
    # The newest manifest of the attempt that this one resumes.
    resumes: Manifest | None = None
    first_step: int | None = None
    next_step: int = 0
    iterations: int = 0
    writer: EventWriter | None = None
    _manifest: Manifest | None = None
    _optimizer: weakref.ref[object] | None = None
    _owners: weakref.WeakValueDictionary[int, object] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def is_of(self, optimizer: object) -> bool:
        return self._optimizer is not None and self._optimizer() is optimizer

    def shares_any(self, owners: list[object]) -> bool:
        return any(self._owners.get(id(owner)) is owner for owner in owners)

    def begin(
        self, manifest: Manifest, trainee: "Trainee", warn: Callable[[str], None]
    ) -> tuple[EventWriter, int]:
        """Get ready for blocks of this kind. Returns the writer, and their manifest's id."""
        last = self._manifest
        if last and (
            not self.is_of(trainee.optimizer)
            or len(last.chain) != len(manifest.chain)
            or _differences(last, manifest)
        ):
            self.phase += 1
        elif self.resumes and (changes := _differences(self.resumes, manifest)):
            warn(
                f"This run resumes with a different chain: {'; '.join(changes)}. A chain is not "
                "saved with the optimizer, so attach it again after loading."
            )
        self.resumes, self._optimizer = None, weakref.ref(trainee.optimizer)
        self._owners.update({id(owner): owner for owner in trainee.owners})
        manifest = replace(
            manifest, id=last.id if last else 0, phase=self.phase, first_step=self.first_step
        )
        self._manifest = (
            manifest if last in (None, manifest) else replace(manifest, id=manifest.id + 1)
        )
        if self.writer and not self.writer.path.exists():
            self.writer = None
            warn(
                f"{str(self.folder)!r}, or the event file in it, was deleted or renamed during "
                "training. Recording goes on there in a new file, which lacks the earlier steps."
            )
        if self.writer is None:
            self.writer, last = EventWriter(self.folder), None
            _ATTEMPTS[self.folder] = self
        if self.writer.has_rival():
            warn(
                f"Another process is recording to {str(self.folder)!r} at the same time, which "
                "mixes two trainings in one run. Give each its own folder."
            )
        if self._manifest != last:
            self.writer.add_manifest(self._manifest)
        return self.writer, self._manifest.id


_ATTEMPTS: dict[Path, Attempt] = {}


def _differences(before: Manifest, after: Manifest) -> list[str]:
    chains = ([s for s in m.chain if s.processor not in OBSERVED] for m in (before, after))
    return chain_differences(*chains)


@dataclass(frozen=True)
class Start:
    attempt: Attempt
    step: int
    warning: str | None = None


@dataclass(frozen=True)
class Trainee:
    """What is about to train, as far as it tells where in the run we are."""

    folder: Path
    iterations: int
    epoch: int
    names: frozenset[str]
    optimizer: object = field(compare=False)
    # The model and its variables, by which a new optimizer on the same model is known.
    owners: list[object] = field(compare=False)


def locate(trainee: Trainee, initial_step: int | None) -> Start:
    own = _ATTEMPTS.get(trainee.folder)
    if own and own.writer and own.writer.path.exists():
        step = None
        if own.is_of(trainee.optimizer) and trainee.iterations >= own.iterations:
            step = own.next_step + trainee.iterations - own.iterations
        elif not own.is_of(trainee.optimizer) and own.shares_any(trainee.owners):
            step = own.next_step if trainee.iterations == 0 else None
        if step is not None and (initial_step is None or initial_step >= own.next_step):
            return Start(own, step if initial_step is None else initial_step)

    history = read_history(trainee.folder)
    if history.manifest is None or not len(history.steps):
        return Start(
            Attempt(trainee.folder), trainee.iterations if initial_step is None else initial_step
        )
    recorded = {variable.name for variable in history.manifest.variables}
    phases = _phases(_current(history.steps))
    # A checkpoint of other variables than the last phase's is from an earlier one.
    earlier = len(phases) > 1 and bool(trainee.names) and trainee.names != recorded
    if trainee.iterations:
        step = _step_of(phases[-2] if earlier else phases[-1], trainee)
        phase = history.manifest.phase - earlier
    else:
        step, phase = (
            _after_epoch(np.concatenate(phases), trainee.epoch - 1),
            history.manifest.phase + 1,
        )
    step = step if initial_step is None else initial_step
    if step:
        return Start(
            Attempt(trainee.folder, max(phase, 0), None if earlier else history.manifest), step
        )
    warning = (
        f"{str(trainee.folder)!r} already holds a run, and this one starts at step 0, so it "
        "supersedes all of that. Use a new folder for a new run, or pass numbered=True to give "
        "each trial, fold or seed its own. To go on, restore the optimizer too, or pass "
        "initial_step."
    )
    return Start(Attempt(trainee.folder), 0, warning)


def _current(steps: Records) -> Records:
    """Without the steps that a later attempt superseded."""
    least_later = np.minimum.accumulate(steps["step"][::-1])[::-1]
    current: Records = steps[np.append(steps["step"][:-1] < least_later[1:], True)]
    return current


def _phases(steps: Records) -> list[Records]:
    return np.split(steps, np.flatnonzero(np.diff(steps["iterations"]) < 0) + 1)


def _step_of(steps: Records, trainee: Trainee) -> int:
    """The step that follows a checkpoint with this counter.

    Skipped and accumulated calls leave the counter alone, so several steps may fit. The epoch
    can tell them apart. Otherwise it is the last, which hides no step that the checkpoint holds.
    """
    fitting = steps[steps["iterations"] == trainee.iterations][1:]
    opening = fitting[(fitting["epoch"] == trainee.epoch) & (fitting["batch"] == 0)]
    if len(opening):
        return int(opening["step"][-1])
    before = steps[steps["iterations"] <= trainee.iterations]
    nearest = before[-1] if len(before) else steps[0]
    return max(0, int(nearest["step"] + 1 + trainee.iterations - nearest["iterations"]))


def _after_epoch(steps: Records, epoch: int) -> int:
    """With only the weights restored, `initial_epoch` is all there is to go by."""
    within = steps["step"][steps["epoch"] == epoch]
    return int(within[-1]) + 1 if epoch >= 0 and len(within) else 0
