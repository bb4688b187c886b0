"""Follows a NaN or an Inf back to the op that made it.

The first op with an Inf is often innocent, as a mask is. So this starts from what failed, and asks
of each op whether it still fails once its inputs are repaired.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from gradwatch.backends.tensorflow.inspection.evaluation import Evaluation, UnsupportedError, Value
from gradwatch.recording.faults import HARMLESS, MOST_BYTES


@dataclass(frozen=True, eq=False)
class Birth:
    """How a tensor that is not finite came about. `op` is None for one of the batch."""

    op: tf.Operation | None
    inputs: Sequence[Value]
    tensor: tf.Tensor
    index: int
    order: int
    has_nan: bool
    # Whether it depends on a variable, which a mask does not.
    is_learned: bool = False

    @property
    def tainted(self) -> list["Birth"]:
        return [value.note for value in self.inputs if isinstance(value.note, Birth)]


class Births:
    """Notes a `Birth` for each tensor that is not finite, and for others if they are learned."""

    def __init__(self) -> None:
        self._order, self._bytes = itertools.count(), 0
        self.by_op: dict[tf.Operation | None, Birth] = {}

    def of_batch(self, index: int, tensor: tf.Tensor) -> Value:
        return Value(tensor, self._note(None, (), tensor, index, False))

    def __call__(
        self, op: tf.Operation, inputs: Sequence[Value], outputs: Sequence[tf.Tensor]
    ) -> list[Birth | bool]:
        learned = any(
            getattr(v.note, "is_learned", v.note) or v.tensor.dtype == tf.resource for v in inputs
        )
        if op.inputs and not inputs:  # it only passes values on
            return []
        return [self._note(op, inputs, t, index, learned) for index, t in enumerate(outputs)]

    def _note(
        self,
        op: tf.Operation | None,
        inputs: Sequence[Value],
        tensor: tf.Tensor,
        index: int,
        learned: bool,
    ) -> Birth | bool:
        if tensor.dtype == tf.variant:  # a list of tensors, in a loop
            tainted = [value.note for value in inputs if isinstance(value.note, Birth)]
            return min(tainted, key=lambda b: (not b.has_nan, b.order)) if tainted else learned
        if not tensor.dtype.is_floating or tf.reduce_all(tf.math.is_finite(tensor)):
            return learned
        self._bytes += tensor.shape.num_elements() * tensor.dtype.size
        if self._bytes > MOST_BYTES:
            raise UnsupportedError("it needs too much memory")
        has_nan = bool(tf.reduce_any(tf.math.is_nan(tensor)))
        self.by_op[op] = Birth(op, inputs, tensor, index, next(self._order), has_nan, learned)
        return self.by_op[op]


def culprit(failed: Birth, evaluation: Evaluation) -> Birth:
    birth = failed
    while birth.has_nan and (source := _source_of_nan(birth, evaluation)):
        birth = source
    if birth.has_nan and is_masked_row(birth):
        return birth
    if birth.has_nan and _fails_alone(birth, evaluation):
        return _first_overflow(birth)
    # An Inf is to blame, unless it was meant. Then it is the op that made a NaN of it.
    waiting, seen = [birth], {birth}
    while waiting:
        suspect = waiting.pop()
        if not _is_meant(suspect) and (not suspect.tainted or _fails_alone(suspect, evaluation)):
            return _first_overflow(suspect)
        new = [source for source in suspect.tainted if source not in seen]
        seen.update(new)
        waiting += sorted(new, key=lambda source: (source.is_learned, -source.order))
    while not birth.has_nan and (earlier := [b for b in birth.tainted if not _is_meant(b)]):
        birth = earlier[0]
    return birth


def _first_overflow(birth: Birth) -> Birth:
    """Values that are too large overflow in one op after another, each of which fails alone."""
    waiting, seen = [birth], {birth}
    while waiting:
        new = [b for b in waiting.pop().tainted if not b.has_nan and b not in seen]
        seen.update(new)
        waiting += new
    roots = [b for b in seen if b.is_learned and not b.tainted and not _is_meant(b)]
    return min(roots, key=lambda root: root.order, default=birth)


def is_masked_row(birth: Birth) -> bool:
    """Whether it is a softmax over nothing but -Inf."""
    if birth.op is None or birth.op.type not in ("Softmax", "LogSoftmax"):
        return False
    logits = birth.inputs[0].tensor
    return bool(tf.reduce_any(tf.reduce_all(tf.math.is_inf(logits) & (logits < 0), -1)))


def _is_meant(birth: Birth) -> bool:
    """An Inf that the program spells out, or a fixed weight of -Inf."""
    if birth.op is None or birth.has_nan:
        return False
    if birth.op.type == "ReadVariableOp":
        return not tf.reduce_any(birth.tensor == float("inf"))
    return bool(birth.op.type == "Const")


def _source_of_nan(birth: Birth, evaluation: Evaluation) -> Birth | None:
    sources = sorted((b for b in birth.tainted if b.has_nan), key=lambda b: b.order)
    if not _can_repeat(birth):
        return sources[0] if sources else None
    return next(
        (b for b in sources if tf.reduce_any(tf.math.is_nan(_repaired(birth, evaluation, b)))),
        sources[0] if sources and not _fails_alone(birth, evaluation) else None,
    )


def _fails_alone(birth: Birth, evaluation: Evaluation) -> bool:
    if not birth.tainted or not _can_repeat(birth):
        return not birth.tainted
    return not tf.reduce_all(tf.math.is_finite(_repaired(birth, evaluation, None)))


def _can_repeat(birth: Birth) -> bool:
    return all(value.tensor.dtype not in (tf.variant, tf.resource) for value in birth.inputs)


def _repaired(birth: Birth, evaluation: Evaluation, spared: Birth | None) -> tf.Tensor:
    """What the op gives if all its inputs but `spared` are finite."""
    inputs = [
        tf.where(tf.math.is_finite(value.tensor), value.tensor, HARMLESS)
        if isinstance(value.note, Birth) and value.note is not spared
        else value.tensor
        for value in birth.inputs
    ]
    return evaluation.again(birth.op, inputs)[birth.index]
