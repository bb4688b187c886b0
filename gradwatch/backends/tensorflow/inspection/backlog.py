"""Holds the latest batches on the host, so that it need not ask the latch before every step."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from gradwatch.backends.tensorflow.inspection.latch import Latch

_MOST_BYTES = 16 << 20
_MOST_STEPS = 1024

_Step = TypeVar("_Step")


class Backlog(Generic[_Step]):
    def __init__(self, latch: Latch) -> None:
        self._latch = latch
        # Each with the latch from before it, which is still on the device.
        self._steps: list[tuple[_Step, tf.Tensor | float]] = []
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_BYTES or len(self._steps) >= _MOST_STEPS

    def add(self, step: _Step, tensors: Sequence[tf.Tensor]) -> None:
        """Before the step runs. `tensors` are those that it holds on to."""
        self._steps.append((step, self._latch.value()))
        self._bytes += sum(map(_size, tensors))

    def take(self) -> _Step | None:
        """The last step that began with the latch open. This waits, and forgets them all."""
        steps, self._steps, self._bytes = self._steps, [], 0
        return next((step for step, latch in reversed(steps) if not float(latch) > 0), None)


def _size(tensor: tf.Tensor) -> int:
    """Strings may be of any length, so they fill the backlog."""
    if not isinstance(tensor, tf.Tensor):
        return int(tensor.nbytes)
    if tensor.dtype == tf.string:
        return _MOST_BYTES
    return int(tensor.shape.num_elements() * tensor.dtype.size)
