"""A small regression, trained in each of the ways that JAX's users do it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradwatch as gw

NAMES = ["stem/kernel", "stem/bias", "head/kernel"]
ROWS = 8
# These halve the time that a tiny step takes to compile. An XLA that does not know one aborts.
QUICK_COMPILING = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1" * (
    jax.__version_info__[:2] == (0, 10)
)


def weights():
    rng = np.random.default_rng(0)
    stem, head = (rng.normal(size=shape).astype("float32") / 2 for shape in [(4, 6), (6, 1)])
    bias = np.full(6, 0.1, "float32")
    return jax.device_put({"stem": {"kernel": stem, "bias": bias}, "head": {"kernel": head}})


def batches(count, broken=()):
    x = np.random.default_rng(1).normal(size=(count, ROWS, 4)).astype("float32")
    y = x.sum(axis=2, keepdims=True)
    x[list(broken), 5, 0] = np.nan
    return list(zip(x, y, strict=True))


def spoilt(data, step):
    """With absurd targets in one batch."""
    return [(x, y * 1e4 if place == step else y) for place, (x, y) in enumerate(data)]


def loss_of(params, x, y):
    hidden = jnp.tanh(x @ params["stem"]["kernel"] + params["stem"]["bias"])
    return jnp.mean((hidden @ params["head"]["kernel"] - y) ** 2)


def step_of(tx, loss_of=loss_of):
    def train_step(params, state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return train_step


def train(tx, data, folder=None, how="watcher", start=None, **options):
    """The weights before each step and after the last, the last state, and the losses."""
    params, state = start or (weights(), tx.init(weights()))
    history, losses = [flat(params)], []
    watching = gw.watch(folder, tx, **options) if folder else contextlib.nullcontext()
    with watching as watcher:
        jit = watcher.jit if watcher and how == "watcher" else jax.jit
        step = step_of(tx) if how == "eager" else jit(step_of(tx), donate_argnums=(0, 1))
        for x, y in data:
            params, state, loss = step(params, state, x, y)
            history.append(flat(params))
            losses.append(float(loss))
            if watcher:
                watcher.step(loss=loss)
    return history, (params, state), losses


def flat(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(p, simple=True, separator="/"): np.array(v) for p, v in pairs}


def gradients(params, x, y):
    """By hand, in float64."""
    w = {name: value.astype(np.float64) for name, value in params.items()}
    hidden = np.tanh(x @ w["stem/kernel"] + w["stem/bias"])
    error = 2 * (hidden @ w["head/kernel"] - y) / len(x)
    inner = error @ w["head/kernel"].T * (1 - hidden**2)
    return {"stem/kernel": x.T @ inner, "stem/bias": inner.sum(0), "head/kernel": hidden.T @ error}


def norms(trees):
    return np.array([[np.linalg.norm(tree[name]) for name in NAMES] for tree in trees])


def recorded(folder, stat="norm", at="raw"):
    table = gw.open_run(folder).stats(at=at).astype({"variable": str})
    return table.pivot(index="step", columns="variable", values=stat)[NAMES]


def assert_identical(one, other):
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_close(one, other):
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7)
