"""Notes the layers' outputs and the losses' arguments while the real step is traced, or runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import keras
import tensorflow as tf

from gradwatch.backends.patches import Patches
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model, Nested, Optimizer
from gradwatch.backends.tensorflow.internals import unconverted

_PATCHING = threading.Lock()


class LayerCall(NamedTuple):
    path: str
    layer: keras.Layer
    output: tf.Tensor
    # In a graph: the places of the ops that it made, in the graph's list.
    ops: slice


class LossCall(NamedTuple):
    loss: keras.Loss
    targets: tf.Tensor
    outputs: tf.Tensor
    value: tf.Tensor
    # Whether sample weights or a mask make some elements count more than others.
    is_weighted: bool


@dataclass
class Heard:
    """One trace of the step, or one eager run of it."""

    layers: list[LayerCall] = field(default_factory=list)
    losses: list[LossCall] = field(default_factory=list)
    scales_loss: bool = False
    # In a graph: the tensors of the batch.
    inputs: list[tf.Tensor] = field(default_factory=list)

    def only(self, graph: tf.Graph | None) -> "Heard":
        """What was heard in that graph, and not in a loop or a function inside it."""

        def is_there(*tensors: Nested) -> bool:
            there = (t.graph if tf.is_symbolic_tensor(t) else None for t in tensors)
            return all(isinstance(t, tf.Tensor) for t in tensors) and set(there) == {graph}

        layers: dict[str, LayerCall] = {}
        for call in self.layers:
            if is_there(call.output):
                layers.setdefault(call.path, call)
        losses = [call for call in self.losses if is_there(call.targets, call.outputs)]
        return Heard([*layers.values()], losses, self.scales_loss, self.inputs)


def named_layers(model: Model) -> list[tuple[str, keras.Layer]]:
    """Each layer once, with the first path that leads to it."""
    found: dict[int, tuple[str, keras.Layer]] = {}

    def visit(parent: Model, prefix: str) -> None:
        for layer in internals.sublayers(parent):
            if id(layer) not in found:
                found[id(layer)] = prefix + layer.name, layer
                visit(layer, f"{prefix}{layer.name}/")

    if isinstance(model, keras.Layer):
        visit(model, "")
    return list(found.values())


@contextlib.contextmanager
def listening(model: Model, optimizers: Sequence[Optimizer]) -> Iterator[Heard]:
    heard = Heard()
    with Patches() as patches, contextlib.ExitStack() as stack:
        for path, layer in named_layers(model):
            patches.set(layer, "call", _on_call(heard, path, layer))
        for optimizer in optimizers:
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                patches.set(optimizer, "scale_loss", _on_scale(heard, optimizer.scale_loss))
        # The step may make its losses as it goes, so only their class can be listened to.
        if _PATCHING.acquire(blocking=False):
            stack.callback(_PATCHING.release)
            stack.callback(setattr, keras.Loss, "__call__", keras.Loss.__call__)
            keras.Loss.__call__ = _on_loss(heard, keras.Loss.__call__)
        yield heard


def _on_call(heard: Heard, path: str, layer: keras.Layer) -> Callable[..., Nested]:
    original = layer.call

    @functools.wraps(original)
    def call(*args: Nested, **kwargs: Nested) -> Nested:
        graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
        start = graph.version if graph else 0
        outputs = original(*args, **kwargs)
        floats = (
            t
            for t in keras.tree.flatten(outputs)
            if isinstance(t, tf.Tensor) and t.dtype.is_floating
        )
        if (output := next(floats, None)) is not None:
            heard.layers.append(
                LayerCall(path, layer, output, slice(start, graph.version if graph else 0))
            )
        return outputs

    return call


def _on_loss(heard: Heard, original: Callable[..., Nested]) -> Callable[..., Nested]:
    thread = threading.get_ident()

    def call(
        self: keras.Loss, y_true: Nested, y_pred: Nested, sample_weight: Nested = None
    ) -> Nested:
        value = original(self, y_true, y_pred, sample_weight)
        if threading.get_ident() == thread:
            is_weighted = sample_weight is not None or internals.has_mask(y_pred)
            heard.losses.append(LossCall(self, y_true, y_pred, value, is_weighted))
        return value

    return unconverted(call)


def _on_scale(heard: Heard, original: Callable[[tf.Tensor], tf.Tensor]) -> Callable[..., tf.Tensor]:
    def scale_loss(loss: tf.Tensor) -> tf.Tensor:
        heard.scales_loss = True
        return original(loss)

    return unconverted(scale_loss)
