"""Trains on two devices, in a process that was started with them."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import gradwatch as gw
from tests.backends.jax import loops

DATA, TX = loops.batches(3), optax.adamw(0.1)


def train(step, params):
    state, history = TX.init(params), []
    for batch in DATA:
        history.append(loops.flat(params))
        params, state, _ = step(params, state, *batch)
    return history, params


def sharded_weights(kind, folder):
    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    specs = {"stem": {"kernel": jax.P(), "bias": jax.P()}, "head": {"kernel": jax.P()}}
    if kind == "Auto":
        specs["stem"]["kernel"] = jax.P(None, "data")
    places = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    rows = jax.NamedSharding(mesh, jax.P("data"))
    options = {
        "in_shardings": (places, None, rows, rows),
        "out_shardings": (places, None, None),
        "donate_argnums": 0,
    }
    with jax.set_mesh(mesh):
        plain = jax.jit(loops.step_of(TX), **options)
        history, expected = train(plain, jax.device_put(loops.weights(), places))
        with gw.watch(folder / kind, TX) as watcher:
            step = watcher.jit(loops.step_of(TX), **options)
            _, found = train(step, jax.device_put(loops.weights(), places))
    loops.assert_identical(found, expected)
    assert jax.tree.map(lambda array: array.sharding, found) == places
    return history


def by_hand(folder):
    def mean_loss(*arguments):
        return jax.lax.pmean(loops.loss_of(*arguments), "data")

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data"), jax.P("data")), "out_specs": jax.P()}
    with gw.watch(folder / "shard_map", TX):
        step = jax.shard_map(loops.step_of(TX, mean_loss), mesh=mesh, **specs)
        train(jax.jit(step), jax.device_put(loops.weights(), jax.NamedSharding(mesh, jax.P())))


def spikes(folder):
    """The memory goes through the step with a watcher, and through the host with none."""
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    plain, data = optax.sgd(0.01, momentum=0.5), loops.batches(8)
    split = jax.device_put(loops.spoilt(data, 6), jax.NamedSharding(mesh, jax.P("data")))
    twin = loops.train(plain, data[:6] + data[7:], how="own")[1]
    for where in (folder / "spikes", None):
        tx, weights = gw.apply_grad_processors(plain, [gw.SkipSpikes()]), loops.weights()
        start = jax.device_put((weights, tx.init(weights)), jax.NamedSharding(mesh, jax.P()))
        loops.assert_close(loops.train(tx, split, where, start=start)[1], twin)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    history = sharded_weights("Auto", folder)
    sharded_weights("Explicit", folder)
    by_hand(folder)
    spikes(folder)
    grads = [loops.gradients(w, *batch) for w, batch in zip(history, DATA, strict=True)]
    np.save(folder / "norms.npy", loops.norms(grads))
    assert not {"tensorflow", "torch", "keras", "flax"} & sys.modules.keys()
