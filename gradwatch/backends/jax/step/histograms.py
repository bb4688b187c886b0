"""The histograms of a detail step, and what `SummaryGradient` writes. Both count a sample."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step import branches
from gradwatch.backends.jax.step import sources as s
from gradwatch.chain.arrays import Array
from gradwatch.events.block import HISTOGRAM_BINS, HISTOGRAM_SAMPLE
from gradwatch.recording.backend import SUMMARY_BUCKETS
from gradwatch.recording.measuring.samples import spread, stride_in

# The top exponent of a histogram of nothing but zeros.
_LEAST_EXPONENT = -1022


def samples(source: s.Source, dtype: Any, count: int = HISTOGRAM_SAMPLE) -> Array:
    """A row of evenly spread elements for each array. A smaller one is padded with NaN."""
    if not source.arrays:
        return np.zeros((0, count), dtype)
    packs, alone = s.split(source, dtype, s.MOST_PACKED)
    tables = [_of_a_pack(pack, count) for pack in packs]
    tables += [_taken(array, spread(array.size, count)[None]) for array in alone.values()]
    return s.in_order([*(pack.places for pack in packs), list(alone)], tables)


def _of_a_pack(pack: s.Pack, count: int) -> Array:
    """The places are worked out on the device. As constants, they would be megabytes of code."""
    strides = [stride_in(size) if size > count else 1 for size in pack.sizes.tolist()]
    sizes, steps, starts = (
        np.array(column, np.int32)[:, None]
        for column in (pack.sizes, strides, pack.first_rows[:-1] * s.ROW)
    )
    turns = jax.lax.broadcasted_iota(np.int32, (len(sizes), count), 1)
    places = starts + jax.lax.rem(turns * steps, np.maximum(sizes, 1))
    found = pack.matrix.ravel().at[places].get(mode="promise_in_bounds")
    return jnp.where(turns < sizes, found, math.nan)


def _taken(array: Array, places: Array) -> Array:
    """Flattening it first would bring a sharded array together."""
    indices = np.stack(np.unravel_index(places, array.shape), -1).astype(np.int32)
    axes = tuple(range(array.ndim))
    numbers = jax.lax.GatherDimensionNumbers((), axes, axes)
    return jax.lax.gather(array, indices, numbers, (1,) * array.ndim, mode="promise_in_bounds")


def histograms(sampled: Array) -> Array:
    """Each row's top exponent and counts, as `gradwatch.events.block.histogram_edges` has them."""
    finite = jnp.isfinite(sampled)
    largest = jnp.where(finite, jnp.abs(sampled), 0).max(1, keepdims=True)
    top = jnp.where(largest == 0, _LEAST_EXPONENT, _exponents(largest))
    bins = jnp.where(
        sampled == 0, 0, jnp.maximum(_exponents(sampled) - top + HISTOGRAM_BINS - 1, 1)
    )
    return jnp.hstack([top.astype(np.float32), _counts(bins, finite, HISTOGRAM_BINS)])


@s.measuring
def summary(due: Array, gradients: s.Source) -> Array:
    """For each gradient: its least and greatest element, its mean, and the buckets."""

    def measure() -> Array:
        dtype = s.measuring_dtype(gradients.arrays)
        arrays = s.split(gradients, dtype, 0)[1].values()
        ends = jnp.array(
            [[array.min(), array.max(), (array / array.size).sum()] for array in arrays]
        )
        low, high = ends[:, :1], ends[:, 1:2]
        places = (samples(gradients, dtype) - low) / jnp.where(high == low, 1, high - low)
        buckets = jnp.minimum((places * SUMMARY_BUCKETS).astype(np.int32), SUMMARY_BUCKETS - 1)
        return jnp.hstack([ends, _counts(buckets, jnp.isfinite(places), SUMMARY_BUCKETS)])

    return branches.if_due(due, measure, 0)


def _exponents(values: Array) -> Array:
    """The least `e` for which a magnitude is below `2 ** e`. Its bits are exact at a bin's edge."""
    info = np.finfo(values.dtype)
    bits = jax.lax.bitcast_convert_type(values, f"int{info.bits}")
    return ((bits >> info.nmant) & (2 * info.maxexp - 1)).astype(np.int32) + info.minexp


def _counts(bins: Array, counted: Array, width: int) -> Array:
    bins = jnp.where(counted, jnp.clip(bins, 0, width - 1), width)
    if not branches.on_cpu():  # where a scatter is slow, or a loop
        return (bins[..., None] == np.arange(width, dtype=np.int32)).sum(1, np.float32)
    # One index for each element takes a CPU a fraction of the time of two.
    places = bins + np.arange(len(bins), dtype=np.int32)[:, None] * (width + 1)
    counts = jnp.zeros(len(bins) * (width + 1), np.float32).at[places]
    return counts.add(1, mode="promise_in_bounds").reshape(-1, width + 1)[:, :width]
