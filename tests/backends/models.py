"""Small real models, and the independent answers that recorded numbers are held against."""

import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

ROOT = Path(__file__).parents[2]
MLP_NAMES = ["a/kernel", "a/bias", "b/kernel", "b/bias", "c/kernel", "c/bias"]


def data(rows=96, shape=(6,)):
    random = np.random.default_rng(0)
    return (
        random.normal(size=(rows, *shape)).astype("float32"),
        random.normal(size=(rows, 1)).astype("float32"),
    )


def mlp(*middle):
    keras.utils.set_random_seed(0)
    first, second = layers.Dense(8, "tanh", name="a"), layers.Dense(8, "relu", name="b")
    return keras.Sequential([keras.Input((6,)), first, *middle, second, layers.Dense(1, name="c")])


def dataset(xy, batch=8):
    """Without autotuning, whose thread can miss its wake-up and stall an iterator for a minute."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(xy).batch(batch).with_options(options)


def fit(model, *callbacks, epochs=1, rows=96, xy=None, validation_data=None, **options):
    return model.fit(
        dataset(xy or data(rows, model.input_shape[1:])),
        epochs=epochs,
        verbose=0,
        shuffle=False,
        callbacks=list(callbacks),
        validation_data=validation_data and dataset(validation_data),
        **options,
    )


def compiled(optimizer=None, *middle, **options):
    model = mlp(*middle)
    model.compile(optimizer or keras.optimizers.Adam(0.01), "mse", **options)
    return model


def single(optimizer=None, *first, **options):
    """One kernel, for tests that are not about gradients. Each shape adds to the time to trace."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), *first, layers.Dense(1, use_bias=False, name="c")])
    model.compile(optimizer or keras.optimizers.Adam(0.01), "mse", **options)
    return model


class Saboteur(layers.Layer):
    """Adds a bias, whose gradient alone becomes `value` on the given batches."""

    def __init__(self, batches, value=np.nan):
        super().__init__(name="bad")
        self.batches, self.value = list(batches), value

    def build(self, shape):
        self.bias = self.add_weight(shape[-1:], "zeros", name="bias")
        self.seen = self.add_weight(
            (), "zeros", "int64", trainable=False, aggregation="only_first_replica"
        )

    def call(self, x, training=False):
        if not training:
            return x + self.bias
        now = tf.reduce_any(tf.equal(tf.convert_to_tensor(self.seen), self.batches))
        self.seen.assign_add(1)

        @tf.custom_gradient
        def sabotaged(bias):
            return bias, lambda g: tf.where(now, tf.cast(self.value, g.dtype), g)

        return x + sabotaged(tf.convert_to_tensor(self.bias))


class SpySGD(keras.optimizers.SGD):
    """Keeps every gradient that it is given, and every weight before its update."""

    def build(self, variables):
        super().build(variables)
        self.gradients = [self.add_variable((64, *v.shape), dtype=v.dtype) for v in variables]
        self.weights = [self.add_variable((64, *v.shape), dtype=v.dtype) for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        index, step = self._get_variable_index(variable), tf.cast(self.iterations, tf.int32)
        self.gradients[index].value.scatter_nd_update([[step]], [tf.convert_to_tensor(gradient)])
        self.weights[index].value.scatter_nd_update([[step]], [tf.convert_to_tensor(variable)])
        super().update_step(gradient, variable, learning_rate)

    def saw(self, variable):
        index = self._get_variable_index(variable)
        return tuple(
            kept[index].numpy().astype(np.float64) for kept in (self.gradients, self.weights)
        )


def norm(array):
    return float(np.sqrt(np.sum(np.square(np.asarray(array, np.float64)))))


def true_gradients(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.cast(model(x, training=True), y.dtype) - y))
    return loss, tape.gradient(loss, model.trainable_variables)


def make_step(model, optimizer, mode="function"):
    def step(x, y):
        loss, gradients = true_gradients(model, x, y)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    return step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")


def batches(count, shape=(6,)):
    x, y = data(8 * count, shape)
    return list(zip(np.split(x, count), np.split(y, count), strict=True))


def values(variables):
    return [variable.numpy() for variable in variables]


def assert_identical(actual, expected):
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to each array's largest element."""
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def python(code, *arguments, **options):
    """Start a fresh interpreter that can import these tests."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, err[-4000:]
    return out
