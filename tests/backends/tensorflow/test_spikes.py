"""`SkipSpikes`, against a twin that never saw the bad batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradwatch as gw
from tests.backends import models as m

BAD = 12


def spoiled(count=16):
    x, y = m.data(8 * count)
    y[8 * BAD : 8 * BAD + 8] = 1e3
    return x, y


def without(xy, *batches):
    kept = np.repeat(~np.isin(np.arange(len(xy[0]) // 8), batches), 8)
    return tuple(part[kept] for part in xy)


def state(model):
    return m.values([*model.weights, *model.optimizer.variables])


def adam(**options):
    return keras.optimizers.AdamW(0.01, **options)


def skipped(folder):
    steps = gw.open_run(folder).steps()
    return steps.step[steps.outcome == "skipped"].tolist()


# The optimizer, the options of `compile`, and the batches that are lost with the last of them.
CASES = {
    "eager": (adam, {"run_eagerly": True}, [BAD]),
    "XLA": (lambda: adam(use_ema=True), {"jit_compile": True}, [BAD]),
    "loss scaler": (lambda: keras.optimizers.LossScaleOptimizer(adam()), {}, [BAD]),
    "own accumulation": (lambda: adam(gradient_accumulation_steps=2), {}, [BAD, BAD + 1]),
    "before a total": (lambda: gw.AccumGradOptimizer(adam(), 3), {}, [BAD]),
}


@pytest.mark.parametrize(("make", "options", "lost"), CASES.values(), ids=CASES)
def test_training_is_as_if_the_bad_batch_were_not_there(tmp_path, make, options, lost):
    model, twin = (m.single(make(), **options) for _ in range(2))
    chain = [gw.CheckGradient("skip"), gw.SkipSpikes()]
    m.fit(model, gw.GradWatch(tmp_path, processors=chain, probe_every=None), xy=spoiled())
    m.fit(twin, xy=without(spoiled(), *lost))
    m.assert_close(state(model), state(twin))
    assert skipped(tmp_path) == lost[-1:]


def test_a_total_with_a_spike_is_dropped_with_no_watcher():
    def accumulating(*chain):
        return m.single(gw.AccumGradOptimizer(gw.apply_grad_processors(adam(), chain), 2))

    model, twin = accumulating(gw.SkipSpikes()), accumulating()
    m.fit(model, xy=spoiled())
    m.fit(twin, xy=without(spoiled(), BAD, BAD + 1))
    m.assert_close(state(model), state(twin))


def test_a_lasting_level_is_accepted_even_beyond_float32(tmp_path):
    variable = tf.Variable(np.zeros(4))
    chain = [gw.SkipSpikes(max_consecutive=2)]
    optimizer = gw.apply_grad_processors(keras.optimizers.SGD(0.0), chain)
    with gw.watch(tmp_path, optimizer, verbose=False):
        for size in [1.0] * 6 + [1e100] * 4:
            optimizer.apply([tf.constant(np.full(4, size))], [variable])
    assert skipped(tmp_path) == [6, 7]


def test_graph_mode(tmp_path):
    def train(sizes, folder):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            size = tf.compat.v1.placeholder(tf.float32, [])
            weight = tf.compat.v1.get_variable("w", initializer=[1.0, 2.0])
            tf.compat.v1.get_variable("unused", initializer=0.0)
            optimizer = tf.compat.v1.train.AdamOptimizer(0.1)
            gw.apply_grad_processors(optimizer, [gw.SkipSpikes()])
            train_op = optimizer.minimize(1e-4 * size * tf.reduce_sum(weight**2))
            session.run(tf.compat.v1.global_variables_initializer())
            with gw.watch(folder, optimizer, session=session):
                for value in sizes:
                    session.run(train_op, {size: value})
            return session.run(tf.compat.v1.global_variables())

    found = train([1] * 6 + [1e3, 1], tmp_path / "spike")
    m.assert_identical(found, train([1] * 7, tmp_path / "twin"))
    assert skipped(tmp_path / "spike") == [6]
