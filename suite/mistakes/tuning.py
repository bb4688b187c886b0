"""The bugs that the thresholds were set on."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import initializers, layers, losses, optimizers
from sklearn import datasets

from suite import models as m
from suite.case import jolts, stays_finite
from suite.data import Array, diabetes, digits, standardised, text, tumours
from suite.mistakes.twins import Program, Twins, misses, squared

twins = Twins()
SPARSE = "sparse_categorical_crossentropy"
LOWER, RAISE = "lower the learning rate", "raise the learning rate"


def _model(inputs: Array, body: m.Body, units: int, activation: str | None = None) -> Any:
    x = keras.Input(inputs.shape[1:], dtype=inputs.dtype.name)
    return keras.Model(x, layers.Dense(units, activation, name="head")(body(x)))


def _on_digits(body: m.Body, optimizer: Any, scale: float = 1, **options: Any) -> Program:
    task = digits()
    model = _model(task.inputs, body, 10, "softmax")
    model.compile(optimizer, SPARSE)
    return Program(model, task.inputs * scale, task.targets, misses(task.targets), **options)


def _regression(targets: Array, activation: str | None, optimizer: Any) -> Program:
    inputs = diabetes().inputs
    model = _model(inputs, m.dense(), 1, activation)
    model.compile(optimizer, "mse")
    return Program(model, inputs, targets, squared(targets))


@twins("loss_mismatch", layer="head", says="sigmoid")
def sigmoid_on_amounts(fixed: bool) -> Program:
    targets = 10 + 3 * standardised(diabetes().targets)
    return _regression(targets, None if fixed else "sigmoid", optimizers.Adam(0.01))


@twins("loss_mismatch", stays_finite, layer="head", says="relu")
def relu_on_signed_targets(fixed: bool) -> Program:
    return _regression(standardised(diabetes().targets), None if fixed else "relu", "adam")


@twins("loss_mismatch", layer="head", says="from_logits")
def logits_as_probabilities(fixed: bool) -> Program:
    task = digits()
    model = _model(task.inputs, m.dense(), 10)
    model.compile(optimizers.Adam(0.01), losses.SparseCategoricalCrossentropy(from_logits=fixed))
    return Program(model, task.inputs, task.targets, misses(task.targets))


@twins("loss_mismatch", stays_finite, says="remove the activation of 'head'")
def softmax_twice(fixed: bool) -> Program:
    task = digits()
    body = _model(task.inputs, m.dense(), 10, None if fixed else "softmax")
    model = keras.Sequential([body.input, *body.layers[1:], layers.Dropout(0.05), layers.Softmax()])
    model.compile("adam", SPARSE)
    return Program(model, task.inputs, task.targets, misses(task.targets))


@twins("loss_mismatch", stays_finite, layer="head", says="sigmoid")
def softmax_on_several_labels(fixed: bool) -> Program:
    task = digits()
    labels = np.stack([task.targets % 2, task.targets > 4, task.targets % 3 == 0], 1) * 1.0
    model = _model(task.inputs, m.dense(), 3, "sigmoid" if fixed else "softmax")
    model.compile("adam", "binary_crossentropy" if fixed else "categorical_crossentropy")
    return Program(model, task.inputs, labels, misses(labels))


@twins("loss_mismatch", stays_finite, says=r"\(y \+ 1\) / 2")
def signed_labels(fixed: bool) -> Program:
    task = tumours()
    model = _model(task.inputs, m.dense(), 1, "sigmoid")
    model.compile("adam", "binary_crossentropy")
    labels = task.targets * 1.0 if fixed else task.targets * 2.0 - 1
    return Program(model, task.inputs, labels, misses(task.targets))


@twins("loss_mismatch", says="same shape")
def column_minus_row(fixed: bool) -> Program:
    inputs, targets = diabetes().inputs, standardised(diabetes().targets)

    def loss(wanted: Any, given: Any) -> Any:
        return keras.ops.square((wanted if fixed else wanted[:, 0]) - given)

    model = _model(inputs, m.dense(), 1)
    model.compile("adam", loss)
    return Program(model, inputs, targets, squared(targets))


@twins("data_scale", says="standardise")
def raw_features(fixed: bool) -> Program:
    raw, labels = datasets.load_breast_cancer(return_X_y=True)
    inputs = standardised(raw) if fixed else raw.astype("float32")
    model = _model(inputs, m.dense(), 1, "sigmoid")
    model.compile("sgd", "binary_crossentropy")
    return Program(model, inputs, labels, misses(labels))


@twins("data_scale", says="255")
def raw_pixels(fixed: bool) -> Program:
    return _on_digits(m.convolutional(), optimizers.SGD(0.05, momentum=0.9), 1 if fixed else 255)


@twins("data_scale", says="twice")
def scaled_twice(fixed: bool) -> Program:
    return _on_digits(m.dense(), optimizers.SGD(0.05), 1 if fixed else 1 / 255)


@twins("data_scale", says="targets")
def prices(fixed: bool) -> Program:
    targets = diabetes(2000).targets
    return _regression(standardised(targets) if fixed else targets, None, "adam")


@twins("not_learning saturated exploding", says="initiali")
def weights_of_one(fixed: bool) -> Program:
    return _on_digits(m.dense(init=lambda: "he_normal" if fixed else "ones"), optimizers.SGD(0.05))


@twins("saturated exploding", says="initial weights")
def positive_weights(fixed: bool) -> Program:
    def init() -> Any:
        return "glorot_uniform" if fixed else initializers.RandomUniform(0, 1)

    return _on_digits(m.dense(2, "tanh", init=init), optimizers.SGD(0.05))


@twins("vanishing not_learning", says="frozen")
def frozen_at_random(fixed: bool) -> Program:
    body = m.convolutional(6, init=m.normal(0.02), batch_norm=True)
    program = _on_digits(body, optimizers.SGD(0.05), steps=200)
    for layer in program.model.layers[:-1]:
        layer.trainable = fixed
    if fixed:  # the statistics must catch up within so short a run
        for index in range(6):
            program.model.get_layer(f"norm{index}").momentum = 0.8
    program.model.compile(optimizers.SGD(0.05), SPARSE)
    return program


@twins("exploding", layer="rnn0", says="tanh")
def relu_in_lstm(fixed: bool) -> Program:
    inputs = digits().inputs.reshape(-1, 32, 2) * 4
    body = m.recurrent("LSTM", activation="tanh" if fixed else "relu")
    model = _model(inputs, body, 10, "softmax")
    model.compile(optimizers.SGD(0.1, momentum=0.9), SPARSE)
    return Program(model, inputs, digits().targets, misses(digits().targets))


@twins("update_ratio", says=LOWER)
def rate_kills_units(fixed: bool) -> Program:
    return _on_digits(m.dense(4), optimizers.Adam(1e-3 if fixed else 0.15))


@twins("update_ratio saturated", says=LOWER)
def transformer_rate(fixed: bool) -> Program:
    task = text()
    model = _model(task.inputs, m.attention(2, pre_norm=False), 29, "softmax")
    model.compile(optimizers.Adam(5e-3 if fixed else 0.1), SPARSE)

    def error(shares: Array) -> float:
        chosen = np.take_along_axis(shares, task.targets[:, None], 1)
        return float(-np.log(chosen).mean() / task.chance_loss)

    return Program(model, task.inputs, task.targets, error, steps=600)


@twins("update_ratio", says=RAISE)
def timid_rate(fixed: bool) -> Program:
    return _on_digits(m.dense(), optimizers.SGD(0.05 if fixed else 2e-4))


@twins("dead_units", layer="activation_1")
def mostly_dead(fixed: bool) -> Program:
    program = _on_digits(m.dense(), optimizers.SGD(0.02))
    program.model.get_layer("dense1").bias.assign(
        np.where(np.arange(48) < 2, 0, 0 if fixed else -4)
    )
    return program


@twins("loss_spike spike", jolts, begins=range(50, 51))
def garbage_labels(fixed: bool) -> Program:
    program = _on_digits(m.dense(), optimizers.Adam(0.01), steps=56, shuffle=False)
    labels = program.targets.copy()
    labels[1600:1632] = (labels[1600:1632] + (not fixed)) % 10
    return replace(program, targets=labels)


@twins("not_learning", says="labels")
def shuffled_apart(fixed: bool) -> Program:
    program = _on_digits(m.dense(), "adam")
    labels = program.targets if fixed else np.random.default_rng(0).permutation(program.targets)
    return replace(program, targets=labels)


@twins("not_learning", says="share to drop")
def keep_rate_as_drop_rate(fixed: bool) -> Program:
    body = m.dense(3, between=lambda: layers.Dropout(0.05 if fixed else 0.95))
    return _on_digits(body, "adam")


@twins("not_learning", stays_finite, says="regularis")
def heavy_penalty(fixed: bool) -> Program:
    penalty = keras.regularizers.L2(1e-4 if fixed else 1.0)
    first = layers.Dense(48, "relu", kernel_regularizer=penalty)
    return _on_digits(lambda x: first(layers.Flatten()(x)), optimizers.SGD(0.05))
