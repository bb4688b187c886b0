"""Makes the total that each stat in `gradwatch.events.stats` asks for, of each row of matrices."""

import functools
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.gradients.bundles import along_rows, join, map_by_shape
from gradwatch.backends.tensorflow.gradients.norms import matrix_norms, row_norms
from gradwatch.backends.tensorflow.gradients.tensors import MATH, measurable
from gradwatch.events.stats import Stat

_EXACT_IN_FLOAT32 = 1 << 24
# A CPU adds up a row one element after the other. So a long row is first folded, in vectors.
# That takes memory, which only the many stats of a gradient are worth.
_LONG_ROW, _FOLDS, _LANES = 1 << 20, 8, 256


def totals(
    stats: Sequence[Stat], matrices: Sequence[tf.Tensor], updates: Sequence[tf.Tensor] = ()
) -> tf.Tensor:
    """float64 [rows of all the matrices, stats]. A stat of the update is taken of `updates`.

    Outside XLA, a sum may overflow the matrices' own type.
    """
    in_xla = internals.in_xla()
    # Only XLA squares in a wider type without a copy, and for float64 there is none.
    norms_apart = not in_xla or any(matrix.dtype == tf.float64 for matrix in matrices)
    columns = {
        stat: matrix_norms(updates if stat.of == "update" else matrices)
        for stat in stats
        if stat.total == "norm" and norms_apart
    }
    rest = [stat for stat in stats if stat not in columns]

    def measure(matrix: tf.Tensor, update: tf.Tensor | None = None) -> list[tf.Tensor]:
        sources = {stat: measurable(update if stat.of == "update" else matrix) for stat in rest}
        parts = _in_one_pass(sources) if in_xla else map(_total, rest, sources.values())
        return [tf.cast(part, tf.float64) for part in parts]

    lists = (matrices, updates) if updates else (matrices,)
    found = map_by_shape(measure, *lists)
    # XLA compiles a kernel for each concatenation, so there is only one.
    joined = join([part for column in zip(*found, strict=True) for part in column])
    for stat, column in zip(rest, tf.split(joined, len(rest)), strict=True):
        columns[stat] = tf.sqrt(column) if stat.total == "norm" else column
    return tf.stack([columns[stat] for stat in stats], 1)


def in_columns(
    rows: tf.Tensor, stats: Sequence[Stat], wanted: Sequence[Stat], otherwise: float
) -> tf.Tensor:
    """`rows` has a column for each of `stats`, and the result one for each that is `wanted`."""
    places = [stats.index(stat) if stat in stats else len(stats) for stat in wanted]
    return tf.gather(tf.pad(rows, [[0, 0], [0, 1]], constant_values=otherwise), places, axis=1)


def combined(stat: Stat, one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """The total of two parts of a tensor."""
    if stat.total == "norm":
        return row_norms(tf.stack([one, other])[None])[0]
    return tf.maximum(one, other) if stat.total == "largest" else one + other


def _total(stat: Stat, matrix: tf.Tensor) -> tf.Tensor:
    if stat.total == "sum":
        return along_rows(tf.reduce_sum, stat.each(MATH, matrix))
    if stat.total == "largest":
        # Magnitudes that two stats shared would be stored, and take as much memory as the matrix.
        ends = [tf.abs(along_rows(reduce, matrix)) for reduce in (tf.reduce_min, tf.reduce_max)]
        return tf.maximum(*ends)
    size = matrix.shape.as_list()[1]
    # A GPU leaves sums of int32 to the host.
    dtype = tf.float32 if size is not None and size <= _EXACT_IN_FLOAT32 else tf.int64
    return along_rows(tf.reduce_sum, tf.cast(stat.each(MATH, matrix), dtype))


def _in_one_pass(matrices: Mapping[Stat, tf.Tensor]) -> list[tf.Tensor]:
    """XLA compiles a kernel or more for each reduction, so all stats share one."""
    terms = [_terms(stat, matrix) for stat, matrix in matrices.items()]
    maxima = tuple(stat.total == "largest" for stat in matrices)
    reducer = _reducer(tuple(part.dtype for part in terms), maxima)
    rows, size = terms[0].shape.as_list()
    folds = any(stat.of == "gradient" for stat in matrices) and not internals.has_gpu()
    if folds and (size or 0) >= _LONG_ROW and size % _FOLDS**2 == 0:
        shape = [rows, -1, _FOLDS, math.gcd(size // _FOLDS, _LANES)]
        folded = internals.reduce_together([tf.reshape(t, shape) for t in terms], [2], reducer)
        return internals.reduce_together(folded, [1, 2], reducer)
    return internals.reduce_together(terms, [1], reducer)


def _terms(stat: Stat, matrix: tf.Tensor) -> tf.Tensor:
    if stat.total == "norm":
        return tf.square(tf.cast(matrix, tf.float64))
    counter = tf.int32 if (matrix.shape.as_list()[1] or 0) <= tf.int32.max else tf.int64
    return tf.cast(stat.each(MATH, matrix), counter if "count" in stat.total else tf.float64)


@functools.cache
def _reducer(dtypes: tuple[tf.DType, ...], maxima: tuple[bool, ...]) -> object:
    """It keeps the greater where `maxima` says so, and otherwise adds."""

    def reduce(*values: tf.Tensor) -> tuple[tf.Tensor, ...]:
        pairs = zip(maxima, values, values[len(maxima) :], strict=False)
        return tuple(tf.maximum(a, b) if is_maximum else a + b for is_maximum, a, b in pairs)

    scalars = [tf.TensorSpec([], dtype) for dtype in dtypes * 2]
    return tf.function(reduce, autograph=False).get_concrete_function(*scalars)
