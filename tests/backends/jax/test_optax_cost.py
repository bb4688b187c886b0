"""What XLA makes of a recorded step: its branches off the CPU, and a large model's memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradwatch as gw
from gradwatch.backends.jax.step import branches, details
from gradwatch.runs.overview import outline
from tests.backends.jax import loops


def compiled(name):
    programs = jax.devices()[0].client.live_executables()
    return [p for p in programs if p.hlo_modules()[0].name == f"jit_{name}"]


def test_off_the_cpu_a_step_has_no_branch_and_records_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(branches, "on_cpu", lambda: False)
    chain = [gw.CheckGradient("skip"), gw.SkipSpikes(), gw.SummaryGradient(), gw.GlobalNormClip(2)]
    tx, rng = gw.apply_grad_processors(optax.sgd(1.0), chain), np.random.default_rng(0)
    # No other test has these shapes, so nothing that was traced for a CPU is used again.
    large = rng.normal(size=(301, 233))
    grads = {"huge": large * 1e25, "tiny": large[:7] * 1e-25}
    given = {name: np.float32(value) for name, value in grads.items()}
    broken = given | {"tiny": np.where(large[:7] > 2, np.nan, given["tiny"])}
    params = {name: np.ones_like(value) for name, value in given.items()}

    def branchless(params, grads):
        return optax.apply_updates(params, tx.update(grads, tx.init(None), params)[0])

    with gw.watch(tmp_path, tx, verbose=False) as watcher:
        step = watcher.jit(branchless)
        for gradients in (given, given, broken):
            step(params, gradients)
        (program,) = compiled("branchless")
    assert not re.findall(r" (conditional|while)\(|callback", program.hlo_modules()[0].to_string())
    table = gw.open_run(tmp_path).stats().set_index(["step", "variable"])
    for name, g in grads.items():
        found = table.loc[(0, name), ["norm", "mean_abs", "max_abs"]].astype(float)
        np.testing.assert_allclose(found, [np.linalg.norm(g), abs(g).mean(), abs(g).max()], 1e-3)
    assert table.loc[(0, "huge")].update_norm == pytest.approx(2, rel=1e-3)
    assert table.xs("tiny", level=1).detail.tolist() == [True, False, True]
    assert table.loc[(2, "tiny")].nan_count == (large[:7] > 2).sum()


def test_a_large_model_is_measured_in_parts_with_no_copy_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(details, "_LARGE_MODEL", 1 << 19)
    monkeypatch.setattr(details, "_LEAST_IN_A_PART", 1)
    tx, rng = optax.sgd(0.1), np.random.default_rng(0)
    start = rng.standard_normal((8, 512, 512), "float32") / 23
    x = rng.standard_normal((8, 512), "float32")

    def in_parts(params, x, poison):
        def loss_of(params):
            hidden = x
            for kernel in params:
                hidden = jnp.tanh(hidden @ kernel)
            return jnp.mean(hidden**2)

        grads = jax.grad(loss_of)(params)
        grads[0] = grads[0].at[1, 1].add(poison)
        return optax.apply_updates(params, tx.update(grads, tx.init(None), params)[0])

    with gw.watch(tmp_path, tx, replay=False, verbose=False) as watcher:
        step = watcher.jit(in_parts, donate_argnums=0)
        params = step(list(map(jnp.array, start)), x, 0.0)
        after = np.array(params)
        step(params, x, np.nan)
        (program,) = compiled("in_parts")
        assert program.get_compiled_memory_stats().temp_size_in_bytes < start.nbytes
    run, moves = gw.open_run(tmp_path), (after - start).reshape(8, -1)
    first, second = (rows for _, rows in run.stats().groupby("step"))
    np.testing.assert_allclose(first.weight_norm, np.linalg.norm(start, axis=(1, 2)), rtol=1e-4)
    np.testing.assert_allclose(first.max_abs, abs(moves).max(axis=1) * 10, rtol=1e-2)
    np.testing.assert_allclose(first.update_norm, np.linalg.norm(moves, axis=1), rtol=0.05)
    assert outline(run).estimated_updates == set("01234567")
    assert second.nan_count.tolist() == [1] + [0] * 7
    assert second.update_norm.isna().tolist() == [True] + [False] * 7


def test_a_chain_can_be_differentiated():
    tx = gw.apply_grad_processors(optax.sgd(1.0), [gw.GlobalNormClip(1)])
    gradient = loops.batches(1)[0][0]
    found = jax.grad(lambda g: tx.update(g, tx.init(None))[0].sum())(gradient)
    norm = np.linalg.norm(gradient)
    np.testing.assert_allclose(found, gradient * gradient.sum() / norm**3 - 1 / norm, rtol=1e-4)


def test_a_gradient_may_be_a_reshaped_constant(tmp_path):
    optimizer, weights = optax.sgd(0.1), {"a": jnp.ones(1), "b": jnp.ones(4)}

    def step(weights, state):
        grads = jax.grad(lambda w: w["a"].reshape(()) + (w["b"] ** 2).sum())(weights)
        return optimizer.update(grads, state, weights)

    with gw.watch(tmp_path, optimizer, verbose=False) as watcher:
        watcher.jit(step)(weights, optimizer.init(weights))
    assert gw.open_run(tmp_path).stats().norm.tolist() == pytest.approx([1, 4])
