"""What is recorded of an Optax loop, against NumPy and against Optax's own numbers."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import gradwatch as gw
from gradwatch.recording.measuring.samples import spread
from gradwatch.runs.overview import outline, probes
from tests.backends.jax import loops

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("how", ["watcher", "own", "eager"])
def test_a_plain_optimizer_is_recorded_and_trains_as_it_would_have(how, tmp_path):
    schedule, data = optax.linear_schedule(0.1, 0.0, 10), loops.batches(6)
    tx = optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(schedule, eps=1e-6))
    code = tx.update.__code__
    history, end, losses = loops.train(tx, data, tmp_path, how, detail_every=4)
    assert tx.update.__code__ is code
    loops.assert_identical(end, loops.train(tx, data, how=how)[1])

    grads = [loops.gradients(w, *batch) for w, batch in zip(history, data, strict=False)]
    norms, run = loops.norms(grads), gw.open_run(tmp_path)
    factors = np.minimum(1, 2 / np.linalg.norm(norms, axis=1, keepdims=True))
    assert factors.min() < factors.max() == 1
    np.testing.assert_allclose(loops.recorded(tmp_path), norms, rtol=1e-4)
    np.testing.assert_allclose(loops.recorded(tmp_path, at="applied"), norms * factors, rtol=1e-4)
    steps = run.steps()
    assert steps.loss.tolist() == losses
    np.testing.assert_allclose(steps.learning_rate, 0.1 - np.arange(6) / 100, rtol=1e-5)
    assert steps.step[steps.detail].tolist() == [0, 4]
    moved = {name: history[5][name] - history[4][name] for name in loops.NAMES}
    for stat, at, expected in [
        ("update_norm", "raw", loops.norms([moved])[0]),
        ("weight_norm", "raw", loops.norms([history[4]])[0]),
        ("max_abs", "applied", [np.abs(grads[4][n]).max() * factors[4, 0] for n in loops.NAMES]),
    ]:
        np.testing.assert_allclose(loops.recorded(tmp_path, stat, at).loc[4], expected, rtol=1e-4)
    assert set(run.rules().processor) == {"clip_by_global_norm"}
    phase = outline(run).phases[0]
    assert (phase.optimizer.name, phase.optimizer.config["epsilon"]) == ("AdamW", 1e-6)
    assert {"jax", "optax"} <= phase.versions.keys()
    assert how == "eager" or run.variables().variable.tolist() == loops.NAMES


def test_stats_are_true_at_any_scale_with_no_float64(tmp_path):
    rng = np.random.default_rng(0)
    large = rng.normal(size=(70, 100)) * (rng.random((70, 100)) < 0.7)
    grads = {"huge": large * 1e25, "tiny": large * 1e-25, "beyond": np.full(9, 3e38)}
    grads |= {"zero": np.zeros(3), "empty": np.zeros(0), "broken": np.array([np.nan, np.inf, 1, 0])}
    tx = gw.apply_grad_processors(optax.sgd(1.0), [gw.GlobalNormClip(2, "huge|tiny")])
    given = {name: np.float32(value) for name, value in grads.items()}
    with gw.watch(tmp_path, tx, verbose=False) as watcher:
        updates, _ = watcher.jit(lambda grads: tx.update(grads, tx.init(None)))(given)
    np.testing.assert_allclose(updates["huge"], -2 * large / np.linalg.norm(large), rtol=1e-5)
    run = gw.open_run(tmp_path)
    table = run.stats().set_index("variable")
    for name in ("huge", "tiny", "beyond", "zero"):
        g = np.abs(grads[name])
        found = table.loc[name, ["norm", "mean_abs", "max_abs", "zero_fraction"]].astype(float)
        expected = [np.linalg.norm(g), g.mean(), g.max(), np.mean(g == 0)]
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg=name)
    assert table.loc["broken", ["nan_count", "inf_count", "finite"]].tolist() == [1, 1, False]
    assert table.weight_norm.isna().all()  # the optimizer was not given the weights
    bins = run.histograms("tiny")
    sample = np.abs(given["tiny"]).ravel()[spread(large.size)]
    counted = bins[bins.low > 0]
    expected = [
        np.sum((low <= sample) & (sample < high)) for low, high in counted[["low", "high"]].values
    ]
    np.testing.assert_allclose(counted["count"] / bins["count"].sum(), np.divide(expected, 4096))


def test_a_large_gradients_norm_is_true_at_any_scale(tmp_path):
    tx, large = optax.sgd(1.0), np.random.default_rng(0).normal(size=(300, 300))
    grads = [np.float32(large * scale) for scale in (1, 0, 1e-30, 1e-19, 1e-16, 1e17, 1e19, 1e37)]
    grads += [np.where(large > 4, value, grads[0]) for value in (np.inf, np.nan)]
    with gw.watch(tmp_path, tx, replay=False, verbose=False) as watcher:
        step = watcher.jit(lambda gradient: tx.update(gradient, tx.init(None)))
        for gradient in grads:
            step(gradient)
    expected = [np.linalg.norm(gradient.astype(np.float64)) for gradient in grads]
    np.testing.assert_allclose(gw.open_run(tmp_path).stats()["norm"], expected, rtol=1e-5)


@pytest.mark.parametrize("widest", ["float32", "float64"])
def test_each_dtype_is_measured_as_it_is(widest, tmp_path):
    tx, rng = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)), np.random.default_rng(0)
    kinds = {"half": (300, "float16"), "brain": ((2, 3), "bfloat16"), "scalar": ((), widest)}
    with jax.enable_x64(widest == "float64"), gw.watch(tmp_path, tx) as watcher:
        grads = {n: rng.normal(size=shape).astype(kind) for n, (shape, kind) in kinds.items()}
        watcher.jit(lambda grads: tx.update(grads, tx.init(grads), grads))(grads)
    true = {name: np.abs(g.astype(np.float64)) for name, g in grads.items()}
    total = np.linalg.norm(np.hstack([g.ravel() for g in true.values()]))
    for at, factor, tolerance in [("raw", 1, 1e-6), ("applied", 1 / total, 1e-2)]:
        table = gw.open_run(tmp_path).stats(at=at).set_index("variable")
        for name, g in true.items():
            found = table.loc[name, ["norm", "mean_abs", "max_abs"]].astype(float)
            expected = np.array([np.linalg.norm(g), g.mean(), g.max()]) * factor
            np.testing.assert_allclose(found, expected, tolerance)
            assert table.weight_norm[name] == pytest.approx(np.linalg.norm(g), rel=1e-6)


def test_a_restored_state_goes_on_at_its_step(tmp_path):
    tx, data = optax.inject_hyperparams(optax.adam)(0.01), loops.batches(5)
    _, saved, _ = loops.train(tx, data[:3], tmp_path, "eager")
    loops.train(tx, data[3:], tmp_path, "eager", start=saved)
    saved[1].hyperparams["learning_rate"] = jnp.float32(0.5)
    fresh = optax.inject_hyperparams(optax.adam)(0.01)
    loops.train(fresh, data[3:4], tmp_path, "eager", start=saved)
    steps = gw.open_run(tmp_path).steps(superseded=True)
    assert steps.step.tolist() == [0, 1, 2, 3, 3, 4]
    np.testing.assert_allclose(steps.learning_rate, [0.01] * 4 + [0.5, 0.01])


def test_each_block_is_a_numbered_run_though_the_optimizer_is_the_same(tmp_path):
    tx = optax.sgd(0.1)
    for _ in range(2):
        loops.train(tx, loops.batches(2), tmp_path, "eager", numbered=True)
    assert [len(run.steps()) for run in gw.find_runs(tmp_path)] == [2, 2]


def test_the_optimizers_own_skipping_and_accumulating_are_outcomes(tmp_path):
    inner = optax.chain(optax.clip(0.5), optax.MultiSteps(optax.sgd(0.1), 2))
    loops.train(
        optax.apply_if_finite(inner, 5),
        loops.batches(5, [2]),
        tmp_path,
        verbose=False,
        replay=False,
    )
    steps = gw.open_run(tmp_path).steps()
    assert steps.outcome.tolist() == ["accumulated", "applied", "skipped", "accumulated", "applied"]
    assert steps.step[steps.detail].tolist() == [0, 1, 2]
    assert loops.recorded(tmp_path, "max_abs", "applied").loc[1].max() <= 0.5
    assert "The optimizer kept it out" in gw.diagnose(gw.open_run(tmp_path))[0].message


def test_steps_in_a_scan_are_each_a_row(tmp_path):
    tx, data = optax.sgd(0.1), loops.batches(3)
    one = loops.step_of(tx)

    def epoch(params, batches):
        return jax.lax.scan(lambda c, b: (one(*c, *b)[:2], None), (params, tx.init(None)), batches)

    with gw.watch(tmp_path, tx) as watcher:
        watcher.jit(epoch)(loops.weights(), tuple(map(np.stack, zip(*data, strict=True))))
    history = loops.train(tx, data, how="eager")[0]
    grads = [loops.gradients(w, *batch) for w, batch in zip(history, data, strict=False)]
    np.testing.assert_allclose(loops.recorded(tmp_path), loops.norms(grads), rtol=1e-4)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for name in ("stem", "middle"):
            x = nn.Dropout(0.1)(nn.Dense(4, use_bias=False, name=name)(x), deterministic=not train)
        return nn.Dense(1, use_bias=False, name="head")(x)


def test_linen_with_the_options_of_jit_compiles_once_and_never_waits(tmp_path):
    model, data, traces = Deep(), loops.batches(4), []
    params = jax.tree.map(
        jnp.ones_like, jax.eval_shape(lambda: model.init(key(), data[0][0], False))
    )
    state = TrainState.create(apply_fn=model.apply, params=params["params"], tx=optax.sgd(1e-3))

    def train_step(state, batch, key, train):
        def loss_of(params):
            out = state.apply_fn({"params": params}, batch["x"], train, rngs={"dropout": key})
            return optax.squared_error(out, batch["y"]).mean()

        traces.append(train)
        loss, grads = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss, "norm": optax.tree.norm(grads)}

    state = state.replace(step=jnp.int32(0))
    with gw.watch(tmp_path, state) as watcher:
        step = watcher.jit(static_argnames="train", donate_argnames="state")(train_step)
        for index, (x, y) in enumerate(data):
            old = state
            with jax.transfer_guard_device_to_host("disallow" if index else "allow"):
                state, metrics = step(state, {"x": x, "y": y}, key(), train=True)
                watcher.step(**metrics, count=state.step)
            assert old.params["head"]["kernel"].is_deleted()
    assert traces == [True]
    run = gw.open_run(tmp_path)
    assert run.variables().variable.tolist() == ["stem/kernel", "middle/kernel", "head/kernel"]
    np.testing.assert_allclose(run.steps().global_norm, run.scalars("norm").value, rtol=1e-5)
    assert run.scalars("count").value.tolist() == [1, 2, 3, 4]
    first, last = probes(run, outline(run).phases[0], 9)
    assert [values.shape for values in (*first.inputs, *first.targets)] == [(8, 4), (8, 1)]
    assert last.inputs[0].high == pytest.approx(data[-1][0].max(), rel=1e-5)


def key():
    return jax.random.key(0)


class Small(nnx.Module):
    def __init__(self):
        start = loops.weights()
        self.stem, self.head = (
            nnx.Param(start["stem"]["kernel"]),
            nnx.Param(start["head"]["kernel"]),
        )
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.tanh(x @ self.stem) @ self.head


def test_nnx_objects_are_updated_in_place(tmp_path):
    def train_step(model, optimizer, x, y):
        grads = nnx.grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return optax.tree.norm(grads)

    tx = gw.apply_grad_processors(optax.sgd(0.1), [gw.GlobalNormClip(1)])
    plain, watched = ((model := Small(), nnx.Optimizer(model, tx, wrt=nnx.Param)) for _ in range(2))
    step = nnx.jit(train_step)
    norms = [step(*plain, *batch) for batch in loops.batches(3)]
    with gw.watch(tmp_path, watched[1]) as watcher:
        step = watcher.jit(train_step)
        for batch in loops.batches(3):
            step(*watched, *batch)
    loops.assert_identical(nnx.state(plain), nnx.state(watched))
    run = gw.open_run(tmp_path)
    assert run.variables().variable.tolist() == ["stem", "head"]
    np.testing.assert_allclose(run.steps().global_norm, norms, rtol=1e-5)


@pytest.mark.parametrize("divisor", [None, 300])
def test_raw_inputs_are_a_finding_unless_the_model_scales_them(divisor, tmp_path):
    def loss_of(params, x, y):
        return loops.loss_of(params, x / divisor if divisor else x, y)

    tx = optax.sgd(1e-5)
    params, state = loops.weights(), tx.init(None)
    with gw.watch(tmp_path, tx, replay=False, verbose=False) as watcher:
        step = watcher.jit(loops.step_of(tx, loss_of))
        for x, y in loops.batches(200):
            params, state, loss = step(params, state, x * 300, y)
            watcher.step(loss=loss)
    found = [f.layers for f in gw.diagnose(gw.open_run(tmp_path)) if f.kind == "data_scale"]
    assert found == ([] if divisor else [["stem"]])


def test_mistakes_in_using_the_watcher_are_explained(tmp_path):
    tx = optax.sgd(0.1)
    step, arguments = (
        jax.jit(loops.step_of(tx)),
        (loops.weights(), tx.init(None), *loops.batches(1)[0]),
    )
    step(*arguments)
    with pytest.warns(gw.GradWatchWarning, match="watcher.jit"), gw.watch(tmp_path, tx) as watcher:
        watcher.step(loss=step(*arguments)[2])
    with gw.watch(tmp_path, tx) as watcher:
        with pytest.raises(TypeError, match="compiled already"):
            watcher.jit(step)
        with (
            pytest.raises(RuntimeError, match="already being watched"),
            gw.watch(tmp_path / "b", tx),
        ):
            pass
        with pytest.warns(gw.GradWatchWarning, match="jax.vmap"):
            jax.vmap(lambda g: tx.update(g, tx.init(None)))(jnp.ones((2, 3)))
    with pytest.raises(TypeError, match="apply_grad_processors"):
        gw.watch(tmp_path, optax.MultiSteps(tx, 2).gradient_transformation())
    with pytest.raises(TypeError, match="Pass the Optax optimizer"):
        gw.watch(tmp_path, tx.init(None)[0])


def test_the_example_learns_and_agrees_with_optax(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "optax_loop.py"))["main"](tmp_path)
    run = gw.open_run(tmp_path)
    steps = run.steps()
    np.testing.assert_allclose(steps.global_norm, run.scalars("optax_norm").value, rtol=1e-5)
    assert steps.loss.tail(20).mean() < steps.loss.head(20).mean() / 2
    assert [finding for finding in gw.diagnose(run) if finding.severity != "info"] == []


def test_on_two_devices_with_all_of_xlas_optimizations(tmp_path):
    environment = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    program = [sys.executable, "-Werror::UserWarning", "-m", "tests.backends.jax.sharded", tmp_path]
    done = subprocess.run(
        program, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    expected = np.load(tmp_path / "norms.npy")
    for name in ("Auto", "Explicit", "shard_map"):
        np.testing.assert_allclose(loops.recorded(tmp_path / name), expected, rtol=1e-4)
