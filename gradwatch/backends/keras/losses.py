"""Finds each step's own loss while `train_step` is traced. What `fit` logs is a running mean."""

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from gradwatch.backends.keras.aliases import Logs
from gradwatch.backends.keras_optimizers import innermost
from gradwatch.backends.patches import Patches
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model, Optimizer
from gradwatch.backends.tensorflow.internals import unconverted

# A loss, and its weight against other replicas'.
Weighted = tuple[tf.Tensor, tf.Tensor | None]


@dataclass
class _Heard:
    """The values that one replica's `train_step` passed to metrics and to `scale_loss`."""

    # By the name of a `Mean`: its inputs, and its results.
    inputs: dict[str, list[Weighted]] = field(default_factory=dict)
    results: list[tuple[tf.Tensor, str]] = field(default_factory=list)
    # By the `id` of an optimizer.
    scaled: dict[int, list[Weighted]] = field(default_factory=dict)


class LossListener:
    def __init__(self) -> None:
        # Each replica traces on its own thread. Validation runs outside `begin` and `end`.
        self._thread = threading.local()

    def listen(self, patches: Patches, model: Model, optimizers: Mapping[str, Optimizer]) -> None:
        for metric in _trackers(model):
            patches.set(metric, "update_state", self._on_update(metric))
            patches.set(metric, "result", self._on_result(metric))
        for optimizer in optimizers.values():
            if hasattr(optimizer, "scale_loss"):
                patches.set(optimizer, "scale_loss", self._on_scale(optimizer))

    def begin(self) -> None:
        self._thread.heard = _Heard()

    def end(self, logs: Logs, optimizers: Mapping[str, Optimizer]) -> list[Weighted | None]:
        """The loss that each of `optimizers` minimised, if it can be told."""
        heard, self._thread.heard = self._thread.heard, None
        logs = logs if isinstance(logs, Mapping) else {}
        return [_loss(heard, logs, name, optimizer) for name, optimizer in optimizers.items()]

    def _heard(self) -> _Heard:
        return getattr(self._thread, "heard", None) or _Heard()

    def _on_update(self, metric: keras.Metric) -> Callable[..., tf.Tensor]:
        original = metric.update_state

        def update_state(values: tf.Tensor, sample_weight: tf.Tensor = None) -> tf.Tensor:
            self._heard().inputs.setdefault(metric.name, []).append((values, sample_weight))
            return original(values, sample_weight=sample_weight)

        return unconverted(update_state)

    def _on_result(self, metric: keras.Metric) -> Callable[..., tf.Tensor]:
        original = metric.result

        def result() -> tf.Tensor:
            value = original()
            self._heard().results.append((value, metric.name))
            return value

        return unconverted(result)

    def _on_scale(self, optimizer: Optimizer) -> Callable[..., tf.Tensor]:
        original = optimizer.scale_loss

        def scale_loss(loss: tf.Tensor) -> tf.Tensor:
            self._heard().scaled.setdefault(id(innermost(optimizer)), []).append((loss, None))
            return original(loss)

        return unconverted(scale_loss)


def _trackers(model: Model) -> list[keras.Metric]:
    metrics = [*model.metrics, internals.legacy_loss_tracker(model)]
    return list({id(m): m for m in metrics if type(m).__name__ == "Mean"}.values())


def _loss(heard: _Heard, logs: Logs, name: str, optimizer: Optimizer) -> Weighted | None:
    """A GAN's `d_optimizer` goes with its `d_loss`."""
    keys = [re.sub("optimizer|optim|opt", "loss", name)]
    if name == "optimizer" or sum("loss" in key for key in logs) < 2:
        keys.append("loss")  # among several losses, that one may well be another optimizer's
    sources = [heard.inputs.get(key) for key in keys]
    sources.insert(1 if keys[0] != "loss" else 2, heard.scaled.get(id(innermost(optimizer))))
    for logged in (logs[key] for key in keys if key in logs):
        tracker = next((tracker for value, tracker in heard.results if value is logged), None)
        if tracker:
            sources.append(heard.inputs.get(tracker))
        elif not _may_be_running_mean(logged):
            sources.append([(logged, None)])
    for source in sources:
        if usable := [_mean(*given) for given in source or () if all(map(_is_reachable, given))]:
            losses, weights = zip(*usable, strict=True)
            return tf.add_n(losses) / len(losses) if len(losses) > 1 else losses[0], weights[0]
    return None


def _may_be_running_mean(value: tf.Tensor) -> bool:
    """Whether `value` could come from a tracker that is not among the model's metrics.

    A tracker's result is one variable divided by another. An eager tensor does not tell.
    """
    if not tf.is_symbolic_tensor(value):
        return False
    division = _producer(value)
    if "Call" in division.type:
        return any(part.dtype == tf.resource for part in division.inputs)
    return "Div" in division.type and all(
        _producer(part).type == "ReadVariableOp" for part in division.inputs
    )


def _producer(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type in ("Identity", "Cast"):
        tensor = tensor.op.inputs[0]
    return tensor.op


def _is_reachable(value: tf.Tensor) -> bool:
    """A tensor made inside a branch or a loop cannot be used after it."""
    if not tf.is_symbolic_tensor(value):
        return not isinstance(value, Mapping | str)
    return value.graph is tf.compat.v1.get_default_graph()


def _mean(values: tf.Tensor, weights: tf.Tensor) -> Weighted:
    values = tf.cast(values, tf.float64)
    weights = tf.constant(1, tf.float64) if weights is None else tf.cast(weights, tf.float64)
    if weights.shape.rank == 0:
        return values if values.shape.rank == 0 else tf.reduce_mean(values), weights
    if values.shape.rank is None or values.shape.rank == 0:
        return tf.reduce_mean(values), tf.reduce_sum(weights)
    by_example = tf.reduce_mean(tf.reshape(values, [tf.size(weights), -1]), 1)
    total = tf.reduce_sum(weights)
    return tf.reduce_sum(by_example * tf.reshape(weights, [-1])) / total, total
