"""Many tensors as the rows of a few matrices.

Models have many variables but few shapes. So a stat along the rows takes a handful of ops for each
shape and none for each variable, which is what keeps tracing and kernel launches cheap.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Nested
from gradwatch.events.block import HISTOGRAM_SAMPLE

# Stacking copies, so tensors are stacked only up to what a cache holds.
_MOST_ELEMENTS = 1 << 20
# About as many zeros as can be added up in the time that it takes to launch a few more ops.
_MOST_PADDING = 1 << 10


@dataclass(frozen=True)
class _Stack:
    """Tensors of one shape. `size` is None if the shape is known only as the step runs."""

    members: tuple[int, ...]
    size: int | None
    dtype: tf.DType

    def join(self, tensors: Sequence[tf.Tensor], width: int | None) -> tf.Tensor:
        values = [tensors[index] for index in self.members]
        joined = values[0] if len(values) == 1 else tf.raw_ops.Pack(values=values)
        matrix = tf.reshape(joined, [len(values), -1 if self.size is None else self.size])
        padding = (width or 0) - (self.size or 0)
        return tf.pad(matrix, [[0, 0], [0, padding]]) if padding else matrix


class Bundles:
    def __init__(
        self, tensors: Sequence[tf.Tensor | tf.TensorSpec], *, padded: bool = False
    ) -> None:
        """If `padded`, small tensors of different shapes share a matrix, filled up with zeros."""
        # The stacks of each matrix, the widest first.
        self._matrices: list[list[_Stack]] = []
        for stack in sorted(_stacks(tensors), key=lambda s: (s.dtype.name, -(s.size or 0))):
            if padded and self._matrices and _fits(stack, self._matrices[-1][0]):
                self._matrices[-1].append(stack)
            else:
                self._matrices.append([stack])

    def stack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            join([stack.join(tensors, stacks[0].size) for stack in stacks])
            for stacks in self._matrices
        ]

    def unstack(self, matrices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The rows of `stack`'s matrices, in the tensors' own order."""
        members = [i for stacks in self._matrices for stack in stacks for i in stack.members]
        rows = dict(zip(members, (row for m in matrices for row in tf.unstack(m)), strict=True))
        return [rows[index] for index in sorted(rows)]

    def specs(self) -> list[tf.TensorSpec]:
        """Those of `stack`'s matrices."""
        return [
            tf.TensorSpec([sum(len(s.members) for s in stacks), stacks[0].size], stacks[0].dtype)
            for stacks in self._matrices
        ]

    def collect(self, results: Sequence[tf.Tensor]) -> tf.Tensor:
        """Results by row, in the order of the matrices, as one tensor in the tensors' own order."""
        stacks = [stack for stacks in self._matrices for stack in stacks]
        return arrange(results, [index for stack in stacks for index in stack.members])

    def paddings(self) -> list[int]:
        """How many zeros were added to each tensor."""
        added = {
            index: (stacks[0].size or 0) - (stack.size or 0)
            for stacks in self._matrices
            for stack in stacks
            for index in stack.members
        }
        return [added[index] for index in sorted(added)]


def _stacks(tensors: Sequence[tf.Tensor]) -> list[_Stack]:
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        known = tensor.shape.is_fully_defined()
        alike[(tuple(tensor.shape.as_list()), tensor.dtype) if known else index].append(index)
    stacks = []
    for members in alike.values():
        size, dtype = tensors[members[0]].shape.num_elements(), tensors[members[0]].dtype.base_dtype
        length = max(1, _MOST_ELEMENTS // (size or 1))
        starts = range(0, len(members), length)
        stacks += [_Stack(tuple(members[i : i + length]), size, dtype) for i in starts]
    return stacks


def _fits(stack: _Stack, widest: _Stack) -> bool:
    """A matrix that a histogram samples is never padded, or the sample would hold padding."""
    if stack.size is None or widest.size is None or stack.dtype != widest.dtype:
        return False
    padding = (widest.size - stack.size) * len(stack.members)
    return widest.size <= HISTOGRAM_SAMPLE and padding <= _MOST_PADDING


@internals.off_the_tape()
def map_by_shape(function: Callable[..., Nested], *lists: Sequence[tf.Tensor]) -> list[Nested]:
    """`map`, but a shape that comes again is traced once. Large tensors are too large to stack."""
    calls = list(zip(*lists, strict=True))
    if tf.executing_eagerly():
        return [function(*call) for call in calls]
    kinds = [tuple(tf.TensorSpec(t.shape, t.dtype) for t in call) for call in calls]
    shared = tf.function(function, autograph=False)
    traced = {k: shared.get_concrete_function(*k) for k, n in Counter(kinds).items() if n > 1}
    return [traced.get(kind, function)(*call) for kind, call in zip(kinds, calls, strict=True)]


def along_rows(reduce: Callable[..., tf.Tensor], matrix: tf.Tensor) -> tf.Tensor:
    """A lone row is reduced as a whole tensor, which threads share where they do not a row."""
    return tf.reshape(reduce(matrix), [1]) if matrix.shape.as_list()[0] == 1 else reduce(matrix, 1)


def join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(list(parts), 0)


def arrange(parts: Sequence[tf.Tensor], places: Sequence[int]) -> tf.Tensor:
    """Join `parts`, and move row `i` to `places[i]`."""
    joined = join(parts)
    return joined if list(places) == sorted(places) else tf.gather(joined, np.argsort(places))


def fill_in(values: tf.Tensor, places: Sequence[int], base: tf.Tensor) -> tf.Tensor:
    """`base`, with `values` as its rows at `places`."""
    length = base.shape.as_list()[0]
    if list(places) == list(range(length)):
        return values
    sources = np.arange(length)
    sources[list(places)] = length + np.arange(len(places))
    return tf.gather(tf.concat([base, values], 0), sources)
