"""`Scope`: one stat of some variables and steps of a run, read once for all charts that show it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradwatch.charts.drawing.style import BUCKETS
from gradwatch.charts.drawing.text import short_names
from gradwatch.events.block import Floats, Records
from gradwatch.events.stats import STATS
from gradwatch.runs import Run
from gradwatch.runs.outline import Outline
from gradwatch.runs.overview import outline
from gradwatch.runs.reduce.pooling import Envelope, envelope
from gradwatch.runs.reduce.streaming import stream


class StepValues(NamedTuple):
    """A value for each variable. It is NaN if the variable `failed`, or was not measured."""

    step: int
    values: Floats
    failed: Records


@dataclass(frozen=True)
class Scope:
    run: Run
    variables: tuple[str, ...]
    stat: str
    at: str | None = None
    steps: range | None = None
    # One attempt with its superseded steps, instead of the current line of training.
    attempt: int | None = None
    progress: Callable[[float], object] | None = field(default=None, compare=False)

    @property
    def outline(self) -> Outline:
        return outline(self.run)

    @property
    def title(self) -> str:
        tap = f" at {self.at!r}" if self.at and self.at not in self.outline.taps[:1] else ""
        label = STATS[self.stat].label if self.stat in STATS else self.stat
        return label + tap + " (estimated)" * self.is_estimated

    @property
    def is_estimated(self) -> bool:
        sampled = self.outline.estimated_updates if self.stat.startswith("update_") else frozenset()
        return self.outline.estimated or not sampled.isdisjoint(self.variables)

    @cached_property
    def pooled(self) -> Envelope:
        """No bucket is too narrow to see, even where steps were logged at uneven intervals."""
        where = self._where(self.steps)
        pooled = envelope(self.run, self.stat, buckets=BUCKETS, progress=self.progress, **where)
        return _evenly(pooled) if len(pooled.first_steps) > 1 else pooled

    @property
    def is_empty(self) -> bool:
        return bool(np.isnan(self.pooled.high).all() and not self.pooled.non_finite.any())

    def short_names(self, width: int) -> dict[str, str]:
        """Each of the run's variables, shortened so that it can be told from all the others."""
        return dict(zip(self.outline.names, short_names(self.outline.names, width), strict=True))

    def only(self, variables: Sequence[str]) -> "Scope":
        """Fewer variables. What has been pooled already is not read again."""
        part = replace(self, variables=tuple(variables))
        if "pooled" in vars(self) and set(variables) <= set(self.variables):
            vars(part)["pooled"] = self.pooled.only(variables)
        return part

    def largest(self) -> str:
        """The variable with the highest peak."""
        return self.variables[int(np.fmax.reduce(self.pooled.high, axis=1, initial=0).argmax())]

    def at_step(self, step: int | None = None) -> StepValues:
        """The measured step that is nearest to `step`. By default, the last one with a number."""
        pooled = self.pooled
        if step is None:
            numbered = np.flatnonzero(~np.isnan(pooled.high).all(axis=0))
            bucket = numbered[-1] if len(numbered) else -1
        else:
            distances = np.maximum(pooled.first_steps - float(step), step - pooled.last_steps * 1.0)
            bucket = distances.argmin()
        span = range(pooled.first_steps[bucket], pooled.last_steps[bucket] + 1)
        steps, values, measured = self.read(span)
        if step is None:
            row = np.lexsort([steps, np.isfinite(values).any(axis=1)])[-1]
        else:
            row = np.abs(steps - float(step)).argmin()
        finite = np.isfinite(values[row])
        failed = measured[row] & ~finite
        return StepValues(int(steps[row]), np.where(finite, values[row], np.nan), failed)

    def read(self, steps: range | None) -> tuple[Records, Floats, Records]:
        """A few steps or variables in full: the steps, the values, and which were measured."""
        chunks = list(stream(self.run, self.stat, **self._where(steps)))
        none = np.empty((0, len(self.variables)))
        return (
            np.concatenate([np.empty(0, np.int64), *(chunk.steps for chunk in chunks)]),
            np.concatenate([none, *(chunk.values for chunk in chunks)]),
            np.concatenate([none.astype(bool), *(chunk.measured for chunk in chunks)]),
        )

    def _where(self, steps: range | None) -> dict[str, Any]:
        """The arguments that `envelope` and `stream` share."""
        where = {"at": self.at, "variables": self.variables, "steps": steps}
        return where | {"attempt": self.attempt, "superseded": self.attempt is not None}


def _evenly(pooled: Envelope) -> Envelope:
    offsets = pooled.first_steps - float(pooled.first_steps[0])
    slots = (offsets / (offsets[-1] or 1) * BUCKETS).astype(int)
    return pooled.merged(slots)
