"""Pools the steps of a stretch into tiles, which are cached, and which buckets are made of."""

import itertools

import numpy as np

from gradwatch.events.block import ABSENT, Floats, Records
from gradwatch.runs.cache import remember
from gradwatch.runs.source import At, Stretch

# There are few, so that another filter or step range mostly finds its tiles ready.
_TILE_WIDTHS = (1, *(16 * 8**power for power in range(20)))
# Pooled values lie along a first axis, in forms that all combine by their maximum. NaN is "none".
# Each comes with the step that it was measured on.
HIGH, NEGATED_LOW, NON_FINITE = range(3)


def distinct(numbers: Records) -> Records:
    """`np.unique`, which takes ten times as long on numbers that are nearly in order."""
    numbers = np.sort(numbers, kind="stable")
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))


def widths(steps: Records, buckets: int) -> tuple[int, int]:
    """The widths of a tile and of a bucket. Both start at multiples of their width."""
    if len(steps) <= buckets:
        return 1, 1
    least = -(-(int(steps[-1]) - int(steps[0]) + 1) // max(1, buckets - 1))
    tile = max(width for width in _TILE_WIDTHS if width <= least)
    return tile, min(-(-least // tile), (2**63 - 1) // tile) * tile


def tiles_of(stretch: Stretch, stat: str, at: At, rows: Records, width: int) -> Floats:
    """[2, 3, tiles, variables]: the peaks, and their places among the steps that `rows` marks."""

    def compute() -> Floats:
        grid, keys = stretch.values(at, stat, rows), stretch.steps[rows] // width
        tiles = np.zeros((2, 3, len(distinct(keys)), grid.shape[1]))
        high, _ = tiles[:, HIGH] = greatest(keys, grid, extreme=np.maximum)
        low, places = greatest(keys, grid, extreme=np.minimum)
        tiles[:, NEGATED_LOW] = -low, places
        # That is right for the usual variable, whose values are all there and all finite.
        odd = np.flatnonzero(~((low > ABSENT) & (high < np.inf)).all(axis=0))
        if len(odd):
            grid = grid.take(odd, axis=1)
            finite = np.isfinite(grid)
            values = np.where(finite & (grid != ABSENT), grid, np.nan)
            tiles[..., odd] = greatest(keys, np.array([values, -values, ~finite]))
        return tiles

    if width == 1:
        return compute()
    return remember((stretch.key, stat, at, width, rows.tobytes()), compute)


def greatest(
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
