"""Probes, against the same layers run in NumPy, and the mistakes that they prove."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradwatch as gw
from gradwatch.backends.tensorflow.inspection import activations
from gradwatch.backends.tensorflow.inspection.probing import Prober
from gradwatch.backends.tensorflow.step.step import Step
from tests.backends import models as m
from tests.backends.tensorflow.inspection.answers import Gain, positive, stack


def first_finding(folder):
    return gw.diagnose(gw.open_run(folder))[0]


@pytest.mark.parametrize("mode", ["function", "xla", "eager", "loop"])
def test_the_first_probe_is_of_the_first_batch_and_the_initial_weights(tmp_path, monkeypatch, mode):
    if mode in ("xla", "eager"):  # as a large output is
        monkeypatch.setattr(activations, "_MOST_ON_HOST", 0)
    optimizer = keras.optimizers.SGD(0.1)
    model = m.compiled(optimizer, jit_compile=mode == "xla", run_eagerly=mode == "eager")
    model.get_layer("a").bias.assign([9, -9, 0, 0, 0, 0, 0, 0])
    model.get_layer("b").bias.assign([-9, -9, -9, 0, 0, 0, 0, 9])
    w, (x, _) = m.values(model.weights), m.batches(12)[0]
    a = np.tanh(x @ w[0] + w[1])
    b = np.maximum(a @ w[2] + w[3], 0)
    outputs = [a, b, b @ w[4] + w[5]]
    if mode == "loop":
        with gw.watch(tmp_path, optimizer, model=model, probe_every=5) as watcher:
            step = watcher.wrap(m.make_step(model, optimizer))
            for batch in m.batches(12):
                watcher.step(loss=step(*batch))
    else:
        m.fit(model, gw.GradWatch(tmp_path, probe_every=5))
    run = gw.open_run(tmp_path)
    assert run.activations("a")["step"].tolist() == [0, 5, 10, 11]
    table = run.activations(steps=range(1))
    assert table["layer"].tolist() == ["a", "b", "c"]
    expected = {
        "rms": [np.sqrt(np.mean(o**2)) for o in outputs],
        "max_abs": [np.abs(o).max() for o in outputs],
        "mean": [o.mean() for o in outputs],
        "zero_fraction": [(o == 0).mean() for o in outputs],
        "dead_fraction": [(o == 0).all(axis=0).mean() for o in outputs],
        "saturated_fraction": [0.25, 0, 0],
    }
    for column, values in expected.items():
        np.testing.assert_allclose(table[column], values, rtol=1e-4, err_msg=column)


def unbuilt(deviation=0.3):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            kernel = keras.initializers.RandomNormal(0, deviation, seed=0)
            self.hidden = [layers.Dense(16, "relu", kernel_initializer=kernel) for _ in range(3)]
            self.head = layers.Dense(1, kernel_initializer=kernel)

        def call(self, x):
            for layer in self.hidden:
                x = layer(x)
            return self.head(x)

    return Net()


@pytest.mark.parametrize("xla", [False, True])
def test_the_first_probe_of_a_model_that_fit_builds_is_of_its_initial_weights(tmp_path, xla):
    model, (x, y) = unbuilt(), m.data()
    model.compile("sgd", "mse", jit_compile=xla)
    m.fit(model, gw.GradWatch(tmp_path), xy=(x, 1e4 * y + 1e5))
    probed = gw.open_run(tmp_path).activations(model.head.name, steps=range(1))
    assert probed["max_abs"].item() == pytest.approx(np.abs(unbuilt()(x[:8])).max(), rel=1e-4)
    assert first_finding(tmp_path).kind == "data_scale"


@pytest.mark.parametrize(("deviation", "rate", "shift"), [(0.3, 0.01, 1e5), (9, 1e-20, 0)])
def test_a_late_probe_blames_the_initial_weights_only_if_it_saw_them(
    tmp_path, deviation, rate, shift
):
    model, optimizer = unbuilt(deviation), keras.optimizers.SGD(rate)
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        step = watcher.wrap(m.make_step(model, optimizer))
        for x, y in m.batches(12):
            watcher.step(loss=step(x, y + shift))
    messages = [finding.message for finding in gw.diagnose(gw.open_run(tmp_path))]
    assert any("initial weights" in message for message in messages) == (deviation == 9)


def test_large_targets_are_not_blamed_for_a_head_that_was_born_dead(tmp_path):
    dead = {"bias_initializer": keras.initializers.Constant(-10), "name": "head"}
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1, "relu", **dead)])
    model.compile("adam", "mse")
    x, y = positive(steps=320)
    model.fit(x, 500 + 50 * y, callbacks=[gw.GradWatch(tmp_path)], verbose=0)
    finding = first_finding(tmp_path)
    assert (finding.kind, finding.layers[0]) == ("dead_units", "head")
    assert "ReLU on the output" in finding.advice


def test_a_stall_of_unknown_cause_comes_after_a_warning_that_names_something(tmp_path):
    x, y = positive(steps=120)
    x[8 * 70] *= 300
    model = stack(optimizer=keras.optimizers.Adam(0.01))
    m.fit(model, gw.GradWatch(tmp_path), xy=(x, y))
    kinds = [f.kind for f in gw.diagnose(gw.open_run(tmp_path)) if f.at_least("warning")]
    assert (kinds[0], kinds[-1]) == ("spike", "not_learning")


def test_data_of_another_structure_in_between_leaves_no_stale_batch(tmp_path):
    model, (x, y) = m.single(keras.optimizers.SGD(0.0)), m.data(8)
    for name, xy in {"a": (x, y), "b": (2 * x, y, np.ones(8)), "c": (3 * x, y)}.items():
        m.fit(model, gw.GradWatch(tmp_path / name), xy=xy)
        probed = gw.open_run(tmp_path / name).activations("c")["max_abs"].item()
        assert probed == pytest.approx(np.abs(model(xy[0])).max(), rel=1e-4)


def test_a_user_who_has_replaced_the_call_of_losses_keeps_theirs(tmp_path, monkeypatch):
    def doubled(self, *arguments, original=keras.Loss.__call__):
        return 2 * original(self, *arguments)

    monkeypatch.setattr(keras.Loss, "__call__", doubled)
    plain, watched = m.single(run_eagerly=True), m.single(run_eagerly=True)
    expected = m.fit(plain, rows=8).history
    assert m.fit(watched, gw.GradWatch(tmp_path), rows=8).history == expected
    assert keras.Loss.__call__ is doubled


def test_a_trace_that_only_makes_the_optimizers_variables_is_not_measured(tmp_path, monkeypatch):
    traces, run = [], Step.run
    monkeypatch.setattr(Step, "run", lambda step: traces.append(step) or run(step))
    m.fit(m.single(keras.optimizers.Adam()), gw.GradWatch(tmp_path))
    assert (len(traces), len(gw.open_run(tmp_path).steps())) == (1, 12)


def test_probes_can_be_turned_off(tmp_path):
    m.fit(m.single(), gw.GradWatch(tmp_path, probe_every=None))
    table = gw.open_run(tmp_path).activations()
    assert table.empty
    assert list(table)[:3] == ["step", "layer", "rms"]


def test_a_probe_that_fails_warns_once_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(Prober, "probe", lambda *arguments: 1 / 0)
    with pytest.warns(gw.GradWatchWarning, match="could not probe") as caught:
        m.fit(m.single(), gw.GradWatch(tmp_path, probe_every=2))
    assert sum(w.category is gw.GradWatchWarning for w in caught) == 1
    assert len(gw.open_run(tmp_path).steps()) == 12


def test_the_logits_of_keras_attention(tmp_path):
    tokens = keras.Input((4, 3))
    attention = layers.MultiHeadAttention(2, 5, use_bias=False, name="attention")
    model = keras.Model(tokens, layers.Dense(1)(layers.Flatten()(attention(tokens, tokens))))
    model.compile("sgd", "mse")
    x = m.data(96, (4, 3))[0][:8]
    query, key = (np.einsum("btd,dhk->bhtk", x, w) for w in m.values(attention.weights[:2]))
    m.fit(model, gw.GradWatch(tmp_path))
    logged = gw.open_run(tmp_path).activations("attention", steps=range(1))["max_logit"].item()
    assert logged == pytest.approx((query @ key.swapaxes(2, 3)).max() / 5**0.5, rel=1e-4)


def test_a_proven_mistake_is_printed_after_the_first_step(tmp_path, capsys):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1, "softmax", name="head")])
    model.compile("sgd", "mse")
    printed = []
    listen = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: printed.append(capsys.readouterr().out)
    )
    with pytest.warns(UserWarning, match="softmax"):
        m.fit(model, gw.GradWatch(tmp_path), listen)
    assert "Softmax over the one unit of 'head' is always 1." in "".join(printed[:2])
    finding = first_finding(tmp_path)
    assert (finding.kind, finding.layers) == ("loss_mismatch", ["head"])


@pytest.mark.parametrize("scales", [False, True])
def test_a_step_that_forgets_to_scale_its_loss(tmp_path, scales):
    class Net(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
                target = self.optimizer.scale_loss(loss) if scales else loss
            self.optimizer.apply(tape.gradient(target, self.weights), self.weights)
            return {"loss": loss}

    model = Net(m.mlp().layers)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05)), "mse")
    m.fit(model, gw.GradWatch(tmp_path), xy=m.data(), epochs=2)
    findings = gw.diagnose(gw.open_run(tmp_path))
    assert [f.kind for f in findings] == ["loss_scale"] * (not scales)


def test_a_loss_below_0_from_masks_of_255_is_one_finding(tmp_path):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1, "sigmoid", name="head")])
    model.compile(keras.optimizers.Adam(0.1), "binary_crossentropy")
    model.get_layer("head").bias.assign([5])
    x, _ = positive(steps=80)
    m.fit(model, gw.GradWatch(tmp_path), xy=(x, 255.0 * (x[:, :1] > 1)))
    [finding] = gw.diagnose(gw.open_run(tmp_path))
    assert (finding.kind, finding.advice) == ("loss_mismatch", "Divide the targets by 255.")


def test_a_refusal_for_lack_of_gradients_leaves_a_run_that_names_the_op(tmp_path):
    def loss(targets, outputs):
        return tf.square(targets - tf.round(outputs))

    with pytest.raises(ValueError, match="No gradients provided"):
        m.fit(stack(loss=loss), gw.GradWatch(tmp_path), xy=positive())
    finding = first_finding(tmp_path)
    assert (finding.kind, finding.severity, finding.origin.op) == ("no_gradient", "error", "Round")
    assert finding.origin.source == "return tf.square(targets - tf.round(outputs))"


def test_a_layer_that_cuts_some_gradients_is_named(tmp_path):
    model = stack(Gain(name="gain"), layers.Lambda(tf.stop_gradient, name="stop"))
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        m.fit(model, gw.GradWatch(tmp_path), xy=positive())
    finding = first_finding(tmp_path)
    assert (finding.kind, finding.variables) == ("no_gradient", ["gain/gain"])
    assert (finding.layers[0], finding.origin.op) == ("stop", "StopGradient")
