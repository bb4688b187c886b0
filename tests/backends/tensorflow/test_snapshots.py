"""Models with enough weights that the ones from before an update are kept only on detail steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradwatch as gw
from gradwatch.backends.tensorflow.inspection import latch
from gradwatch.backends.tensorflow.stats import sizes, totals
from tests.backends import models as m


def slim(*middle):
    """Few shapes, since each adds to the time that XLA takes to compile."""
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(256, "relu", use_bias=False, name=name) for name in "abc"]
    return keras.Sequential([keras.Input((256,)), *stack, *middle, layers.Dense(1, name="out")])


@pytest.fixture
def sampled(monkeypatch):
    """The three kernels of `slim` then count as large weights."""
    monkeypatch.setattr(sizes, "_MOST_KEPT_WHOLE", 100_000)


@pytest.mark.parametrize(
    ("xla", "way"),
    [(False, "whole"), (True, "whole"), (False, "sampled"), (True, "sampled"), (True, "large")],
)
def test_details_agree_with_numpy_on_due_steps_and_on_a_failure(
    tmp_path, monkeypatch, request, xla, way
):
    if way != "whole":
        request.getfixturevalue("sampled")
    if way == "large":
        monkeypatch.setattr(sizes, "_MODEST", 0)
        monkeypatch.setattr(totals, "_LONG_ROW", 0)
    model, spy = slim(m.Saboteur([7])), m.SpySGD(0.05)
    model.compile(spy, "mse", jit_compile=xla)
    m.fit(model, gw.GradWatch(tmp_path, detail_every=5, verbose=False), rows=64)

    run = gw.open_run(tmp_path)
    assert not run.stats().query("not detail").estimated.any()
    for name in ("a/kernel", "c/kernel", "out/kernel"):
        layer, _, leaf = name.partition("/")
        variable = getattr(model.get_layer(layer), leaf)
        gradients, before = spy.saw(variable)
        after = [*before[1:8], variable.numpy()]
        stats = run.stats(name).query("detail")
        assert stats.step.tolist() == [0, 5, 7]
        estimated = way != "whole" and name != "out/kernel"
        assert stats.estimated.tolist() == [estimated] * 3
        for row in stats.itertuples():
            g, w = gradients[row.step], before[row.step]
            expected = {
                "norm": m.norm(g),
                "mean_abs": np.abs(g).mean(),
                "max_abs": np.abs(g).max(),
                "zero_fraction": np.mean(g == 0),
            }
            of_weight = {"weight_norm": m.norm(w), "weight_mean_abs": np.abs(w).mean()}
            of_update = {"update_norm": m.norm(after[row.step] - w)}
            rough = 0.05 if estimated else 1e-5
            for values, error in (
                (expected, 1e-5),
                (of_weight, rough if way == "large" and row.step == 7 else 1e-5),
                (of_update, rough),
            ):
                actual = {column: getattr(row, column) for column in values}
                assert actual == pytest.approx(values, rel=error, abs=0)


@pytest.mark.parametrize("mode", ["function", "xla"])
def test_failures_are_counted_in_a_long_gradient(tmp_path, mode):
    size = 1_100_001
    gradient = np.ones(size, "float32")
    gradient[[0, 40_000, -1]], gradient[5:12], gradient[100:1100] = np.nan, -np.inf, 0
    variable, optimizer = tf.Variable(np.ones_like(gradient)), keras.optimizers.SGD()
    step = tf.function(lambda g: optimizer.apply([g], [variable]), jit_compile=mode == "xla")
    with gw.watch(tmp_path, optimizer, verbose=False):
        step(gradient)
    row = gw.open_run(tmp_path).stats().iloc[0]
    assert (row.nan_count, row.inf_count) == (3, 7)
    assert row.zero_fraction == pytest.approx(1000 / size, rel=1e-6)
    assert row.weight_norm == pytest.approx(size**0.5)
    assert row.estimated


def test_graph_mode_measures_large_and_small_weights(tmp_path, sampled):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weights = [tf.Variable(tf.ones([size])) for size in (160_000, 4)]
        optimizer = gw.apply_grad_processors(tf.compat.v1.train.GradientDescentOptimizer(0.5), [])
        train_op = optimizer.minimize(tf.add_n(list(map(tf.nn.l2_loss, weights))))
        session.run(tf.compat.v1.global_variables_initializer())
        with gw.watch(tmp_path, optimizer, session=session, verbose=False):
            session.run(train_op)
    stats = gw.open_run(tmp_path).stats()
    assert stats.estimated.tolist() == [True, False]
    np.testing.assert_allclose(stats[["weight_norm", "update_norm"]], [[400, 200], [2, 1]], 1e-5)


OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(0.01, epsilon=1e-2, weight_decay=0.1, use_ema=True),
    "own clip": lambda: keras.optimizers.SGD(0.05, global_clipnorm=0.1),
    "accumulation": lambda: keras.optimizers.SGD(0.05, gradient_accumulation_steps=2),
    "loss scaler": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05)),
}


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_is_as_without_gradwatch(tmp_path, make, xla, sampled):
    def train(*callbacks):
        model = slim()
        model.compile(make(), "mse", jit_compile=xla, steps_per_execution=2)
        m.fit(model, *callbacks, rows=48)
        return m.values(model.weights)

    same = m.assert_close if xla else m.assert_identical
    same(train(gw.GradWatch(tmp_path, detail_every=2)), train())


def test_a_skipped_step_moves_nothing_under_xla(tmp_path):
    model = slim(m.Saboteur([3]))
    model.compile(keras.optimizers.Adam(), "mse", jit_compile=True)
    chain = [gw.CheckGradient("skip"), gw.GlobalNormClip(1)]
    m.fit(model, gw.GradWatch(tmp_path, processors=chain, verbose=False), rows=32)
    first, skipped = gw.open_run(tmp_path).stats("b/kernel").query("detail").itertuples()
    assert (skipped.step, skipped.update_norm) == (3, 0)
    assert skipped.weight_norm == pytest.approx(m.norm(model.get_layer("b").kernel), rel=1e-6)
    assert first.update_norm > 0


def program(folder, model, **options):
    """The lines of a usual recorded step, as XLA has optimized it."""
    (batch,), optimizer = m.batches(1, model.input_shape[1:]), keras.optimizers.SGD()
    step = m.make_step(model, optimizer, "xla")
    with gw.watch(folder, optimizer, model=model, probe_every=None, **options) as watcher:
        watcher.wrap(step)(*batch)
        text = step.experimental_get_compiler_ir(*batch)("optimized_hlo")
    return text[text.index("ENTRY") :].splitlines()


def branches(lines):
    return sum(" conditional(" in line or " while(" in line for line in lines)


def test_xla_copies_no_large_weight_and_branches_once_on_each_side_of_the_update(
    tmp_path, monkeypatch, sampled
):
    monkeypatch.setattr(latch, "MOST_KEPT_UNDER_XLA", 0)
    usual = program(tmp_path, slim())
    of_kernels = [line for line in usual if "= f32[256,256]" in line]
    assert of_kernels
    assert not [line for line in of_kernels if " copy(" in line]
    assert branches(usual) == 2


def test_xla_has_no_branch_for_a_small_model(tmp_path):
    assert branches(program(tmp_path, m.single())) == 0


def test_xla_has_no_branch_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwatch.backends.tensorflow.internals.has_gpu", lambda: True)
    assert branches(program(tmp_path, slim(), replay=False)) == 0
