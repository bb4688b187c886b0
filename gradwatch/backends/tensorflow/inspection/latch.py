"""Keeps the first failing step on the device until the host comes, so that no step waits for it.

One number is the latch. The weights are copied as it closes, and the batch stops being replaced.
"""

import abc
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Effects, Variable
from gradwatch.backends.tensorflow.conditions import Condition, choose
from gradwatch.backends.tensorflow.gradients.bundles import Bundles
from gradwatch.backends.tensorflow.gradients.tensors import branch
from gradwatch.backends.tensorflow.inspection.batches import Snapshot
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.names import first_copy

# XLA needs the room for a copy to be there all the time. Without it, only a failure takes any.
MOST_KEPT_UNDER_XLA = 1 << 25
_MOST_KEPT = 1 << 29
# Up to so many weights, a pass over their copy on every step costs less than a loop around it.
# A GPU always makes that pass, since the host would wait for the loop's condition.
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
            kind = _InPlace if internals.in_xla() else _Shared
            self._keepers[key] = kind(memory, self.state, weights)
        return self._keepers[key]

    def close_if(self, failed: tf.Tensor) -> None:
        if self.state is not None:
            self.state.assign_add(tf.cast(failed, tf.float64), read_value=False)

    def is_closed(self) -> tf.Tensor:
        return tf.constant(False) if self.state is None else self.state.read_value() > 0

    def value(self) -> tf.Tensor | float:
        """For the host, with no wait."""
        return 0.0 if self.state is None else _read(self.state)

    def is_open(self) -> bool:
        """For the host, which waits for the steps so far."""
        return self.state is None or not self.state.numpy() > 0

    def arm(self, armed: bool) -> None:
        self._armed = armed
        if self.state is not None:
            self.state.assign(0 if armed else -math.inf)
        for keeper in self._keepers.values():
            keeper.clear()

    def kept(self) -> Snapshot:
        return [pair for keeper in self._keepers.values() for pair in keeper.kept()]


class Keeper(abc.ABC):
    """Keeps one optimizer's weights before its first update at or after the latch's closing."""

    def __init__(
        self, memory: Memory, latch: tf.Variable, weights: list[tf.Variable], most: int
    ) -> None:
        self._latch, self._size = latch, sum(weight.shape.num_elements() for weight in weights)
        self._weights = weights if self._size <= most else []
        # Inf once they are kept.
        self._done = memory.variable([], tf.float64)

    def is_due(self, failed: tf.Tensor) -> tf.Tensor:
        return self._latch.read_value() + tf.cast(failed, tf.float64) > self._done.read_value()

    @abc.abstractmethod
    def copy_if(self, due: tf.Tensor, within: tf.Tensor) -> tuple[Effects, tf.Tensor | None]:
        """What the update must wait for, and under XLA a gate, as in `buffer.Recording`.

        `within` holds whenever `due` does. The host waits for it anyway, and for `due` only then.
        """

    def kept(self) -> Snapshot:
        if not (self._weights and self._done.numpy()):
            return []
        return list(zip(self._weights, self._values(), strict=True))

    def clear(self) -> None:
        self._done.assign(0)

    @abc.abstractmethod
    def _values(self) -> list[tf.Tensor]: ...

    def _close(self, due: Condition = True) -> None:
        self._done.assign(choose(due, _INF, self._done), read_value=False)
        self._latch.assign_add(tf.cast(due, tf.float64), read_value=False)


class _Shared(Keeper):
    """Holds on to the weights' memory, so that TensorFlow has to write the update elsewhere."""

    def __init__(self, memory: Memory, latch: tf.Variable, weights: list[tf.Variable]) -> None:
        super().__init__(memory, latch, weights, _MOST_KEPT)
        self._holder = Holder(memory)

    def copy_if(self, due: tf.Tensor, within: tf.Tensor) -> tuple[Effects, None]:
        def keep() -> tf.Tensor:
            self._holder.assign(list(map(_read, self._weights)))
            self._close()
            return tf.constant(True)

        if not internals.has_gpu():  # then nothing waits, and one branch is quicker to trace
            return [branch(due, keep, idle)], None
        return [branch(within, lambda: branch(due, keep, idle), idle)], None

    def clear(self) -> None:
        super().clear()
        self._holder.assign([])

    def _values(self) -> list[tf.Tensor]:
        return self._holder.read([weight.dtype for weight in self._weights])


class _InPlace(Keeper):
    """Under XLA: copies the weights into room that is there all the time."""

    def __init__(self, memory: Memory, latch: tf.Variable, weights: list[tf.Variable]) -> None:
        super().__init__(memory, latch, weights, MOST_KEPT_UNDER_XLA)
        self._bundles = Bundles(self._weights, padded=True)
        self._copies = [memory.variable(s.shape.as_list(), s.dtype) for s in self._bundles.specs()]

    def copy_if(self, due: tf.Tensor, within: tf.Tensor) -> tuple[Effects, tf.Tensor | None]:
        if not self._weights or self._size <= _FEW or internals.has_gpu():
            self._copy(due)
            return [], None

        def turn(left: tf.Tensor) -> list[tf.Tensor]:
            self._copy()
            return [left - 1]

        # A loop of one turn or none, since XLA writes in place there and not in a branch.
        (left,) = tf.while_loop(lambda left: left > 0, turn, [tf.cast(due, tf.int32)])
        return [], tf.cast(left + 1, tf.float32)

    def _copy(self, due: Condition = True) -> None:
        matrices = self._bundles.stack(list(map(_read, self._weights)))
        for copy, value in zip(self._copies, matrices, strict=True):
            copy.assign(choose(due, value, copy), read_value=False)
        self._close(due)

    def _values(self) -> list[tf.Tensor]:
        rows = self._bundles.unstack([copy.read_value() for copy in self._copies])
        return [
            tf.reshape(row[: weight.shape.num_elements()], weight.shape)
            for weight, row in zip(self._weights, rows, strict=True)
        ]


class Holder:
    """One variable for tensors of any shapes. It shares their memory, and so copies nothing."""

    def __init__(self, memory: Memory) -> None:
        self._variable = memory.holder()

    def assign(self, tensors: Sequence[tf.Tensor]) -> None:
        ops = tf.raw_ops
        value = ops.OptionalFromValue(components=tensors) if tensors else ops.OptionalNone()
        ops.AssignVariableOp(resource=self._variable.handle, value=value)

    def read(self, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
        with tf.device(self._variable.device):
            values: list[tf.Tensor] = tf.raw_ops.OptionalGetValue(
                optional=_read(self._variable),
                output_types=dtypes,
                output_shapes=[tf.TensorShape(None)] * len(dtypes),
            )
        return values


def idle() -> tf.Tensor:
    return tf.constant(False)


def _read(variable: tf.Variable) -> tf.Tensor:
    """One op, where `read_value` makes two."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
