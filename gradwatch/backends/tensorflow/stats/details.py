"""What a detail step adds to the norms: more stats of each gradient, and its histogram."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.bundles import Bundles, fill_in, join, map_by_shape
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.names import backing
from gradwatch.backends.tensorflow.stats.sizes import is_large_table
from gradwatch.backends.tensorflow.stats.totals import in_columns, totals
from gradwatch.events.block import ABSENT, HISTOGRAM_BINS, HISTOGRAM_SAMPLE
from gradwatch.events.stats import GRADIENT_STATS, STATS
from gradwatch.recording.measuring.samples import (
    FLOAT64_BIAS,
    FLOAT64_NON_FINITE,
    GRADIENT_WIDTH,
    spread,
)

_NORM_AND_DETAILS = (replace(STATS["norm"], total="norm"), *GRADIENT_STATS)
# Among a histogram's columns, which start with the top exponent.
_ZERO_BIN = 1


def detail_elements(grads: Gradients, name: str) -> tf.Tensor:
    """A gradient's elements; of a large sparse one, only those of the rows that were looked up."""
    gradient = grads.by_name[name]
    if is_large_table(grads, name):
        return tensors.elements(gradient, backing(grads.variables[name]))
    return tensors.dense(gradient, backing(grads.variables[name]))


def gradient_details(grads: Gradients) -> tf.Tensor:
    """float64 [variables, GRADIENT_WIDTH]. Rows of variables with no gradient are zeros."""
    return with_details(grads)[1]


def with_details(grads: Gradients) -> tuple[Gradients, tf.Tensor]:
    """`grads`, and their details. Under XLA the same pass gives the norms, which spares theirs."""
    nothing = tf.zeros([len(grads.variables), GRADIENT_WIDTH], tf.float64)
    names = [name for name in grads.present if grads.size(name)]
    if not names:
        return grads, nothing
    true, places = grads.unscaled(), grads.places(names)
    elements = [detail_elements(true, name) for name in names]
    bundles = Bundles(elements, padded=True)
    matrices = [tensors.measurable(matrix) for matrix in bundles.stack(elements)]
    if internals.in_xla():
        norms, stats = tf.split(totals(_NORM_AND_DETAILS, matrices), [1, -1], 1)
        others = [ABSENT if grads.by_name.get(n) is None else 0 for n in grads.variables]
        norms = fill_in(bundles.collect([norms[:, 0]]), places, tf.constant(others, tf.float64))
        grads = replace(grads, norms=norms)
    else:
        stats = _stats_in_few_passes(matrices)
    rows = bundles.collect([tf.concat([stats, _histograms(map_by_shape(sample, matrices))], 1)])
    if any(bundles.paddings()):
        zero_bin = np.arange(GRADIENT_WIDTH) == len(GRADIENT_STATS) + _ZERO_BIN
        rows -= np.outer(bundles.paddings(), zero_bin)
    return grads, fill_in(rows, places, nothing)


def _stats_in_few_passes(matrices: Sequence[tf.Tensor]) -> tf.Tensor:
    """Finite totals prove that there is nothing rare to count, which spares most steps that."""
    usual = [stat for stat in GRADIENT_STATS if stat.total != "rare_count"]
    quick = totals(usual, matrices)

    def careful() -> tf.Tensor:
        return totals(GRADIENT_STATS, [tf.cast(matrix, tf.float64) for matrix in matrices])

    is_finite = tf.reduce_all(tf.math.is_finite(quick))
    return tensors.branch(is_finite, lambda: in_columns(quick, usual, GRADIENT_STATS, 0), careful)


def sample(matrix: tf.Tensor) -> tf.Tensor:
    """Up to HISTOGRAM_SAMPLE elements of each row, as float64. NaN pads a row of unknown size."""
    size = matrix.shape.as_list()[1]
    if size is None:
        length = tf.shape(matrix, tf.int64)[1]
        places = tf.range(HISTOGRAM_SAMPLE, dtype=tf.int64)
        # An odd stride keeps clear of the usual widths of a row, so as to visit every column.
        places *= tf.bitwise.bitwise_or(tf.maximum(length // HISTOGRAM_SAMPLE, 1), 1)
        padded = tf.pad(matrix, [[0, 0], [0, 1]], constant_values=math.nan)
        matrix = tf.gather(padded, tf.minimum(places, length), axis=1)
    elif size > HISTOGRAM_SAMPLE:
        matrix = tf.gather(matrix, spread(size), axis=1)
    return tf.cast(matrix, tf.float64)


def _histograms(samples: Sequence[tf.Tensor]) -> tf.Tensor:
    """Each row's top exponent and counts, as `gradwatch.events.block.histogram_edges` has them.

    All rows are counted end to end, so that their widths add no ops.
    """
    # Under TF1's behaviour, a shape's entries are no ints.
    ends = np.cumsum([int(part.shape[0]) for part in samples], dtype=np.int64)
    rows = [
        tf.broadcast_to(np.arange(end - int(part.shape[0]), end)[:, None], part.shape)
        for part, end in zip(samples, ends, strict=True)
    ]
    owners, count = join([tf.reshape(part, [-1]) for part in rows]), int(ends[-1])
    elements = join([tf.reshape(part, [-1]) for part in samples])
    # The exponent's own bits are exact at a bin's edge, where a logarithm would round.
    bits = tf.bitwise.right_shift(tf.bitcast(elements, tf.int64), 52)
    exponents = tf.bitwise.bitwise_and(bits, FLOAT64_NON_FINITE)
    finite = exponents < FLOAT64_NON_FINITE
    usable = tf.cast(tf.where(finite, exponents, 0), tf.float64)
    top = tf.math.unsorted_segment_max(usable, owners, count)
    below = tf.cast(usable - tf.gather(top, owners), tf.int64)
    bins = tf.maximum(below + (HISTOGRAM_BINS - 1), 1) * tf.sign(exponents)
    counts = tf.math.unsorted_segment_sum(
        tf.cast(finite, tf.float64), bins + owners * HISTOGRAM_BINS, count * HISTOGRAM_BINS
    )
    return tf.concat([top[:, None] - (FLOAT64_BIAS - 1), tf.reshape(counts, [count, -1])], 1)
