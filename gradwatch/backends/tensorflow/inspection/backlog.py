"""Keeps the latest batch, or that of the failed step, with no wait for the latch on each step.

The host holds the latest batches, and asks the latch only when they fill the backlog. A graph
around the step holds one, and stops replacing it as the latch closes.
"""

import math

import keras
import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Model, Nested
from gradwatch.backends.tensorflow.gradients.tensors import branch
from gradwatch.backends.tensorflow.inspection.batches import Batch, Program
from gradwatch.backends.tensorflow.inspection.latch import Holder, Latch, idle
from gradwatch.backends.tensorflow.inspection.listening import named_layers
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.names import backing

_MOST_BYTES = 16 << 20
_MOST_STEPS = 1024
_SMALL_STATE = 1 << 16


class Backlog:
    def __init__(self, model: Model, latch: Latch) -> None:
        self._model, self._latch = model, latch
        self._small: list[tf.Variable] = []
        self._in_graph: _InGraph | None = None
        self.clear()

    def clear(self) -> None:
        # Each with the latch from before it, which is still on the device.
        self._waiting: list[tuple[Batch, tf.Tensor | float]] = []
        self._kept: Batch | None = None
        self._bytes = self._added = 0

    def add(self, program: Program, arguments: Nested) -> None:
        """Before each step, from the host or from the graph around the step."""
        self._added += 1
        if self._added <= 2 or tf.inside_function():  # the first step may build the model
            self._small = _small_state(self._model)
        batch = Batch(program, arguments, [(v, v.read_value()) for v in self._small])
        if tf.inside_function():
            self._in_graph = self._in_graph or _InGraph()
            self._in_graph.replace(batch, self._latch)
            return
        values = batch.values
        if any(isinstance(value, np.ndarray) for value in values):  # the loop may fill it again
            batch = batch.with_values(
                [v.copy() if isinstance(v, np.ndarray) else v for v in values]
            )
        self._kept = self._kept or batch
        self._waiting.append((batch, self._latch.value()))
        self._bytes += sum(map(_size, values))
        if self._bytes >= _MOST_BYTES or len(self._waiting) >= _MOST_STEPS:
            self.kept()

    def kept(self) -> Batch | None:
        """That of the last step that began with the latch open. This waits for the device."""
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        in_time = (batch for batch, latch in reversed(waiting) if not float(latch) > 0)
        self._kept = next(in_time, self._kept)
        return self._kept or (self._in_graph.read() if self._in_graph else None)


class _InGraph:
    """Data of another structure has another trace, so a step also notes which trace it ran."""

    def __init__(self) -> None:
        memory = Memory("CPU:0")
        self._traced: list[Batch] = []
        self._which, self._values = memory.variable([], tf.int64, -1), Holder(memory)

    def replace(self, batch: Batch, latch: Latch) -> None:
        def assign() -> tf.Tensor:
            with tf.device("CPU:0"):
                self._which.assign(len(self._traced), read_value=False)
                self._values.assign(batch.values)
            return tf.constant(True)

        branch(latch.is_closed(), idle, assign)
        self._traced.append(batch)

    def read(self) -> Batch | None:
        if (which := int(self._which.numpy())) < 0:
            return None
        batch = self._traced[which]
        return batch.with_values(self._values.read([value.dtype for value in batch.values]))


def _small_state(model: Model) -> list[tf.Variable]:
    """Batch norm's statistics are left out, since training does not read them."""
    fixed = {
        id(weight)
        for layer in (model, *(layer for _, layer in named_layers(model)))
        if isinstance(layer, keras.layers.BatchNormalization)
        or not getattr(layer, "trainable", True)
        for weight in layer.weights
    }
    return [
        backing(variable)
        for variable in getattr(model, "non_trainable_variables", ())
        if id(variable) not in fixed and math.prod(variable.shape) <= _SMALL_STATE
    ]


def _size(tensor: tf.Tensor) -> int:
    """Strings may be of any length, so they fill the backlog."""
    if not isinstance(tensor, tf.Tensor):
        return int(tensor.nbytes)
    if tensor.dtype == tf.string:
        return _MOST_BYTES
    return int(tensor.shape.num_elements() * tensor.dtype.size)
