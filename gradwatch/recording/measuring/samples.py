"""Histograms and stats in NumPy, for a backend that sends the host elements to count."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from gradwatch.events.block import HISTOGRAM_BINS, HISTOGRAM_SAMPLE, Floats, Records
from gradwatch.events.stats import GRADIENT_STATS, Stat
from gradwatch.recording.backend import SUMMARY_BUCKETS

# The columns of `Rows.gradients`, and those of `Summary.values`.
GRADIENT_WIDTH = len(GRADIENT_STATS) + 1 + HISTOGRAM_BINS
SUMMARY_WIDTH = 4 + SUMMARY_BUCKETS

FLOAT64_BIAS = 1023
FLOAT64_NON_FINITE = 2047
# Within this factor of 1, no square that matters to a norm leaves float64's range.
_SAFE_NORM = 1e140


@functools.lru_cache(256)
def spread(size: int, count: int = HISTOGRAM_SAMPLE) -> Records:
    """The places of a large tensor's sample."""
    return np.sort(np.arange(count, dtype=np.int64) * stride_in(size) % size)


def stride_in(size: int) -> int:
    """From one place of a sample to the next, wrapping round. A plain one could see one column."""
    stride = round(size * 0.6180339887)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride


def histograms(samples: Floats) -> Floats:
    """Each row's top exponent and counts, as `gradwatch.events.block.histogram_edges` has them."""
    return Joined(np.ravel(samples), [samples.shape[1]] * len(samples)).histograms()


class Joined:
    """The elements of several tensors, end to end. None of them is empty."""

    def __init__(self, elements: Floats, sizes: Sequence[int]) -> None:
        self._elements, self._sizes = np.ascontiguousarray(elements, np.float64), np.array(sizes)
        self._starts = self._sizes.cumsum() - self._sizes

    def totals(self, stat: Stat) -> Floats:
        """The total that `stat` asks for, of each tensor."""
        with np.errstate(all="ignore"):
            if stat.total == "norm":
                return self._norms()
            each = stat.each(np, self._elements)
            if stat.total == "rare_count" and not each.any():
                return np.zeros(len(self._sizes))
            way = np.maximum if stat.total == "largest" else np.add
            return way.reduceat(each, self._starts, dtype=np.float64)

    def histograms(self) -> Floats:
        exponents = (self._elements.view(np.int64) >> 52).astype(np.int16) & FLOAT64_NON_FINITE
        finite, count = exponents < FLOAT64_NON_FINITE, len(self._sizes)
        top = np.maximum.reduceat(exponents * finite, self._starts)
        bins = (exponents - (top - HISTOGRAM_BINS + 1).repeat(self._sizes)).clip(1, None)
        places = (np.arange(count) * HISTOGRAM_BINS).repeat(self._sizes) + bins * (exponents > 0)
        counted = places if finite.all() else places[finite]
        counts = np.bincount(counted, minlength=count * HISTOGRAM_BINS)
        return np.column_stack([top - (FLOAT64_BIAS - 1.0), counts.reshape(count, -1)])

    def _norms(self) -> Floats:
        norms: Floats = np.sqrt(np.add.reduceat(np.square(self._elements), self._starts))
        if norms.min() > 1 / _SAFE_NORM and norms.max() < _SAFE_NORM:
            return norms
        largest = np.maximum.reduceat(np.abs(self._elements), self._starts)
        unit = np.where(np.isfinite(largest) & (largest > 0), largest, 1)
        squares = np.square(self._elements / unit.repeat(self._sizes))
        rescaled: Floats = unit * np.sqrt(np.add.reduceat(squares, self._starts))
        return rescaled


def buckets(sample: Floats, low: float, high: float) -> Floats:
    """The counts that end a `Summary`'s values."""
    with np.errstate(all="ignore"):
        places = (sample - low) / (high - low) if high != low else np.zeros_like(sample)
    finite = np.isfinite(places)
    chosen = (np.where(finite, places, 0) * SUMMARY_BUCKETS).astype(np.int64)
    counts = np.bincount(np.minimum(chosen, SUMMARY_BUCKETS - 1)[finite], minlength=SUMMARY_BUCKETS)
    return counts.astype(np.float64)
