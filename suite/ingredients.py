"""Optimizers, schedules, bad batches and bad losses that the cases share."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from suite.data import Array, Task

schedules = keras.optimizers.schedules
# A rate that is far too high shows as either, and the finding must begin with the run.
TOO_FAST = "update_ratio exploding"
AT_ONCE = range(12)


def using(name: str, rate: Any = 1e-3, **options: Any) -> Callable[[], Any]:
    return lambda: getattr(keras.optimizers, name)(rate, **options)


def scaled(inner: Callable[[], Any], **options: Any) -> Callable[[], Any]:
    return lambda: keras.optimizers.LossScaleOptimizer(inner(), **options)


def warm_up(peak: float, steps: int, then: int) -> Any:
    """From 0 to `peak`, and along a cosine back to 0."""
    return schedules.CosineDecay(0.0, then, warmup_target=peak, warmup_steps=steps)


def bad_inputs(task: Callable[[], Task], rows: slice, factor: float) -> Callable[[], Task]:
    def spoil(inputs: Array, targets: Array) -> None:
        inputs[rows] *= factor

    return lambda: task().edited(spoil)


def bad_targets(task: Callable[[], Task], rows: slice, factor: float) -> Callable[[], Task]:
    def spoil(inputs: Array, targets: Array) -> None:
        targets[rows] *= factor

    return lambda: task().edited(spoil)


def shuffled_targets(task: Callable[[], Task]) -> Callable[[], Task]:
    return lambda: task().edited(lambda _, targets: np.random.default_rng(0).shuffle(targets))


def at(step: int) -> range:
    return range(step, step + 1)


def naive_cross_entropy(labels: Any, logits: Any) -> Any:
    """Takes the logarithm of probabilities that may round to 0."""
    chosen = ops.one_hot(ops.cast(ops.reshape(labels, [-1]), "int32"), logits.shape[-1])
    shares = ops.softmax(logits)
    return -ops.sum(chosen * ops.log(shares) + (1 - chosen) * ops.log(1 - shares), axis=-1)


def wrong_sign(labels: Any, logits: Any) -> Any:
    return -keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def hinge(labels: Any, scores: Any) -> Any:
    """Exactly 0, with a gradient of exactly 0, once every example clears the margin."""
    chosen = ops.one_hot(ops.cast(ops.reshape(labels, [-1]), "int32"), scores.shape[-1])
    return keras.losses.categorical_hinge(chosen, scores)
