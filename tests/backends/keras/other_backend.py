"""Trains on the backend that KERAS_BACKEND names, with no other framework to be had."""

import os
import sys
import zipfile
from pathlib import Path

BACKEND = os.environ["KERAS_BACKEND"]
# SciPy would trip over a blocked torch. The last two only take long to import.
ABSENT = {"tensorflow", "jax", "optax", "sklearn", "matplotlib"} - {BACKEND}
sys.modules.update(dict.fromkeys(ABSENT))

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

import gradwatch as gw  # noqa: E402
from tests.backends import chain_cases as cases  # noqa: E402
from tests.recording.findings import SPIKE, scripted  # noqa: E402

RNG = np.random.default_rng(0)
X, START = RNG.normal(size=(24, 3)).astype("float32"), [np.array([[1.0], [0], [-2]]), np.ones(1)]
Y = X.sum(axis=1, keepdims=True)


def compiled(optimizer, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="head")])
    model.set_weights(START)
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, x=X, **options):
    model.fit(x, Y, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks), **options)
    return model.get_weights()


def by_hand(update, gather=1):
    """For each batch: the loss and both norms. `update` maps a mean gradient to a step."""
    weights, total, rows = np.append(*START), 0, []
    for batch, (x, y) in enumerate(zip(X.reshape(6, 4, 3), Y.reshape(6, 4), strict=True), 1):
        x = np.hstack([x, np.ones((4, 1))])
        gradient = 2 * (error := x @ weights - y) @ x / 4
        rows.append([np.mean(error**2), np.linalg.norm(gradient[:3]), abs(gradient[3])])
        total += gradient
        if batch % gather == 0:
            weights, total = weights - update(total / gather), 0
    return np.array(rows), weights


def assert_recorded(folder, rows):
    run = gw.open_run(folder)
    assert run.variables().variable.tolist() == ["head/kernel", "head/bias"]
    np.testing.assert_allclose(run.steps().loss[:6], rows[:, 0], rtol=1e-4)
    np.testing.assert_allclose(run.stats().norm[:12], rows[:, 1:].ravel(), rtol=1e-4)
    return run


def clipped(gradient, limit):
    return gradient * min(1, limit / np.linalg.norm(gradient))


def observing_changes_nothing(folder):
    plain, model = (
        compiled(keras.optimizers.SGD(0.1, global_clipnorm=3), steps_per_execution=3) for _ in "ab"
    )
    for _ in range(2):
        expected, found = fit(plain), fit(model, gw.GradWatch(folder / "run"))
        assert [w.tobytes() for w in found] == [w.tobytes() for w in expected]
    assert model.history.history == plain.history.history
    run = assert_recorded(folder / "run", by_hand(lambda g: 0.1 * clipped(g, 3))[0])
    steps = run.steps()
    assert (steps.step.tolist(), steps.batch.tolist()) == ([*range(12)], [*range(6)] * 2)
    np.testing.assert_allclose(steps.applied_norm, steps.global_norm.clip(upper=3), rtol=1e-5)
    np.testing.assert_allclose(steps.learning_rate, 0.1, rtol=1e-6)
    assert set(run.rules().processor) == {"global_clipnorm"}
    assert not {"apply", "stateless_apply"} & vars(model.optimizer).keys()


def a_chain_runs_on_the_unscaled_mean(folder):
    inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    model = compiled(keras.optimizers.LossScaleOptimizer(inner, initial_scale=1024.0))
    chain = [gw.GlobalNormClip(2), gw.ScaleUpdate([(".*bias", 0.5)])]
    saving = keras.callbacks.ModelCheckpoint(folder / "model.keras")
    found = fit(model, gw.GradWatch(folder / "run", processors=chain), saving)
    rows, weights = by_hand(lambda g: 0.1 * clipped(g, 2) * [1, 1, 1, 0.5], gather=2)
    np.testing.assert_allclose(np.append(*found), weights, rtol=1e-4)
    steps = assert_recorded(folder / "run", rows).steps()
    assert steps.outcome.tolist() == ["accumulated", "applied"] * 3
    assert set(steps.loss_scale) == {1024}
    with zipfile.ZipFile(folder / "model.keras") as saved:
        assert not any(b"gradwatch" in saved.read(name) for name in saved.namelist())

    model.optimizer.dynamic_scale.assign(3e38)
    fit(model, gw.GradWatch(folder / "run", processors=chain), steps_per_epoch=1)
    assert gw.open_run(folder / "run").steps().outcome.tolist()[6:] == ["overflow"]
    np.testing.assert_array_equal(np.append(*model.get_weights()), np.append(*found))
    assert float(model.optimizer.dynamic_scale) == pytest.approx(1.5e38)


def a_check_raises_and_leaves_the_model_usable(folder):
    x, model = X.copy(), compiled(keras.optimizers.SGD(0.1))
    x[9] = np.nan
    with pytest.raises(gw.NonFiniteGradientError) as raised:
        fit(model, gw.GradWatch(folder, processors=[gw.CheckGradient()], verbose=False), x=x)
    assert (raised.value.step, raised.value.batch, raised.value.origin) == (2, 2, None)
    assert np.isfinite(np.append(*model.get_weights())).all()
    assert int(model.optimizer.iterations) == 2
    finding = gw.diagnose(gw.open_run(folder))[0]
    assert finding.kind == "non_finite"
    assert "watcher" not in finding.advice


def a_spike_drops_its_whole_total_and_leaves_no_trace(folder):
    def trained(x, y, *callbacks):
        model = compiled(keras.optimizers.Adam(0.01, gradient_accumulation_steps=2))
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))
        return np.hstack(
            [np.ravel(v.numpy()) for v in (*model.weights, *model.optimizer.variables)]
        )

    x, y, clean = np.tile(X, (3, 1)), np.tile(Y, (3, 1)), np.r_[:56, 64:72]
    y[56] = 1e6
    found = trained(x, y, gw.GradWatch(folder, processors=[gw.SkipSpikes()]))
    np.testing.assert_allclose(found, trained(x[clean], y[clean]), rtol=1e-5)
    assert gw.open_run(folder).steps().query("outcome == 'skipped'").step.tolist() == [15]


def a_finding_stops_fit(folder):
    class Finds(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                checks.tell(SPIKE)

    model = compiled(keras.optimizers.SGD(0.1))
    with scripted() as checks:
        fit(model, callback := gw.GradWatch(folder, stop_on="warning"), Finds(), epochs=2)
    assert (callback.stopped_by, int(model.optimizer.iterations)) == (SPIKE, 3)


def the_table_of_cases_holds_with_no_watcher(folder):
    for case in (case for case in cases.CASES if len(case.steps) == 1):
        variables = [keras.Variable(np.float32(cases.W[name])) for name in cases.ALL]
        for variable, name in zip(variables, cases.ALL, strict=True):
            variable._path = name
        chain = [stage for stage in case.chain() if not isinstance(stage, gw.SummaryGradient)]
        optimizer = gw.apply_grad_processors(keras.optimizers.SGD(1.0), chain)
        optimizer.apply([keras.ops.array(cases.G[n], "float32") for n in cases.ALL], variables)
        for variable, name in zip(variables, cases.ALL, strict=True):
            expected = cases.W[name] - (case.applied | case.moves).get(name, 0)
            np.testing.assert_allclose(variable.numpy(), expected, 1e-5, 1e-6, err_msg=case.name)


def a_config_makes_an_optimizer_and_the_rest_is_refused(folder):
    decay = {"decay_type": "noam_decay", "dmodel": 4, "decay_steps": 4}
    optimizer = gw.create_optimizer(
        {"optimizer": "sgd", "learning_rate": 1, "lr_decay": decay, "clip_gradients": 1}
    )
    variable = keras.Variable(np.zeros(2, "float32"))
    optimizer.apply([keras.ops.array([3.0, 4.0])], [variable])
    np.testing.assert_allclose(variable.numpy(), np.array([-0.6, -0.8]) / 16, rtol=1e-5)
    with pytest.raises(NotImplementedError, match="only under fit"):
        gw.watch(folder, optimizer)
    with pytest.raises(NotImplementedError, match="AccumGradOptimizer needs"):
        gw.AccumGradOptimizer(optimizer, 2)


if __name__ == "__main__":
    for trial in (
        observing_changes_nothing,
        a_chain_runs_on_the_unscaled_mean,
        a_check_raises_and_leaves_the_model_usable,
        a_spike_drops_its_whole_total_and_leaves_no_trace,
        a_finding_stops_fit,
        the_table_of_cases_holds_with_no_watcher,
        a_config_makes_an_optimizer_and_the_rest_is_refused,
    ):
        trial(Path(sys.argv[1]) / trial.__name__)
    assert ("torch" in sys.modules) == (BACKEND == "torch")
