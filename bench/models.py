"""The models whose steps are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    shape: tuple[int, ...]
    body: Callable[[Any], Any]
    vocabulary: int | None = None
    optimizer: str = "Adam"

    def model(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        inputs = keras.Input(self.shape, dtype="int32" if self.vocabulary else "float32")
        return keras.Model(inputs, layers.Dense(CLASSES)(self.body(inputs)))

    def data(self) -> tf.data.Dataset:
        """Endless fresh labels, so that no model converges on gradients of zero."""
        random, shape = np.random.default_rng(0), (8, self.batch, *self.shape)
        if self.vocabulary:
            x = random.integers(self.vocabulary, size=shape, dtype=np.int32)
        else:
            x = random.normal(size=shape).astype(np.float32)
        y = random.integers(CLASSES, size=(1009, self.batch), dtype=np.int32)
        sources = (tf.data.Dataset.from_tensor_slices(part).repeat() for part in (x, y))
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread would be noise
        return tf.data.Dataset.zip(*sources).with_options(options)


def _convolutions(x: Any) -> Any:
    for filters in (32, 64, 128):
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    return layers.Dense(128, activation="relu")(layers.Flatten()(x))


def _attention(tokens: Any) -> Any:
    x = layers.Embedding(2000, 128)(tokens)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normed, normed)
        hidden = layers.Dense(256, activation="relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(128)(hidden)
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))


def _resnet(x: Any) -> Any:
    return keras.applications.ResNet50(include_top=False, weights=None, pooling="avg")(x)


def _stack(*widths: int) -> Callable[[Any], Any]:
    def body(x: Any) -> Any:
        for width in widths:
            x = layers.Dense(width, activation="tanh")(x)
        return x

    return body


def residual(variables: int, width: int = 72) -> Workload:
    def body(x: Any) -> Any:
        for _ in range(variables // 2 - 1):
            x = x + layers.Dense(width, activation="tanh")(x)
        return x

    return Workload(f"{variables} variables", 16, (width,), body)


def embedding(ids: int, rows: int = 8000, optimizer: str = "Adam") -> Workload:
    """Next to no work but the lookups, of which a batch has `ids`."""

    def body(tokens: Any) -> Any:
        return layers.GlobalAveragePooling1D()(layers.Embedding(rows, 64)(tokens))

    name = f"Embedding of {rows:,} rows, {ids:,} ids, {optimizer}"
    return Workload(name, 32, (ids // 32,), body, rows, optimizer)


CNN = Workload("CNN", 64, (32, 32, 3), _convolutions)
TRANSFORMER = Workload("Transformer", 32, (64,), _attention, vocabulary=2000)
MLP = Workload("MLP of 4M weights, batch 8", 8, (1024,), _stack(1024, 1024, 1024, 1024))
TINY = Workload("Tiny model", 32, (64,), _stack(64, 32))
LARGE = Workload("50M weights", 64, (2048,), _stack(*[2048] * 12), optimizer="SGD")
RESNET = Workload("ResNet-50", 8, (64, 64, 3), _resnet)
