"""L2 norms that are right over the whole range of floats.

A norm is NaN or Inf exactly when an element is, so the norms double as the check for those.
"""

from collections.abc import Sequence

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.gradients.bundles import Bundles, arrange, join, map_by_shape
from gradwatch.backends.tensorflow.gradients.tensors import branch, measurable

# Up to this size, the careful way costs no more than the fast one. Gradients that are exactly
# zero are mostly small ones, and would otherwise send all the others down the careful way.
_SMALL = 4096
# Squares under 1e-38 vanish in float32. With a mean square above this, they cannot matter.
_SAFE_MEAN_SQUARE = 1e-31


def norms(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The norm of each, as one float64 vector."""
    small: list[int] = []
    large: list[int] = []
    for index, tensor in enumerate(tensors):
        size = tensor.shape.num_elements()
        careful = tensor.dtype != tf.float32 or (size is not None and size <= _SMALL)
        (small if careful else large).append(index)
    parts = [
        measure([tensors[index] for index in group])
        for measure, group in ((careful_norms, small), (_fast_norms, large))
        if group
    ]
    return arrange(parts, small + large)


def _fast_norms(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """One pass over each float32 tensor, and a second only if a sum left float32's range."""
    # XLA fuses the cast into the sum. On a GPU, a copy costs less than waiting for a branch.
    if internals.in_xla() or internals.has_gpu():
        return tf.sqrt(_sums_of_squares([tf.cast(tensor, tf.float64) for tensor in tensors]))
    squares = _sums_of_squares(tensors)
    floors = [_SAFE_MEAN_SQUARE * (tensor.shape.num_elements() or 1e9) for tensor in tensors]
    in_range = tf.reduce_all(tf.math.is_finite(squares) & (squares > floors))
    return branch(in_range, lambda: tf.sqrt(squares), lambda: careful_norms(tensors))


def _sums_of_squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    halves = tf.raw_ops.Pack(values=[tf.nn.l2_loss(tensor) for tensor in tensors])
    return 2 * tf.cast(halves, tf.float64)


def matrix_norms(matrices: Sequence[tf.Tensor]) -> tf.Tensor:
    """The norms of the rows of all `matrices`, in one vector. Long lone rows go the fast way."""
    is_lone = [matrix.shape.as_list()[0] == 1 for matrix in matrices]
    lone = [matrix for matrix, alone in zip(matrices, is_lone, strict=True) if alone]
    singles = iter(tf.split(norms(lone), len(lone)) if lone else ())
    return join(
        [next(singles) if a else row_norms(m) for m, a in zip(matrices, is_lone, strict=True)]
    )


def careful_norms(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    bundles = Bundles(tensors, padded=True)
    return bundles.collect(map_by_shape(row_norms, bundles.stack(tensors)))


def row_norms(matrix: tf.Tensor) -> tf.Tensor:
    matrix = measurable(matrix)
    if matrix.dtype != tf.float64:
        return _euclidean(tf.cast(matrix, tf.float64))
    # There is no wider type to square in, so measure in units of the largest element.
    largest = tf.reduce_max(tf.abs(matrix), axis=1)
    unit = tf.where(tf.math.is_finite(largest) & (largest > 0), largest, 1)
    return unit * _euclidean(matrix / unit[:, None])


def _euclidean(matrix: tf.Tensor) -> tf.Tensor:
    if internals.in_xla():  # before TensorFlow 2.22, the fused op does not compile
        return tf.sqrt(tf.reduce_sum(tf.square(matrix), axis=1))
    return tf.math.reduce_euclidean_norm(matrix, axis=1)
