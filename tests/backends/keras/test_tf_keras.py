"""Keras 2, as the `tf_keras` package."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradwatch as gw
from tests.backends import models as m

OPTIMIZERS = {"new": tf_keras.optimizers.SGD, "legacy": tf_keras.optimizers.legacy.SGD}


def build(optimizer, dtype=None, **options):
    stack = [(8, "tanh", "a"), (8, "relu", "b"), (1, None, "c")]
    dense = [tf_keras.layers.Dense(n, f, name=name, dtype=dtype) for n, f, name in stack]
    model = tf_keras.Sequential([tf_keras.Input((6,)), *dense])
    model.set_weights(m.mlp().get_weights())
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.parametrize("family", OPTIMIZERS)
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"steps_per_execution": 5}], ids=str
)
def test_fit_agrees_with_keras_3(tmp_path, family, options):
    def chain():
        return [gw.CheckGradient(), gw.ScaleGradient((".*/bias", 2), False), gw.SummaryGradient()]

    rate = tf_keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    model = build(OPTIMIZERS[family](rate, global_clipnorm=0.5), **options)
    board = tf_keras.callbacks.TensorBoard(tmp_path / "board")
    m.fit(model, gw.GradWatch(tmp_path / "old", processors=chain()), board)

    twin, losses, norms = m.mlp(), [], []
    for step, batch in enumerate(m.batches(12)):
        loss, gradients = m.true_gradients(twin, *batch)
        losses.append(loss)
        norms += map(m.norm, gradients)
        scaled = [g * (1 + index % 2) for index, g in enumerate(gradients)]
        for weight, g in zip(twin.weights, tf.clip_by_global_norm(scaled, 0.5)[0], strict=True):
            weight.assign_sub(0.1 * 0.9**step * g)
    m.assert_close(model.get_weights(), twin.get_weights())
    run = gw.open_run(tmp_path / "old")
    assert run.variables().variable.tolist() == m.MLP_NAMES
    assert run.rules().processor.iloc[-1] == "global_clipnorm"
    np.testing.assert_allclose(run.stats().norm, norms, rtol=1e-4)
    np.testing.assert_allclose(run.steps().loss, losses, rtol=1e-5)
    np.testing.assert_allclose(run.steps().learning_rate, 0.1 * 0.9 ** np.arange(12), rtol=1e-5)
    assert run.steps().batch.tolist() == list(range(12))


@pytest.mark.parametrize("family", OPTIMIZERS)
def test_overflow_under_its_loss_scaler(tmp_path, family):
    def train(*callbacks):
        scaler = tf_keras.mixed_precision.LossScaleOptimizer(
            OPTIMIZERS[family](0.05), initial_scale=2**19
        )
        model = build(scaler, tf_keras.mixed_precision.Policy("mixed_float16"))
        m.fit(model, *callbacks)
        return model.get_weights()

    chain = [gw.ValueClip(-1e4, 1e4), gw.CheckGradient()]
    m.assert_identical(train(gw.GradWatch(tmp_path, processors=chain)), train())
    steps = gw.open_run(tmp_path).steps()
    assert steps.outcome[0] == "overflow"
    assert (steps.outcome == "applied").tolist() == steps.finite.tolist()
    assert 0 < steps.global_norm.dropna().iloc[-1] < 100
    assert steps.loss_scale[:2].tolist() == [2**19, 2**18]


def test_a_v1_optimizer_in_eager_mode(tmp_path):
    variable = tf.Variable([0.0, 0.0], name="w")
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.5)
    with gw.watch(tmp_path, gw.apply_grad_processors(optimizer, [gw.NormClip(1)])):
        optimizer.apply_gradients([(tf.constant([3.0, 4.0]), variable)])
    np.testing.assert_allclose(variable.numpy(), [-0.3, -0.4])
    steps = gw.open_run(tmp_path).steps()
    assert steps[["global_norm", "learning_rate"]].values.tolist() == [[5, 0.5]]


@pytest.mark.parametrize("family", OPTIMIZERS)
def test_a_spike_is_skipped(family):
    def train(sizes):
        weight, optimizer = tf.Variable([1.0, 2.0]), OPTIMIZERS[family](0.1, momentum=0.9)
        gw.apply_grad_processors(optimizer, [gw.SkipSpikes()])

        @tf.function
        def step(size):
            optimizer.apply_gradients([(size * weight, weight)])

        for size in sizes:
            step(tf.constant(size))
        return m.values([weight, optimizer.iterations])

    m.assert_identical(train([1.0] * 6 + [1e3, 1.0]), train([1.0] * 7))
