"""What a replay leaves behind and tells, and where it must say that it does not know."""

import pickle
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradwatch as gw
from gradwatch.backends.tensorflow.inspection import backlog, blame, latch, replay
from tests.backends import models as m
from tests.backends.tensorflow.inspection.answers import (
    AT,
    ROW,
    STEP,
    Gain,
    assert_born,
    failures,
    positive,
    spoilt,
    stack,
)

pytestmark = pytest.mark.filterwarnings("ignore:A non-finite step left")


class Root(layers.Layer):
    def call(self, x):
        return tf.sqrt(x)  # the root


def rooted(**options):
    return stack(Gain(), Root(name="root"), **options)


def test_the_first_line_the_error_and_the_batch(tmp_path, capsys):
    callback = gw.GradWatch(tmp_path, processors=[gw.CheckGradient()], save_batch=True)
    x, y = spoilt(-1)
    with pytest.raises(gw.NonFiniteGradientError) as caught:
        m.fit(rooted(), callback, xy=(x, y))
    origin = assert_born(tmp_path, "forward", "root", "the root")
    sentence = (
        f"Step 3: square root of a negative number in layer root (test_replay.py:{origin.line}), "
        "in row 5 of the batch."
    )
    assert capsys.readouterr().out.startswith(f"gradwatch: {sentence}")
    assert str(caught.value).startswith(sentence)
    assert failures(tmp_path)[0].message.startswith(sentence)
    assert pickle.loads(pickle.dumps(caught.value)).origin == origin
    batch = [part[8 * STEP : 8 * STEP + 8] for part in (x, y)]
    m.assert_identical(callback.failed_batch, batch)
    with np.load(tmp_path / "failed-batch-3.npz", allow_pickle=False) as saved:
        m.assert_identical(list(saved.values()), batch)


@pytest.mark.parametrize("signs", [[1, 1], [1, -1]])
def test_the_first_of_several_overflows(tmp_path, signs):
    def dense(name, kernel):
        return layers.Dense(2, kernel_initializer=keras.initializers.Constant(kernel), name=name)

    first, second = dense("first", [[1e4, 1]] * 6), dense("second", np.outer(signs, [1e4, 1e4]))
    m.fit(
        stack(first, second, optimizer=keras.optimizers.SGD(0.0)),
        gw.GradWatch(tmp_path),
        xy=spoilt(1e35),
    )
    assert assert_born(tmp_path, "forward", "first", says="overflowed").overflowed


def test_no_value_of_the_batch_is_written_unless_asked_for(tmp_path):
    m.fit(rooted(), gw.GradWatch(tmp_path), xy=spoilt(-1))
    assert ["tfevents" in path.name for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("xla", [False, True])
def test_replays_and_probes_change_nothing(tmp_path, xla):
    def train(**options):
        keras.utils.set_random_seed(0)
        noise = [layers.Dropout(0.3), layers.BatchNormalization(), layers.GaussianNoise(0.1)]
        optimizer = keras.optimizers.Adam(0.01)
        model = stack(Gain(), m.Saboteur([2, 7]), *noise, optimizer=optimizer, jit_compile=xla)
        check = gw.CheckGradient("skip")
        m.fit(model, gw.GradWatch(tmp_path / str(len(options)), processors=[check], **options))
        states = [[random.random()], [np.random.random()], tf.random.uniform([1]).numpy()]
        return [*m.values([*model.variables, *optimizer.variables]), *states]

    m.assert_identical(train(probe_every=1), train(probe_every=None, replay=False))
    assert failures(tmp_path / "1")[0].origin.where == "backward"
    assert failures(tmp_path / "2")[0].origin is None
    assert gw.open_run(tmp_path / "1").activations()["step"].nunique() >= 10


def test_a_failure_that_does_not_come_again_is_not_guessed_at(tmp_path):
    calls = iter(range(100))

    class Fickle(layers.Layer):
        def call(self, x):
            def factor():
                return np.float32(np.nan if next(calls) == STEP else 1)

            return x * tf.reshape(tf.numpy_function(factor, [], tf.float32), [])

        def compute_output_shape(self, shape):
            return shape

    m.fit(stack(Gain(), Fickle()), gw.GradWatch(tmp_path), xy=positive())
    assert_born(tmp_path, "unknown", rows=[], says="came out finite")


@pytest.mark.parametrize(
    ("module", "limit", "says"),
    [
        (replay, "SECONDS", "takes too long"),
        (blame, "MOST_BYTES", "too much memory"),
        (latch, "_MOST_KEPT", "could not be kept"),
    ],
)
def test_beyond_a_limit_it_says_which(tmp_path, monkeypatch, module, limit, says):
    monkeypatch.setattr(module, limit, 0)
    m.fit(rooted(), gw.GradWatch(tmp_path), xy=spoilt(-1))
    assert_born(tmp_path, "unknown", rows=[], says=says)
    assert len(gw.open_run(tmp_path).steps()) == 6


def test_the_overflows_of_a_loss_scaler_start_no_replay(tmp_path):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3), 2.0**18)
    callback = gw.GradWatch(tmp_path)
    m.fit(stack(Gain(dtype="mixed_float16"), optimizer=optimizer), callback, xy=positive(steps=12))
    assert gw.open_run(tmp_path).steps()["outcome"][[0, 11]].tolist() == ["overflow", "applied"]
    assert callback.failed_batch is None
    assert not failures(tmp_path)


def test_a_label_out_of_range_under_xla(tmp_path):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(3, "softmax", name="head")])
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=True)
    labels = np.arange(48) % 3
    labels[AT] = 3
    m.fit(model, gw.GradWatch(tmp_path), xy=(positive()[0], labels))
    assert_born(tmp_path, "targets", says="outside 0 to 2")


def test_a_mask_after_the_square_does_not_guard_missing_targets(tmp_path):
    def loss(targets, outputs):
        return tf.where(tf.math.is_nan(targets), 0.0, tf.square(outputs - targets))

    x, y = positive()
    y[AT] = np.nan
    m.fit(stack(loss=loss), gw.GradWatch(tmp_path), xy=(x, y))
    assert "not its gradient" in assert_born(tmp_path, "targets").advice


@pytest.mark.parametrize(("steps", "every"), [(6, 6), (80, 2)], ids=["once", "to the end"])
def test_a_row_that_is_all_padding_in_float16(tmp_path, steps, every):
    class Attend(layers.Layer):
        def call(self, x):
            padding = tf.cast(x == 0, x.dtype)
            return tf.nn.softmax(x - 20 + padding * -65504.0)  # the mask

    half = {"dtype": "mixed_float16"}
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3), 2.0**8)
    model = stack(Gain(**half), Attend(name="attend", **half), optimizer=optimizer)
    x, y = positive(steps=steps)
    x[AT :: 8 * every] = 0
    m.fit(model, gw.GradWatch(tmp_path), xy=(x, y))
    assert_born(tmp_path, "forward", "attend", "the mask", says="-Inf throughout")
    [finding] = gw.diagnose(gw.open_run(tmp_path))
    assert ("the loss scale is under 1" in finding.message) == (steps == 80)


def test_a_published_architecture(tmp_path):
    keras.utils.set_random_seed(0)
    body = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=False, weights=None)
    model = stack(Root(name="root"), body, layers.Flatten(), shape=(32, 32, 3))
    m.fit(model, gw.GradWatch(tmp_path), xy=spoilt(-1, (32, 32, 3)))
    assert_born(tmp_path, "forward", "root", "the root")
    probed = set(gw.open_run(tmp_path).activations()["layer"])
    assert probed >= {f"{body.name}/{layer.name}" for layer in body.layers[1:]}


def loop(model, optimizer, watcher, wrap=True):
    step = m.make_step(model, optimizer)
    step = watcher.wrap(step) if wrap else step
    for x, y in m.dataset(spoilt(-1)):
        watcher.step(loss=step(x, y))


def test_a_loop_that_is_not_wrapped_is_told_the_line_to_add(tmp_path):
    model, optimizer = rooted(), keras.optimizers.SGD()
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        loop(model, optimizer, watcher, wrap=False)
    [finding] = failures(tmp_path)
    assert finding.origin is None
    assert "watcher.wrap(train_step)" in finding.advice


@pytest.mark.parametrize("room", [1, 10_000])
def test_a_wrapped_loop_keeps_the_arguments_of_its_step(tmp_path, monkeypatch, room):
    monkeypatch.setattr(backlog, "_MOST_BYTES", room)
    model, optimizer = rooted(), keras.optimizers.SGD()
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        loop(model, optimizer, watcher)
    assert np.flatnonzero(watcher.failed_batch[0][:, 0] < 0).tolist() == [ROW]


def test_a_loop_that_fills_one_array_again_and_has_bfloat16_targets(tmp_path):
    model, optimizer, buffer = rooted(), keras.optimizers.SGD(), np.empty((8, 6), "float32")
    plain = m.make_step(model, optimizer)
    with gw.watch(tmp_path, optimizer, model=model, save_batch=True) as watcher:
        step = watcher.wrap(lambda x, y: plain(x, tf.cast(y, tf.float32)))
        for x, _ in m.dataset(spoilt(-1)):
            buffer[:] = x
            watcher.step(loss=step(buffer, tf.ones([8, 1], tf.bfloat16)))
    assert_born(tmp_path, "forward", "root", "the root")
    with np.load(tmp_path / "failed-batch-3.npz") as saved:
        assert np.flatnonzero(saved["arr_0"][:, 0] < 0).tolist() == [ROW]
        assert saved["arr_1"].tolist() == [[1.0]] * 8


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("first", ["critic", "maker"])
def test_of_two_watchers_only_the_one_whose_model_failed_has_an_error(tmp_path, first, joint):
    """Only the critic's step sees `x`, and only the maker's `z`. Each runs both models."""
    models = {"critic": stack(Gain()), "maker": stack(Gain())}
    optimizers = {name: keras.optimizers.SGD(1e-3) for name in models}

    def train(name, data):
        with tf.GradientTape() as tape:
            scale = tf.sqrt(data)  # the shared root
            loss = tf.reduce_mean(models["critic"](scale * models["maker"](scale)))
        optimizers[name].apply(tape.gradient(loss, models[name].weights), models[name].weights)
        return loss

    with (
        gw.watch(tmp_path / "critic", optimizers["critic"], model=models["critic"]) as one,
        gw.watch(tmp_path / "maker", optimizers["maker"], model=models["maker"]) as two,
    ):
        critic = one.wrap(tf.function(lambda x: train("critic", x)))
        maker = two.wrap(tf.function(lambda z: train("maker", z)))
        both = two.wrap(one.wrap(tf.function(lambda x, z: (train("critic", x), train("maker", z)))))
        data = [spoilt(-1 if name == first else 1)[0] for name in models]
        for x, z in m.dataset(tuple(data)):
            losses = both(x, z) if joint else (critic(x), maker(z))
            one.step(loss=losses[0])
            two.step(loss=losses[1])
    [other] = set(models) - {first}
    assert_born(tmp_path / first, "forward", None, "the shared root")
    assert [f.severity for f in gw.diagnose(gw.open_run(tmp_path / other))] == ["info"]
