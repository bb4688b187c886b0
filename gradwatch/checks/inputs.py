"""What a check can be given. `diagnosis` makes these, and all checks share what they compute."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.checks.failures.incidents import Failures, Incident
from gradwatch.checks.learning.standing import Standing
from gradwatch.checks.profile import Profile, Updates
from gradwatch.checks.progress import Progress
from gradwatch.checks.timeline import Timeline
from gradwatch.events.block import Floats, Records
from gradwatch.events.inspections import Probe
from gradwatch.runs import Run
from gradwatch.runs.outline import Outline
from gradwatch.runs.reduce.streaming import Chunk
from gradwatch.runs.source import At

# The columns of `Run.steps` that depend on the batch.
_OF_THE_BATCH = ("global_norm", "applied_norm", "loss")


@dataclass(frozen=True)
class WholeRun:
    """The run, once its phases have been checked."""

    run: Run
    outline: Outline
    timelines: Sequence[Timeline]
    found_in_phases: Sequence[Finding]


class WholePhase(Timeline):
    """A phase that has steps, with those that failed."""

    @cached_property
    def failures(self) -> Failures:
        return Failures(weakref.proxy(self))  # a cycle would keep the run's tables in memory

    @cached_property
    def incidents(self) -> list[Incident]:
        return self.failures.incidents()

    @cached_property
    def progress(self) -> Progress:
        return Progress.of(self)


@dataclass(frozen=True)
class SoundPhase(Timeline):
    """A phase up to any NaN or collapsed loss scale that ruined it. Later steps show only that.

    A batch that `SkipSpikes` skipped did no harm, and counts as not measured.
    """

    # That of the phase which this one goes on from.
    earlier_progress: Progress | None
    # The highest `batch` of the whole phase, or NaN.
    last_batch: float

    def ends_epoch(self, step: int) -> bool:
        """An epoch's last batch may hold only a few examples, and is then noisier than the rest."""
        return self.epoch_and_batch(step)[1] == self.last_batch

    @cached_property
    def _skipped(self) -> Records:
        """With the steps that were accumulated into them."""
        upcoming = np.searchsorted(self.skips["step"], self.steps)
        return self.steps[np.append(self.skips["first_step"], np.inf)[upcoming] <= self.steps]

    def column(self, name: str) -> Floats:
        values = super().column(name)
        if name in _OF_THE_BATCH and len(self._skipped):
            return np.where(np.isin(self.steps, self._skipped), np.nan, values)
        return values

    def chunks(
        self, stat: str | None = None, *, at: At | None = None, steps: range | None = None
    ) -> Iterator[Chunk]:
        for chunk in super().chunks(stat, at=at, steps=steps):
            kept = ~np.isin(chunk.steps, self._skipped)
            if kept.all():
                yield chunk
            elif kept.any():
                grids = chunk.values[kept], chunk.measured[kept]
                yield Chunk(chunk.steps[kept], chunk.variables, *grids)

    @cached_property
    def probes(self) -> list[Probe]:
        return [probe for probe in super().probes if probe.step not in self._skipped]

    @cached_property
    def progress(self) -> Progress:
        return Progress.of(self, self.earlier_progress)

    @cached_property
    def standing(self) -> Standing:
        return Standing.of(self, self.progress)

    @cached_property
    def profile(self) -> Profile:
        return Profile.of(self)

    @cached_property
    def updates(self) -> Updates:
        return Updates.of(self)
