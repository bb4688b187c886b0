"""Arithmetic that treats dense and sparse gradients alike, and never makes a sparse one dense."""

from collections.abc import Callable
from types import SimpleNamespace

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Gradient, Nested

# See `gradwatch.chain.arrays.Math`.
MATH = SimpleNamespace(
    abs=tf.abs,
    clip=tf.clip_by_value,
    concatenate=lambda parts: tf.concat(parts, 0),
    isinf=tf.math.is_inf,
    isnan=tf.math.is_nan,
    maximum=tf.maximum,
    not_equal=tf.not_equal,
    sign=tf.sign,
    sqrt=tf.sqrt,
    sum=tf.reduce_sum,
    where=tf.where,
)

# To sort one lookup takes about as long as to fill so many integers.
_ROWS_FOR_A_SORT = 256


def as_gradient(value: object, variable: tf.Variable) -> Gradient:
    """Whatever an optimizer would accept, with as much of its shape known as can be."""
    if isinstance(value, tf.IndexedSlices):
        return value
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    tensor = tf.convert_to_tensor(value, dtype_hint=variable.dtype.base_dtype)
    if tensor.shape == variable.shape:
        return tensor
    if tensor.shape.is_compatible_with(variable.shape):
        return tf.reshape(tensor, variable.shape)
    return tf.broadcast_to(tensor, variable.shape)


def twin(value: Gradient, depth: int = 4) -> Gradient:
    """An equal tensor to measure, if measuring `value` itself would change how training rounds.

    TensorFlow reorders a product that only one other product reads, as SGD's rate does the gradient
    of a batch normalization's scale. A second reader would stop that.
    """
    reordered = internals.keeps_order() and not internals.in_xla()
    if not (reordered and depth and tf.is_symbolic_tensor(value) and value.op.type == "Mul"):
        return value
    # With the very same inputs, the two products would be merged again.
    return tf.multiply(*tf.identity_n([twin(factor, depth - 1) for factor in value.op.inputs]))


def elements(gradient: Gradient, variable: tf.Variable) -> tf.Tensor:
    """All that may be non-zero, each element once."""
    gradient = compact(gradient, variable)
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return merge_rows(gradient, variable).values


def compact(gradient: Gradient, variable: tf.Variable) -> Gradient:
    """XLA keeps a slice for each lookup, and those may well outnumber the table's rows."""
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    if is_sparse and internals.in_xla() and variable.shape[0] <= _lookups(gradient):
        return dense(gradient, variable)
    return gradient


def merge_rows(gradient: tf.IndexedSlices, variable: tf.Variable) -> tf.IndexedSlices:
    """Sum the slices that repeat a row. Under XLA, slices of zeros keep the shape static."""
    rows = gradient.indices
    if internals.in_xla():
        segments = _first_places(rows, variable.shape[0], _lookups(gradient))
    else:
        rows, segments = tf.unique(rows)
    count = tf.size(tf.cast(rows, tf.int64))  # a GPU would send int32 to the host to be counted
    values = tf.math.unsorted_segment_sum(gradient.values, segments, count)
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def _first_places(rows: tf.Tensor, height: int, lookups: int) -> tf.Tensor:
    """For each of `rows`, the first place that holds the same one."""
    places = tf.range(tf.size(rows))
    if height > _ROWS_FOR_A_SORT * lookups:
        # Number the distinct rows, so that the work does not grow with the table.
        order = tf.argsort(rows)
        ranked = tf.gather(rows, order)
        is_new = tf.not_equal(ranked, tf.concat([ranked[:1], ranked[:-1]], 0))
        ranks = tf.cumsum(tf.cast(is_new, tf.int32))
        rows, height = tf.math.unsorted_segment_sum(ranks, order, tf.size(rows)), tf.size(rows)
    return tf.gather(tf.math.unsorted_segment_min(places, rows, height), rows)


def _lookups(gradient: tf.IndexedSlices) -> int:
    return int(gradient.indices.shape.num_elements() or 0)


def map_values(gradient: Gradient, func: Callable[[tf.Tensor], tf.Tensor]) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(func(gradient.values), gradient.indices, gradient.dense_shape)
    return func(gradient)


def multiply(gradient: Gradient, factor: tf.Tensor | float) -> Gradient:
    def product(values: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(values, tf.float32) if is_half(values) else values
        by = tf.cast(factor, wide.dtype) if tf.is_tensor(factor) else factor
        return tf.cast(wide * by, values.dtype)

    return map_values(gradient, product)


def dense(gradient: Gradient, variable: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        summed = tf.math.unsorted_segment_sum(
            gradient.values, gradient.indices, variable.shape.as_list()[0]
        )
        return tf.reshape(summed, variable.shape)
    return gradient


def is_half(gradient: Gradient) -> bool:
    return bool(gradient.dtype.size < 4)


def measurable(tensor: tf.Tensor) -> tf.Tensor:
    """As float32 or float64: half precision overflows as soon as it is squared."""
    if tensor.dtype.is_complex:
        return tf.abs(tensor)
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


@internals.off_the_tape()
def branch(
    condition: tf.Tensor, if_true: Callable[[], Nested], if_false: Callable[[], Nested]
) -> Nested:
    """`tf.cond` for measuring. Under XLA, the costly way must be `if_true`."""
    if tf.executing_eagerly():
        return if_true() if condition else if_false()
    if internals.in_xla():
        # XLA runs both ways if it finds their ops cheap, as it finds a sum of any length.
        return tf.compat.v1.cond(
            condition, lambda: internals.barrier(if_true()), if_false, strict=True
        )
    results = tf.compat.v1.cond(condition, if_true, if_false, strict=True)
    internals.keep_branch_whole(tf.nest.flatten(results)[0])
    return results
