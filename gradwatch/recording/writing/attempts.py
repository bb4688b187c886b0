"""This process's file in a run's folder, with its phases and manifests."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradwatch.chain.differences import chain_differences
from gradwatch.chain.wrappers import OBSERVED
from gradwatch.events.manifest import Manifest
from gradwatch.events.records.writer import EventWriter
from gradwatch.recording.writing.blocks import Steps
from gradwatch.recording.writing.outputs import write_summaries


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


class Attempt:
    """A later `fit` or phase goes on in it. `resumes` is the manifest of the attempt before."""

    def __init__(
        self, folder: Path, first_step: int, phase: int = 0, resumes: Manifest | None = None
    ) -> None:
        self.folder = folder
        self.writer: EventWriter | None = None
        # After the steps so far. `iterations` is the optimizer's counter.
        self.next_step = self.iterations = 0
        self._first_step, self._phase, self._resumes = first_step, phase, resumes
        self._manifest: Manifest | None = None
        self._optimizer: Callable[[], object] = lambda: None  # a weak reference
        self._owners: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def step_for(self, trainee: Trainee) -> int | None:
        """Where it goes on in this file. None if it is another training, or was rolled back."""
        if not (self.writer and self.writer.path.exists()):
            return None
        if self._optimizer() is trainee.optimizer:
            unwatched = trainee.iterations - self.iterations
            return self.next_step + unwatched if unwatched >= 0 else None
        is_same_model = any(self._owners.get(id(owner)) is owner for owner in trainee.owners)
        return self.next_step if is_same_model and not trainee.iterations else None

    def add(self, steps: Steps, trainee: Trainee, warn: Callable[[str], None]) -> None:
        self.next_step = int(steps.block.steps["step"][-1]) + 1
        manifest = self._numbered(steps.manifest, trainee, warn)
        self._manifest, self._resumes = manifest, None
        self._optimizer = weakref.ref(trainee.optimizer)
        self._owners.update({id(owner): owner for owner in trainee.owners})
        if self.writer and not self.writer.path.exists():
            self.writer = None
            warn(
                f"{str(self.folder)!r}, or the event file in it, was deleted or renamed during "
                "training. Recording goes on there in a new file, which lacks the earlier steps."
            )
        writer = self.open()
        ATTEMPTS[self.folder] = self
        if writer.has_rival():
            warn(
                f"Another process is recording to {str(self.folder)!r} at the same time, which "
                "mixes two trainings in one run. Give each its own folder."
            )
        if manifest != writer.manifest:
            writer.add_manifest(manifest)
        writer.add_block(replace(steps.block, manifest_id=manifest.id))
        write_summaries(writer, steps)

    def open(self) -> EventWriter:
        self.writer = self.writer or EventWriter(self.folder)
        return self.writer

    def _numbered(
        self, manifest: Manifest, trainee: Trainee, warn: Callable[[str], None]
    ) -> Manifest:
        """With its id and phase. Another optimizer or another chain begins a phase."""
        last = self._manifest
        if last and (
            self._optimizer() is not trainee.optimizer
            or len(last.chain) != len(manifest.chain)
            or _differences(last, manifest)
        ):
            self._phase += 1
        elif self._resumes and (changes := _differences(self._resumes, manifest)):
            warn(
                f"This run resumes with a different chain: {'; '.join(changes)}. A chain is not "
                "saved with the optimizer, so attach it again after loading."
            )
        manifest = replace(
            manifest, id=last.id if last else 0, phase=self._phase, first_step=self._first_step
        )
        return manifest if last in (None, manifest) else replace(manifest, id=manifest.id + 1)


# By folder: the latest that has had steps.
ATTEMPTS: dict[Path, Attempt] = {}


def _differences(before: Manifest, after: Manifest) -> list[str]:
    chains = ([s for s in m.chain if s.processor not in OBSERVED] for m in (before, after))
    return chain_differences(*chains)
