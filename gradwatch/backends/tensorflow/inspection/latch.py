"""Keeps the first failing step on the device until the host comes, so that no step waits for it.

One number is the latch. The weights are copied as it closes, and the batch stops being replaced.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Effects, Variable
from gradwatch.backends.tensorflow.conditions import Condition, choose
from gradwatch.backends.tensorflow.gradients.bundles import Bundles
from gradwatch.backends.tensorflow.gradients.tensors import branch
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.names import first_copy

# XLA needs the room for a copy to be there all the time. Without it, only a failure takes any.
MOST_KEPT_UNDER_XLA = 1 << 25
_MOST_KEPT = 1 << 29
# Up to so many weights, a pass over their copy on every step costs less than a loop around it.
_FEW = 1 << 16
_INF = np.float64(math.inf)


class Latch:
    """0 while it is armed, above that once it has closed, and -Inf while it is off."""

    def __init__(self) -> None:
        self.state: tf.Variable | None = None
        self._armed = True
        self._keepers: dict[object, Keeper] = {}

    def keeper(self, memory: Memory, variables: Sequence[Variable]) -> "Keeper":
        if self.state is None:
            self.state = memory.variable([], tf.float64, 0 if self._armed else -math.inf)
        weights = [first_copy(variable) for variable in variables]
        key = internals.in_xla(), *map(id, weights)
        if key not in self._keepers:
            self._keepers[key] = Keeper(memory, self.state, weights)
        return self._keepers[key]

    def close_if(self, failed: tf.Tensor) -> None:
        if self.state is not None:
            self.state.assign_add(tf.cast(failed, tf.float64), read_value=False)

    def is_closed(self) -> tf.Tensor:
        return tf.constant(False) if self.state is None else self.state.read_value() > 0

    def value(self) -> tf.Tensor | float:
        """For the host, with no wait."""
        if self.state is None:
            return 0.0
        return tf.raw_ops.ReadVariableOp(resource=self.state.handle, dtype=tf.float64)

    def is_open(self) -> bool:
        """For the host, which waits for the steps so far."""
        return self.state is None or not self.state.numpy() > 0

    def arm(self, armed: bool) -> None:
        self._armed = armed
        if self.state is not None:
            self.state.assign(0 if armed else -math.inf)
        for keeper in self._keepers.values():
            keeper.clear()

    def kept(self) -> list[tuple[tf.Variable, tf.Tensor]]:
        return [pair for keeper in self._keepers.values() for pair in keeper.kept()]


class Keeper:
    """Copies one optimizer's weights before its first update at or after the latch's closing."""

    def __init__(self, memory: Memory, latch: tf.Variable, weights: list[tf.Variable]) -> None:
        self._latch, self._in_xla = latch, internals.in_xla()
        self._size = sum(weight.shape.num_elements() for weight in weights)
        fits = self._size <= (MOST_KEPT_UNDER_XLA if self._in_xla else _MOST_KEPT)
        self._weights = weights if fits else []
        self._bundles = Bundles(self._weights, padded=True)
        # Inf once the copy is made.
        self._done = memory.variable([], tf.float64)
        self._copies = [
            memory.variable(spec.shape.as_list(), spec.dtype)
            if self._in_xla
            else memory.holder(spec.dtype)
            for spec in self._bundles.specs()
        ]

    def is_due(self, failed: tf.Tensor) -> tf.Tensor:
        return self._latch.read_value() + tf.cast(failed, tf.float64) > self._done.read_value()

    def copy_if(self, due: tf.Tensor, within: tf.Tensor) -> tuple[Effects, tf.Tensor | None]:
        """What the update must wait for, and under XLA a gate, as in `buffer.Recording`.

        `within` holds whenever `due` does. The host waits for it anyway, and for `due` only then.
        """
        if not self._in_xla:
            return [branch(within, lambda: branch(due, self._copy, _idle), _idle)], None
        if not self._weights or self._size <= _FEW:
            self._copy(due)
            return [], None

        def turn(left: tf.Tensor) -> list[tf.Tensor]:
            self._copy()
            return [left - 1]

        # A loop of one turn or none, since XLA writes in place there and not in a branch.
        (left,) = tf.while_loop(lambda left: left > 0, turn, [tf.cast(due, tf.int32)])
        return [], tf.cast(left + 1, tf.float32)

    def _copy(self, due: Condition = True) -> tf.Tensor:
        matrices = self._bundles.stack([weight.read_value() for weight in self._weights])
        for copy, value in (*zip(self._copies, matrices, strict=True), (self._done, _INF)):
            copy.assign(choose(due, value, copy), read_value=False)
        self._latch.assign_add(tf.cast(due, tf.float64), read_value=False)
        return tf.constant(True)

    def kept(self) -> list[tuple[tf.Variable, tf.Tensor]]:
        if not self._done.numpy():
            return []
        rows = self._bundles.unstack([copy.read_value() for copy in self._copies])
        return [
            (weight, tf.reshape(row[: weight.shape.num_elements()], weight.shape))
            for weight, row in zip(self._weights, rows, strict=True)
        ]

    def clear(self) -> None:
        self._done.assign(0)
        for copy in () if self._in_xla else self._copies:
            copy.assign(tf.zeros([0], copy.dtype))


def _idle() -> tf.Tensor:
    return tf.constant(False)


class LatestValues:
    """Tensors that a compiled step leaves for the host, until the latch closes."""

    def __init__(self, dtypes: Sequence[tf.DType]) -> None:
        self.dtypes = list(dtypes)
        memory = Memory("CPU:0")
        self._holders = [memory.holder(dtype) for dtype in dtypes]

    def replace(self, tensors: Sequence[tf.Tensor], latch: Latch) -> None:
        """This copies nothing: a variable shares the memory of what it is assigned."""

        def assign() -> tf.Tensor:
            for holder, tensor in zip(self._holders, tensors, strict=True):
                holder.assign(tensor, read_value=False)
            return tf.constant(True)

        branch(latch.is_closed(), _idle, assign)

    def read(self) -> list[tf.Tensor]:
        return [holder.read_value() for holder in self._holders]
