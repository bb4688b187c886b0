"""Reduces a run to about as many values as a chart has pixels, and loses no spike or NaN."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gradwatch.events.block import ABSENT, Floats, Records, joined
from gradwatch.runs.cache import remember
from gradwatch.runs.reduce.streaming import resolve
from gradwatch.runs.run import Run, snapshot
from gradwatch.runs.source import At, Columns, Stretch

# Steps are first pooled into tiles of one of these widths, and the tiles are cached. Buckets are
# whole tiles, so another filter or step range mostly finds its tiles ready.
_TILE_WIDTHS = (1, *(16 * 8**power for power in range(20)))
# Pooled values lie along a first axis, in forms that all combine by their maximum. NaN is "none".
# Each comes with the step that it was measured on.
_HIGH, _NEGATED_LOW, _NON_FINITE = range(3)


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
        return np.transpose(-self.peaks[_NEGATED_LOW])

    @property
    def high(self) -> Floats:
        return np.transpose(self.peaks[_HIGH])

    @property
    def non_finite(self) -> Records:
        """[variables, buckets]; whether any value was NaN or Inf."""
        return np.asarray(self.peaks[_NON_FINITE].T == 1)

    def only(self, variables: Sequence[str]) -> "Envelope":
        columns = [self.variables.index(name) for name in variables]
        peaks, steps = self.peaks[..., columns], self.peak_steps[..., columns]
        return replace(self, variables=tuple(variables), peaks=peaks, peak_steps=steps)

    def merged(self, keys: Records) -> "Envelope":
        """Neighbouring buckets that share a key become one."""
        starts = np.unique(keys, return_index=True)[1]
        ends = self.first_steps[starts], np.maximum.reduceat(self.last_steps, starts)
        return Envelope(self.variables, *ends, *_pool(keys, self.peaks, self.peak_steps))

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
        place = _NON_FINITE, slice(None), self.variables.index(variable)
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
    numbers = _distinct(joined((stretch.steps[rows] for stretch, rows in selected), np.int64))
    tile, width = _widths(numbers, buckets)
    ids, starts, counts = np.unique(numbers // width, return_index=True, return_counts=True)
    peaks = np.full((3, len(ids), len(columns.names)), np.nan)
    peak_steps = np.zeros(peaks.shape, np.int64)
    for done, (stretch, rows) in enumerate(selected):
        own, tiles = stretch.steps[rows], _tiles(stretch, stat, place, rows, tile)
        keys = _distinct(own // tile) // (width // tile)
        values, indices = columns.of(stretch, tiles[0], np.nan), columns.of(stretch, tiles[1], 0)
        values, indices = _pool(keys, values, indices)
        slots = np.searchsorted(ids, _distinct(keys))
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
    layer, sign = (_HIGH, 1) if pool == "max" else (_NEGATED_LOW, -1)
    values = np.empty((len(groups), len(pooled.first_steps)))
    non_finite, steps = np.empty(values.shape, bool), np.empty(values.shape, np.int64)
    for row, group in enumerate(groups):
        members = [places[name] for name in group]
        peaks, peak_steps = pooled.peaks[..., members], pooled.peak_steps[..., members]
        best = np.fmax.reduce(peaks, axis=-1, initial=np.nan)
        first = peak_steps.min(axis=-1, where=peaks == best[..., None], initial=2**63 - 1)
        non_finite[row] = best[_NON_FINITE] == 1
        values[row] = np.where(non_finite[row], np.nan, sign * best[layer])
        steps[row] = np.where(non_finite[row], first[_NON_FINITE], first[layer])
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


def _distinct(numbers: Records) -> Records:
    """`np.unique`, which takes ten times as long on numbers that are nearly in order."""
    numbers = np.sort(numbers, kind="stable")
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))


def _widths(steps: Records, buckets: int) -> tuple[int, int]:
    """The widths of a tile and of a bucket. Both start at multiples of their width."""
    if len(steps) <= buckets:
        return 1, 1
    least = -(-(int(steps[-1]) - int(steps[0]) + 1) // max(1, buckets - 1))
    tile = max(width for width in _TILE_WIDTHS if width <= least)
    return tile, min(-(-least // tile), (2**63 - 1) // tile) * tile


def _tiles(stretch: Stretch, stat: str, at: At, rows: Records, width: int) -> Floats:
    """[2, 3, tiles, variables]: the peaks, and their places among the steps that `rows` marks."""

    def compute() -> Floats:
        grid, keys = stretch.values(at, stat, rows), stretch.steps[rows] // width
        tiles = np.zeros((2, 3, len(_distinct(keys)), grid.shape[1]))
        tiles[:, _HIGH], (low, places) = _pool(keys, grid), _pool(keys, grid, extreme=np.fmin)
        tiles[:, _NEGATED_LOW] = -low, places
        # That is right for the usual variable, whose values are all there and all finite.
        with np.errstate(all="ignore"):
            odd = np.flatnonzero((low <= ABSENT).any(axis=0) | ~np.isfinite(grid.sum(axis=0)))
        if len(odd):
            grid = grid.take(odd, axis=1)
            finite = np.isfinite(grid)
            values = np.where(finite & (grid != ABSENT), grid, np.nan)
            tiles[..., odd] = _pool(keys, np.array([values, -values, ~finite]))
        return tiles

    if width == 1:
        return compute()
    return remember((stretch.key, stat, at, width, rows.tobytes()), compute)


def _pool(
    keys: Records, rows: Records, labels: Records | None = None, extreme: np.ufunc = np.fmax
) -> tuple[Records, Records]:
    """The greatest of the rows that share a key, and the label of the first row that has it.

    Rows lie along the last axis but one, and come out in the order of their keys. By default a
    row's label is its index.
    """
    if labels is not None and (keys[1:] > keys[:-1]).all():
        return rows, labels
    order = np.argsort(keys, kind="stable")
    if (keys[1:] < keys[:-1]).any():
        keys, rows = keys[order], rows[..., order, :]
    ends = np.append(np.flatnonzero(keys[1:] != keys[:-1]) + 1, len(keys))
    peaks, firsts, start = [], [], 0
    # Several times faster than `reduceat` and `argmax`, which go down one column at a time.
    for size, alike in itertools.groupby(np.diff(ends, prepend=0).tolist()):
        count = len(list(alike))
        stop = start + count * size
        parts = rows[..., start:stop, :].reshape(*rows.shape[:-2], count, size, rows.shape[-1])
        peaks.append(extreme.reduce(parts, axis=-2))
        countdown = np.arange(size - 1, -1, -1, dtype=np.min_scalar_type(size))[:, None]
        left = ((parts == peaks[-1][..., None, :]).view(np.uint8) * countdown).max(axis=-2)
        firsts.append(np.arange(start + size - 1, stop, size)[:, None] - left)
        start = stop
    chosen = order[np.concatenate(firsts, axis=-2)]
    chosen = chosen if labels is None else np.take_along_axis(labels, chosen, axis=-2)
    return np.concatenate(peaks, axis=-2), chosen
