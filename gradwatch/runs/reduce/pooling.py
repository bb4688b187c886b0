"""Reduces a run to about as many values as a chart has pixels, and loses no spike or NaN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gradwatch.events.block import Floats, Records, joined
from gradwatch.runs.reduce.streaming import resolve
from gradwatch.runs.reduce.tiles import (
    HIGH,
    NEGATED_LOW,
    NON_FINITE,
    distinct,
    greatest,
    tiles_of,
    widths,
)
from gradwatch.runs.run import Run, snapshot
from gradwatch.runs.source import At, Columns


@dataclass(frozen=True)
class Envelope:
    """The least and greatest finite value of each variable in each bucket of steps.

    Only buckets that hold steps are here. When all steps fit, each has a bucket of its own.
    """

    variables: tuple[str, ...]
    first_steps: Records  # [buckets]
    last_steps: Records  # [buckets]
    peaks: Floats  # [3, buckets, variables]
    peak_steps: Records  # [3, buckets, variables]

    @property
    def low(self) -> Floats:
        """[variables, buckets]; NaN where no value was finite."""
        return np.transpose(-self.peaks[NEGATED_LOW])

    @property
    def high(self) -> Floats:
        return np.transpose(self.peaks[HIGH])

    @property
    def non_finite(self) -> Records:
        """[variables, buckets]; whether any value was NaN or Inf."""
        return np.asarray(self.peaks[NON_FINITE].T == 1)

    def only(self, variables: Sequence[str]) -> "Envelope":
        columns = [self.variables.index(name) for name in variables]
        peaks, steps = self.peaks[..., columns], self.peak_steps[..., columns]
        return replace(self, variables=tuple(variables), peaks=peaks, peak_steps=steps)

    def merged(self, keys: Records) -> "Envelope":
        """Neighbouring buckets that share a key become one."""
        starts = np.unique(keys, return_index=True)[1]
        ends = self.first_steps[starts], np.maximum.reduceat(self.last_steps, starts)
        return Envelope(self.variables, *ends, *greatest(keys, self.peaks, self.peak_steps))

    def line(self, variable: str) -> tuple[Records, Floats]:
        """Each bucket's low and high at their own steps, and NaN where none was finite."""
        column = self.variables.index(variable)
        (high, negated_low, failed), steps = self.peaks[..., column], self.peak_steps[..., column]
        values = np.array([high, -negated_low, np.full(len(high), np.nan)])
        drawn = np.array([~np.isnan(high), -negated_low < high, np.isnan(high) & (failed == 1)])
        order = np.argsort(steps[drawn], kind="stable")
        return steps[drawn][order], values[drawn][order]

    def failures(self, variable: str) -> Records:
        """In each bucket, the first step on which it was NaN or Inf."""
        place = NON_FINITE, slice(None), self.variables.index(variable)
        return np.asarray(self.peak_steps[place][self.peaks[place] == 1])


@dataclass(frozen=True)
class Heatmap:
    """A cell is non-finite, or else has a value, or else was not measured."""

    rows: tuple[tuple[str, ...], ...]  # the variables that each row pools
    first_steps: Records  # [buckets]
    last_steps: Records  # [buckets]
    values: Floats  # [rows, buckets]; NaN where non-finite or not measured
    non_finite: Records  # [rows, buckets]
    steps: Records  # [rows, buckets]; that of the value, or of the first NaN or Inf

    @property
    def measured(self) -> Records:
        measured: Records = self.non_finite | ~np.isnan(self.values)
        return measured


def envelope(
    run: Run,
    stat: str = "norm",
    *,
    at: At | None = None,
    variables: Sequence[str] | None = None,
    steps: range | None = None,
    buckets: int = 600,
    superseded: bool = False,
    attempt: int | None = None,
    progress: Callable[[float], object] | None = None,
) -> Envelope:
    """One of `events.stats` in at most `buckets` buckets. `progress` gets the share done."""
    source = snapshot(run).source
    place = resolve(source, stat, at)
    columns = Columns(source.outline.names if variables is None else variables)
    selected = list(source.select(steps, superseded, attempt, stat=stat))
    numbers = distinct(joined((stretch.steps[rows] for stretch, rows in selected), np.int64))
    tile, width = widths(numbers, buckets)
    ids, starts, counts = np.unique(numbers // width, return_index=True, return_counts=True)
    peaks = np.full((3, len(ids), len(columns.names)), np.nan)
    peak_steps = np.zeros(peaks.shape, np.int64)
    for done, (stretch, rows) in enumerate(selected):
        own, tiles = stretch.steps[rows], tiles_of(stretch, stat, place, rows, tile)
        keys = distinct(own // tile) // (width // tile)
        values, indices = columns.of(stretch, tiles[0], np.nan), columns.of(stretch, tiles[1], 0)
        values, indices = greatest(keys, values, indices)
        slots = np.searchsorted(ids, distinct(keys))
        stays = np.isnan(values) | (peaks[:, slots] >= values)
        peaks[:, slots] = np.where(stays, peaks[:, slots], values)
        peak_steps[:, slots] = np.where(stays, peak_steps[:, slots], own[indices.astype(np.intp)])
        if progress:
            progress((done + 1) / len(selected))
    return Envelope(columns.names, numbers[starts], numbers[starts + counts - 1], peaks, peak_steps)


def heatmap(
    pooled: Envelope, groups: Sequence[Sequence[str]], pool: Literal["max", "min"] = "max"
) -> Heatmap:
    """Pool the variables too, into `groups` such as layers."""
    places = {name: column for column, name in enumerate(pooled.variables)}
    layer, sign = (HIGH, 1) if pool == "max" else (NEGATED_LOW, -1)
    values = np.empty((len(groups), len(pooled.first_steps)))
    non_finite, steps = np.empty(values.shape, bool), np.empty(values.shape, np.int64)
    for row, group in enumerate(groups):
        members = [places[name] for name in group]
        peaks, peak_steps = pooled.peaks[..., members], pooled.peak_steps[..., members]
        best = np.fmax.reduce(peaks, axis=-1, initial=np.nan)
        first = peak_steps.min(axis=-1, where=peaks == best[..., None], initial=2**63 - 1)
        non_finite[row] = best[NON_FINITE] == 1
        values[row] = np.where(non_finite[row], np.nan, sign * best[layer])
        steps[row] = np.where(non_finite[row], first[NON_FINITE], first[layer])
    rows = tuple(tuple(group) for group in groups)
    return Heatmap(rows, pooled.first_steps, pooled.last_steps, values, non_finite, steps)


def extremes(values: Floats, buckets: int = 600) -> Records:
    """The indices to draw of one series, such as a column of `steps()`, in order.

    They are the ends, and each bucket's least, greatest and first non-finite value.
    """
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    width = -(-len(values) // buckets)
    table = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    finite = np.isfinite(table)
    picks = [
        np.where(finite, table, np.inf).argmin(axis=1),
        np.where(finite, table, -np.inf).argmax(axis=1),
        finite.argmin(axis=1),
    ]
    indices = (np.array(picks) + width * np.arange(len(table))).ravel()
    return np.unique(np.append(indices, [0, len(values) - 1]))
