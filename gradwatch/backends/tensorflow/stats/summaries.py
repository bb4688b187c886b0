"""What `SummaryGradient` writes for stock TensorBoard: a signed histogram and an RMS."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.bundles import Bundles, fill_in
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.stats.details import detail_elements, sample
from gradwatch.recording.backend import SUMMARY_BUCKETS
from gradwatch.recording.measuring.samples import SUMMARY_WIDTH


def summary_rows(grads: Gradients, names: Sequence[str]) -> tf.Tensor:
    """float64 [names, SUMMARY_WIDTH]. Rows of variables with no gradient are zeros."""
    nothing = tf.zeros([len(names), SUMMARY_WIDTH], tf.float64)
    present = grads.present
    places = [i for i, name in enumerate(names) if name in present and grads.size(name)]
    if not places:
        return nothing
    chosen = [names[place] for place in places]
    elements = [detail_elements(grads, name) for name in chosen]
    bundles = Bundles(elements)
    parts = [_describe(tensors.measurable(matrix)) for matrix in bundles.stack(elements)]
    ranges, counts = (bundles.collect(column) for column in zip(*parts, strict=True))
    rows = tf.concat([ranges, grads.norms_of(chosen)[:, None], counts], 1)
    return fill_in(rows, places, nothing)


def _describe(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low = tf.cast(tf.reduce_min(matrix, 1, keepdims=True), tf.float64)
    high = tf.cast(tf.reduce_max(matrix, 1, keepdims=True), tf.float64)
    total = tf.reduce_sum(tf.cast(matrix, tf.float64), 1, keepdims=True)
    position = tf.math.divide_no_nan(sample(matrix) - low, high - low)
    finite = tf.math.is_finite(position)
    buckets = tf.cast(tf.where(finite, position, 0) * SUMMARY_BUCKETS, tf.int64)
    counts = _count_bins(tf.minimum(buckets, SUMMARY_BUCKETS - 1), finite, SUMMARY_BUCKETS)
    return tf.concat([low, high, total], 1), counts


def _count_bins(bins: tf.Tensor, counted: tf.Tensor, width: int) -> tf.Tensor:
    """For each row, how many of its `counted` elements fall in each bin."""
    rows = bins.shape.as_list()[0]
    segments = tf.where(counted, bins + np.arange(rows, dtype=np.int64)[:, None] * width, -1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins, tf.float64), segments, rows * width)
    return tf.reshape(counts, [rows, width])
