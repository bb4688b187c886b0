"""What a detail step measures of the weights: their size, and how far the update moves them."""

from collections.abc import Sequence

import tensorflow as tf

from gradwatch.events.block import ABSENT
from gradwatch.training import internals
from gradwatch.training.bundles import Bundles, fill_in, join
from gradwatch.training.details import is_large_table
from gradwatch.training.flow import Flow
from gradwatch.training.names import first_copy
from gradwatch.training.norms import matrix_norms, row_norms
from gradwatch.training.tensors import branch, measurable

WEIGHT_COLUMNS = ("norm", "abs_sum", "update_norm")

_CHUNK_ELEMENTS = 1 << 18
_FEW_ELEMENTS = 1 << 16


class WeightProbe:
    """Measures across one update. A large table is never copied, so it has no update norm."""

    def __init__(self, raw: Flow) -> None:
        self._raw = raw
        self._tables = [name for name in raw.present if is_large_table(raw, name)]
        self._names = [name for name in raw.present if not is_large_table(raw, name)]
        self._weights = [first_copy(raw.variables[name]) for name in self._names]
        self._bundles = Bundles(self._weights, padded=True)
        # A branch costs more than copying few weights. Under XLA it costs more than copying any
        # number, since both of its ways must fill equal buffers.
        few = sum(raw.size(name) for name in raw.present) <= _FEW_ELEMENTS
        self._always_copies = few or internals.in_xla()

    def before(self, wanted: tf.Tensor) -> list[tf.Tensor]:
        """What `after` needs from before the update. Holding a weight makes the update copy it."""
        if self._always_copies:
            return self._read()

        def keep() -> list[tf.Tensor]:
            return [*self._bundles.stack(self._read()), *self._table_rows()]

        def skip() -> list[tf.Tensor]:
            return [*self._bundles.blanks(), *(tf.zeros([1, 3], tf.float64) for _ in self._tables)]

        return list(branch(wanted, keep, skip))

    def after(self, kept: list[tf.Tensor]) -> tf.Tensor:
        """float64 [variables, WEIGHT_COLUMNS]."""
        if self._always_copies:
            # To read a table before the update, XLA would copy it on every step.
            old, rows = self._bundles.stack(kept), self._table_rows()
        else:
            old, rows = kept[: len(kept) - len(self._tables)], kept[len(kept) - len(self._tables) :]
        if old:
            new = self._bundles.stack(self._read())
            moves = [after - before for after, before in zip(new, old, strict=True)]
            columns = [matrix_norms(old), _abs_sums(old), matrix_norms(moves)]
            rows = [*rows, self._bundles.collect([tf.stack(columns, 1)])]
        unmeasured = tf.constant(
            ABSENT, tf.float64, [len(self._raw.variables), len(WEIGHT_COLUMNS)]
        )
        return fill_in(join(rows), self._raw.places(self._tables + self._names), unmeasured)

    def _read(self) -> list[tf.Tensor]:
        return [_value(weight) for weight in self._weights]

    def _table_rows(self) -> list[tf.Tensor]:
        tables = [first_copy(self._raw.variables[name]) for name in self._tables]
        return [tf.concat([_table_stats(table), [ABSENT]], 0)[None] for table in tables]


def _value(weight: tf.Variable) -> tf.Tensor:
    """The value now. An update writes over what was read from one of TF1's reference variables."""
    if hasattr(weight, "handle"):
        return tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=weight.dtype)
    return tf.raw_ops.DeepCopy(x=weight.read_value())


def _abs_sums(matrices: Sequence[tf.Tensor]) -> tf.Tensor:
    """Weights whose sum overflows float32 have an infinite mean here, but a true norm."""
    return join([tf.cast(tf.reduce_sum(tf.abs(measurable(m)), 1), tf.float64) for m in matrices])


def _table_stats(table: tf.Variable) -> tf.Tensor:
    """A few rows at a time, since reading it whole makes a copy. XLA makes none."""

    def stats(values: tf.Tensor) -> tf.Tensor:
        row = tf.reshape(values, [1, -1])
        return tf.concat([row_norms(row), _abs_sums([row])], 0)

    if internals.in_xla():
        return stats(table)
    rows = table.shape.as_list()[0]
    stride = max(1, _CHUNK_ELEMENTS * rows // table.shape.num_elements())

    def add_chunk(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chunk = stats(tf.gather(table, tf.range(start, tf.minimum(start + stride, rows))))
        norm = row_norms(tf.stack([total[0], chunk[0]])[None])[0]
        return start + stride, tf.stack([norm, total[1] + chunk[1]])

    first = (tf.constant(0, tf.int64), tf.zeros([2], tf.float64))
    return tf.while_loop(lambda start, _: start < rows, add_chunk, first, parallel_iterations=1)[1]
