"""What a detail step measures of the weights: their size, and how far the update moves them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Effects
from gradwatch.backends.tensorflow.gradients.bundles import Bundles, fill_in, join
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.gradients.tensors import branch
from gradwatch.backends.tensorflow.names import first_copy
from gradwatch.backends.tensorflow.stats import sizes
from gradwatch.backends.tensorflow.stats.totals import combined, in_columns, totals
from gradwatch.events.block import ABSENT
from gradwatch.events.stats import OF_WEIGHTS, WEIGHT_STATS, Stat

_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Snapshot:
    """The weights from before an update."""

    # What the update must wait for.
    awaited: Effects
    # On a detail step, after the update: the old weights or their samples as matrices, and the
    # rows of stats of those that are too large to keep.
    read: Callable[[], tuple[list[tf.Tensor], list[tf.Tensor]]]
    # As in `buffer.Recording`.
    gate: tf.Tensor | None = None


class WeightProbe:
    """Measures across one update. Of a large weight it keeps a sample, and of a table nothing."""

    def __init__(self, raw: Gradients) -> None:
        self._raw, self._strides = raw, sizes.strides(raw)
        self._tables = [name for name in raw.present if sizes.is_large_table(raw, name)]
        self._names = [name for name in raw.present if not sizes.is_large_table(raw, name)]
        self._weights = {name: first_copy(raw.variables[name]) for name in self._names}
        specs = [
            tf.TensorSpec([self._count(name)] if name in self._strides else w.shape, w.dtype)
            for name, w in self._weights.items()
        ]
        self._bundles = Bundles(specs, padded=True)

    def before(self, wanted: tf.Tensor, due: tf.Tensor, *, every_step: bool) -> Snapshot:
        """`every_step` says that `after` runs even when it is not `wanted`.

        A step is `wanted` if it is `due`, which is known before its gradients are, or if it fails.
        """
        # Under XLA, both ways of a branch must fill equal buffers, which costs as much as copying.
        if internals.in_xla() or sizes.is_small(self._raw):
            held = self._read()
            whole = self._whole_rows(None if internals.has_gpu() else due if every_step else wanted)

            def rows() -> list[tf.Tensor]:
                # Holding a table makes the update copy it. So it is read only after the update.
                return whole + self._table_rows(wanted if every_step else None)

            if every_step or not self._strides or tf.distribute.has_strategy():
                return Snapshot(held + whole, lambda: (self._bundles.stack(held), rows()))
            # If the update also waits for `wanted`, and so for all gradients, XLA copies no weight.
            old = internals.barrier(self._bundles.stack(held))
            return Snapshot([], lambda: (old, rows()), _one_after([*old, *whole, wanted]))

        def keep() -> list[list[tf.Tensor]]:
            return [self._bundles.stack(self._read()), self._whole_rows() + self._table_rows()]

        def skip() -> list[list[tf.Tensor]]:
            blanks = [tf.zeros([spec.shape[0], 0], spec.dtype) for spec in self._bundles.specs()]
            return [blanks, self._no_whole_rows() + self._no_table_rows()]

        old, kept = branch(wanted, keep, skip)
        return Snapshot([*old, *kept], lambda: (old, kept))

    def after(self, snapshot: Snapshot) -> tf.Tensor:
        """float64 [variables, WEIGHT_STATS]."""
        old, rows = snapshot.read()
        found = unmeasured = _unmeasured(len(self._raw.variables))
        if old:
            new = self._bundles.stack(self._read())
            moves = [after - before for after, before in zip(new, old, strict=True)]
            kept = self._bundles.collect([totals(WEIGHT_STATS, old, moves)])
            factors = [[self._factor(name, stat) for stat in WEIGHT_STATS] for name in self._names]
            kept = kept * np.array(factors) if self._strides else kept
            found = fill_in(kept, self._raw.places(self._names), unmeasured)
        if not rows:
            return found
        exact = fill_in(join(rows), self._raw.places([*self._strides, *self._tables]), unmeasured)
        return tf.where(tf.equal(exact, ABSENT), found, exact)

    def _count(self, name: str) -> int:
        return len(range(0, self._raw.size(name), self._strides[name]))

    def _factor(self, name: str, stat: Stat) -> float:
        """From a sample's total to the whole weight's."""
        times = self._raw.size(name) / self._count(name) if name in self._strides else 1.0
        return math.pow(times, stat.sample_power)

    def _read(self) -> list[tf.Tensor]:
        return [
            _sample(weight, self._strides[name]) if name in self._strides else _value(weight)
            for name, weight in self._weights.items()
        ]

    def _whole_rows(self, only_if: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Of the sampled weights, from all their elements."""
        if not self._strides:
            return []
        if only_if is not None:
            return list(branch(only_if, self._whole_rows, self._no_whole_rows))
        weights = [tf.reshape(_value(self._weights[name]), [1, -1]) for name in self._strides]
        return [_without_update(totals(OF_WEIGHTS, weights))]

    def _no_whole_rows(self) -> list[tf.Tensor]:
        return [_unmeasured(len(self._strides))] if self._strides else []

    def _table_rows(self, only_if: tf.Tensor | None = None) -> list[tf.Tensor]:
        if self._tables and only_if is not None:
            return list(branch(only_if, self._table_rows, self._no_table_rows))
        tables = [first_copy(self._raw.variables[name]) for name in self._tables]
        return [_without_update(_table_totals(table)[None]) for table in tables]

    def _no_table_rows(self) -> list[tf.Tensor]:
        return [_unmeasured(1) for _ in self._tables]


def _unmeasured(count: int) -> tf.Tensor:
    return tf.constant(ABSENT, tf.float64, [count, len(WEIGHT_STATS)])


def _without_update(rows: tf.Tensor) -> tf.Tensor:
    """From the columns of `OF_WEIGHTS` to those of `WEIGHT_STATS`."""
    return in_columns(rows, OF_WEIGHTS, WEIGHT_STATS, ABSENT)


def _value(weight: tf.Variable) -> tf.Tensor:
    """The value now. An update writes over what was read from one of TF1's reference variables."""
    if hasattr(weight, "handle"):
        return tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=weight.dtype)
    return tf.raw_ops.DeepCopy(x=weight.read_value())


def _sample(weight: tf.Variable, stride: int) -> tf.Tensor:
    flat = tf.reshape(_value(weight), [-1])
    return tf.strided_slice(flat, [0], [0], [stride], end_mask=1)


def _one_after(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """1, in a way that XLA cannot know before it has all of `tensors`."""
    firsts = [tf.reshape(t, [-1])[0] for t in tensors if t.shape.num_elements()]
    flags = tf.stack([tf.not_equal(first, tf.zeros_like(first)) for first in firsts])
    either = tf.cast(tf.reduce_any(flags), tf.int32)
    return tf.cast(tf.bitwise.bitwise_or(either, 1), tf.float32)


def _table_totals(table: tf.Variable) -> tf.Tensor:
    """A few rows at a time, since reading it whole makes a copy. XLA makes none."""

    def measure(values: tf.Tensor) -> tf.Tensor:
        return totals(OF_WEIGHTS, [tf.reshape(values, [1, -1])])[0]

    if internals.in_xla():
        return measure(table)
    rows = table.shape.as_list()[0]
    stride = max(1, _CHUNK_ELEMENTS * rows // table.shape.num_elements())

    def add_chunk(start: tf.Tensor, so_far: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        chunk = measure(tf.gather(table, tf.range(start, tf.minimum(start + stride, rows))))
        return start + stride, list(map(combined, OF_WEIGHTS, so_far, tf.unstack(chunk)))

    first = tf.constant(0), [tf.zeros([], tf.float64)] * len(OF_WEIGHTS)
    _, found = tf.while_loop(lambda start, _: start < rows, add_chunk, first, parallel_iterations=1)
    return tf.stack(found)
