"""What a detail step measures of the weights: their size, and how far the update moves them."""

import tensorflow as tf

from gradwatch.events.block import ABSENT
from gradwatch.training import internals
from gradwatch.training.bundles import Bundles, fill_in
from gradwatch.training.details import is_large_table
from gradwatch.training.flow import Flow
from gradwatch.training.names import first_copy
from gradwatch.training.norms import row_norms

WEIGHT_COLUMNS = ("norm", "abs_sum", "update_norm")

_CHUNK_ELEMENTS = 1 << 18


class WeightProbe:
    """Measures across one update. A large table is never copied, so it has no update norm."""

    def __init__(self, raw: Flow) -> None:
        self._raw = raw
        self._tables = [name for name in raw.present if is_large_table(raw, name)]
        self._names = [name for name in raw.present if not is_large_table(raw, name)]
        self._weights = [first_copy(raw.variables[name]) for name in self._names]
        self._bundles = Bundles(self._weights, padded=True)

    def before(self) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """[variables, 2] of norms and absolute sums, and the weights as they are now."""
        snapshot = self._read()
        rows = [_table_stats(first_copy(self._raw.variables[n]))[None] for n in self._tables]
        if snapshot:
            rows.append(self._bundles.collect([_stats(matrix) for matrix in snapshot]))
        stats = self._unmeasured(2)
        if rows:
            places = self._raw.places(self._tables + self._names)
            stats = fill_in(tf.concat(rows, 0), places, stats)
        return stats, snapshot

    def nothing_before(self) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """What stands in for `before` on other steps. XLA wants the same shapes from both."""
        return self._unmeasured(2), self._bundles.blanks(empty=not internals.in_xla())

    def after(self, snapshot: list[tf.Tensor]) -> tf.Tensor:
        """[variables, 1] of update norms."""
        if not snapshot:
            return self.nothing_after()
        moves = [row_norms(new - old) for new, old in zip(self._read(), snapshot, strict=True)]
        places = self._raw.places(self._names)
        return fill_in(self._bundles.collect(moves)[:, None], places, self.nothing_after())

    def nothing_after(self) -> tf.Tensor:
        return self._unmeasured(1)

    def _unmeasured(self, columns: int) -> tf.Tensor:
        return tf.constant(ABSENT, tf.float64, [len(self._raw.variables), columns])

    def _read(self) -> list[tf.Tensor]:
        return self._bundles.stack([_value(weight) for weight in self._weights])


def _value(weight: tf.Variable) -> tf.Tensor:
    """The value now. An update writes over what was read from one of TF1's reference variables."""
    if hasattr(weight, "handle"):
        return tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=weight.dtype)
    return tf.raw_ops.DeepCopy(x=weight.read_value())


def _stats(matrix: tf.Tensor) -> tf.Tensor:
    abs_sums = tf.reduce_sum(tf.cast(tf.abs(matrix), tf.float64), 1)
    return tf.stack([row_norms(matrix), abs_sums], 1)


def _table_stats(table: tf.Variable) -> tf.Tensor:
    """A few rows at a time, since reading it whole makes a copy. XLA makes none."""
    if internals.in_xla():
        return _stats(tf.reshape(table, [1, -1]))[0]
    rows = table.shape.as_list()[0]
    stride = max(1, _CHUNK_ELEMENTS * rows // table.shape.num_elements())

    def add_chunk(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chunk = tf.gather(table, tf.range(start, tf.minimum(start + stride, rows)))
        stats = _stats(tf.reshape(chunk, [1, -1]))[0]
        norm = row_norms(tf.stack([total[0], stats[0]])[None])[0]
        return start + stride, tf.stack([norm, total[1] + stats[1]])

    first = (tf.constant(0, tf.int64), tf.zeros([2], tf.float64))
    return tf.while_loop(lambda start, _: start < rows, add_chunk, first, parallel_iterations=1)[1]
