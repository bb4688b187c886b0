"""Arithmetic that treats dense and sparse gradients alike, and never makes a sparse one dense."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradwatch.training import internals

Gradient = tf.Tensor | tf.IndexedSlices

_BUNDLE_ELEMENTS = 1 << 20


def as_gradient(value: Any, variable: tf.Variable) -> Gradient:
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


def elements(gradient: Gradient) -> tf.Tensor:
    """All that may be non-zero, each element once."""
    return merge_rows(gradient).values if isinstance(gradient, tf.IndexedSlices) else gradient


def merge_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sum the slices that repeat a row. Under XLA, slices of zeros keep the shape static."""
    if not internals.in_xla():
        rows, segments = tf.unique(gradient.indices)
        values = tf.math.unsorted_segment_sum(gradient.values, segments, tf.size(rows))
        return tf.IndexedSlices(values, rows, gradient.dense_shape)
    order = tf.argsort(gradient.indices)
    rows = tf.gather(gradient.indices, order)
    # Each run of equal rows is summed into its first place, so the rows still name every slice.
    firsts = tf.searchsorted(rows, rows)
    values = tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), firsts, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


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
        summed = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape.as_list()[0])
        return tf.reshape(summed, variable.shape)
    return gradient


def is_half(gradient: Gradient) -> bool:
    return bool(gradient.dtype.size < 4)


def measurable(tensor: tf.Tensor) -> tf.Tensor:
    """As float32 or float64: half precision overflows as soon as it is squared."""
    if tensor.dtype.is_complex:
        return tf.abs(tensor)
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def branch(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond`, with results of any structure left as they are."""
    if tf.executing_eagerly():
        return if_true() if condition else if_false()
    return tf.compat.v1.cond(condition, if_true, if_false, strict=True)


@dataclass(frozen=True)
class Bundles:
    """Tensors of one shape, stacked as the rows of one matrix.

    Models have many variables but few shapes, so a stat along the rows takes a handful of ops for
    each shape and none for each variable. That is what keeps tracing and kernel launches cheap.
    """

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tensors: Sequence[tf.Tensor]) -> "Bundles":
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            known = tensor.shape.is_fully_defined()
            alike[(tuple(tensor.shape.as_list()), tensor.dtype) if known else index].append(index)
        groups: list[tuple[int, ...]] = []
        for members in alike.values():
            length = max(1, _BUNDLE_ELEMENTS // (tensors[members[0]].shape.num_elements() or 1))
            groups += [tuple(members[i : i + length]) for i in range(0, len(members), length)]
        return cls(tuple(groups))

    def stack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        matrices = []
        for group in self.groups:
            first = tensors[group[0]]
            joined = (
                first if len(group) == 1 else tf.raw_ops.Pack(values=[tensors[i] for i in group])
            )
            size = first.shape.num_elements()
            matrices.append(tf.reshape(joined, [len(group), -1 if size is None else size]))
        return matrices

    def collect(self, results: Sequence[tf.Tensor]) -> tf.Tensor:
        """Each matrix's results by row, as one tensor in the tensors' first order."""
        return arrange(results, [index for group in self.groups for index in group])


def arrange(parts: Sequence[tf.Tensor], places: Sequence[int]) -> tf.Tensor:
    """Join `parts`, and move row `i` to `places[i]`."""
    joined = parts[0] if len(parts) == 1 else tf.concat(list(parts), 0)
    return joined if list(places) == sorted(places) else tf.gather(joined, np.argsort(places))


def fill_in(values: tf.Tensor, places: Sequence[int], base: tf.Tensor) -> tf.Tensor:
    """`base`, with `values` as its rows at `places`."""
    if list(places) == list(range(base.shape.as_list()[0])):
        return values
    sources = np.arange(base.shape.as_list()[0])
    sources[list(places)] = base.shape.as_list()[0] + np.arange(len(places))
    return tf.gather(tf.concat([base, values], 0), sources)
