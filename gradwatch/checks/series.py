"""Functions on arrays that have a row for each step."""

import numpy as np

from gradwatch.events.block import Floats, Records


def spans(marked: Records) -> list[slice]:
    """The unbroken stretches of true elements."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def after_gaps(steps: Records, rows: int) -> Records:
    """Marks that many rows after each long gap in `steps`. What lies before it is no baseline."""
    marked, strides = np.zeros(len(steps), bool), np.diff(steps)
    for row in np.flatnonzero(strides > rows * max(1, np.median(strides))) if len(strides) else ():
        marked[row + 1 : row + 1 + rows] = True
    return marked


def medians(grid: Floats) -> Floats:
    """The median of each column's values that are not NaN, or NaN if it has none."""
    known = ~np.isnan(grid).all(axis=0)
    found = np.full(grid.shape[1], np.nan)
    if known.any():
        found[known] = np.nanmedian(grid[:, known], axis=0)
    return found
