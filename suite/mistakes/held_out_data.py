"""Held-out bugs in the data: its units, its gaps, and numbers too large for float16."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from sklearn import datasets

from suite import models as m
from suite.case import jolts
from suite.data import diabetes, digits, standardised, tumours
from suite.mistakes.twins import Program, Twins, misses, squared

twins = Twins()


@twins("data_scale")
def wine_in_laboratory_units(fixed: bool) -> Program:
    measured, growers = datasets.load_wine(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((13,)),
            layers.Dense(24, activation="tanh"),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    inputs = standardised(measured) if fixed else measured.astype("float32")
    return Program(model, inputs, growers, misses(growers), 180, 16)


@twins("data_scale")
def pixels_up_to_255(fixed: bool) -> Program:
    task = digits()
    pixels = np.round(task.inputs[..., None] * 255)
    image = keras.Input((8, 8, 1))
    x = layers.Conv2D(12, 3, activation="relu")(image)
    x = layers.Conv2D(12, 3, activation="relu")(x)
    x = layers.Dense(32, activation="relu")(layers.Flatten()(x))
    model = keras.Model(image, layers.Dense(10, activation="softmax")(x))
    model.compile(keras.optimizers.SGD(0.03, momentum=0.9), "sparse_categorical_crossentropy")
    return Program(model, pixels / 255 if fixed else pixels, task.targets, misses(task.targets))


class Regressor(keras.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.hidden = [layers.Dense(32, activation="relu") for _ in range(2)]
        self.price = layers.Dense(1)

    def call(self, x: Any) -> Any:
        for layer in self.hidden:
            x = layer(x)
        return self.price(x)


@twins("data_scale")
def prices_in_dollars(fixed: bool) -> Program:
    task = diabetes(2500)
    prices = standardised(task.targets) if fixed else task.targets
    model = Regressor()
    model.compile("sgd", "mse")
    return Program(model, task.inputs, prices, squared(prices), 200)


@twins("non_finite", begins=range(19, 20), says="input|feature")
def gap_in_a_sensor_log(fixed: bool) -> Program:
    hours = np.arange(1036)
    readings = np.stack([np.sin(hours / 4), np.cos(hours / 9), np.sin(hours / 2.5)], axis=1)
    readings += np.random.default_rng(0).normal(0, 0.1, readings.shape)
    demand = (readings[12:, :1] + readings[12:, 2:]).astype("float32")
    readings[630, 1] = readings[629, 1] if fixed else np.nan
    windows = np.stack([readings[start : start + 12] for start in range(1024)]).astype("float32")
    model = keras.Sequential(
        [keras.Input((12, 3)), layers.Bidirectional(layers.GRU(8)), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(5e-3), "huber")
    return Program(model, windows, demand, squared(demand), 150, shuffle=False)


# One late file marks its missing values with -999. The model gets over it.
@twins("loss_spike spike data_scale", jolts, begins=range(150, 151))
def batch_of_placeholder_values(fixed: bool) -> Program:
    task, random = tumours(), np.random.default_rng(0)
    rows = random.integers(len(task.inputs), size=260 * 32)
    inputs = task.inputs[rows] + random.normal(0, 0.5, (len(rows), 30)).astype("float32")
    inputs[150 * 32 : 151 * 32, 20:24] = 0 if fixed else -999
    labels = task.targets[rows].astype("float32")
    features = keras.Input((30,))
    model = keras.Model(features, layers.Dense(1)(m.dense(2, "gelu", width=24)(features)))
    model.compile("adamw", keras.losses.BinaryCrossentropy(from_logits=True))
    return Program(model, inputs, labels, misses(labels, 0.0), 260, shuffle=False)


class RmsNorm(layers.Layer):  # type: ignore[misc]
    def build(self, shape: tuple[int, ...]) -> None:
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones", name="gain")

    def call(self, x: Any) -> Any:
        return self.gain * x / ops.sqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-8)


# In float16 the epsilon rounds to 0, so a row of padding is divided by 0.
@twins("non_finite", layer="(.*/)?rms_norm", begins=range(1))
def epsilon_lost_in_float16(fixed: bool) -> Program:
    keras.mixed_precision.set_global_policy("mixed_float16")
    task = digits()
    padded = np.pad(task.inputs, ((0, 0), (0, 2), (0, 0)))
    rows = keras.Input((10, 8))
    x = RmsNorm(name="rms_norm", dtype="float32" if fixed else None)(rows)
    x = layers.Dense(12, activation="relu")(x)
    head = layers.Dense(10, activation="softmax", dtype="float32")
    model = keras.Model(rows, head(layers.Flatten()(x)))
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    return Program(model, padded, task.targets, misses(task.targets), 150)
