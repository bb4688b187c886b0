"""Planted NaNs, each with its place, op, layer, line and row."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradwatch as gw
from gradwatch.backends.jax.inspection import latch
from tests.backends.jax import loops

# The first feature is positive, except in this row of this step.
STEP, ROW = 2, 5


def data(value):
    x = np.abs(np.random.default_rng(0).normal(size=(4, 8, 4))).astype("float32") + 0.1
    x[STEP, ROW] = value
    return [(batch, np.ones((8, 1), "float32")) for batch in x]


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if "# here" in line)


def origin_of(folder):
    (finding,) = [f for f in gw.diagnose(gw.open_run(folder)) if f.kind == "non_finite"]
    return finding.origin


def train(folder, loss_of, batches, params=None, chain=(), **options):
    tx = gw.apply_grad_processors(optax.sgd(1e-3), chain)
    params = jnp.full((4, 1), 0.5, "float32") if params is None else params
    with gw.watch(folder, tx, **options) as watcher:
        step, state = watcher.jit(loops.step_of(tx, loss_of), donate_argnums=0), tx.init(params)
        for x, y in batches:
            params, state, loss = step(params, state, x, y)
            watcher.step(loss=loss)
    return watcher


def log_in_the_loss(w, x, y):
    out = x @ w
    masked = jax.nn.softmax(jnp.where(np.arange(4) < 3, x * w.T, -jnp.inf)).mean()
    return masked - jnp.mean(y * jnp.log(out))  # here


def norm_of_zero(w, x, y):
    out = x @ w
    length = jnp.linalg.norm(out, axis=1)  # here
    return jnp.sqrt(jnp.mean((length - 1) ** 2))


def guarded_value(w, x, y):
    out = x @ w
    roots = jnp.sqrt(out)  # here
    return jnp.where(out > 0, roots, 0).mean()


def overflow_in_a_loop(w, x, y):
    def grow(hidden, _):
        return jnp.exp(hidden) / 9, None  # here

    return jnp.mean(jax.lax.scan(grow, x / 9, length=2)[0] @ w)


@pytest.mark.parametrize(
    ("loss_of", "value", "where", "op", "cause"),
    [
        (log_in_the_loss, -1, "loss", "log", "log of a negative number"),
        (norm_of_zero, 0, "backward", "sqrt", "the derivative of the square root of 0"),
        (guarded_value, -1, "backward", "sqrt", "that the loss leaves out"),
        (overflow_in_a_loop, 100, "forward", "exp", "exp overflowed float32"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_op_is_found_with_its_line_and_row(loss_of, value, where, op, cause, tmp_path, capsys):
    train(tmp_path, loss_of, data(value))
    origin = origin_of(tmp_path)
    assert (origin.where, origin.op, origin.rows) == (where, op, [ROW])
    assert (origin.file, origin.line) == (__file__, line_of(loss_of))
    assert cause in origin.cause
    assert f"Step {STEP}: " in capsys.readouterr().out


def test_a_label_out_of_range_is_found_and_the_batch_is_kept(tmp_path):
    def loss_of(w, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean()

    batches = [(x, np.zeros(8, "int32")) for x, _ in data(1)]
    batches[STEP][1][ROW] = 3
    watcher = train(tmp_path, loss_of, batches, jnp.ones((4, 3)), save_batch=True)
    origin = origin_of(tmp_path)
    assert (origin.where, origin.cause, origin.rows) == ("targets", "a label outside 0 to 2", [ROW])
    loops.assert_identical(watcher.failed_batch, batches[STEP])
    assert np.load(tmp_path / f"failed-batch-{STEP}.npz")["y"][ROW] == 3


def test_each_of_an_arguments_arrays_is_kept_as_it_was(tmp_path):
    def loss_of(params, x, y):
        return jnp.log(x["left"] @ params["kernel"] + x["right"] + params["bias"]).mean()

    params = jax.device_put({"kernel": np.full((3, 1), 0.5, "float32"), "bias": np.float32(9)})
    batches = [({"left": x[:, :3], "right": x[:, 3:]}, y) for x, y in data(-4)]
    batches[STEP][0]["right"][0] = -8  # which the bias makes up for
    watcher = train(tmp_path, loss_of, batches, params, verbose=False)
    origin = origin_of(tmp_path)
    assert (origin.op, origin.rows) == ("log", [ROW])
    loops.assert_identical(watcher.failed_batch, batches[STEP])


def test_a_check_raises_with_the_origin_whatever_the_shape_of_the_batch(tmp_path):
    tx = gw.apply_grad_processors(optax.sgd(0.1), [gw.CheckGradient()])
    first, broken = loops.batches(2, broken=[1])
    with pytest.raises(gw.NonFiniteGradientError, match="Step 1: NaN in the inputs") as raised:
        loops.train(tx, [first, (broken[0][2:], broken[1][2:]), first], tmp_path, verbose=False)
    assert (raised.value.origin.where, raised.value.origin.rows) == ("inputs", [3])


def test_weights_that_are_too_large_to_keep_are_replayed_if_a_check_saved_them(
    tmp_path, monkeypatch
):
    def loss_of(w, x, y):
        return jnp.sqrt(x @ w).mean()

    monkeypatch.setattr(latch, "MOST_ELEMENTS", 32)
    for value, chain, where in [
        (-1, [gw.CheckGradient("skip")], "loss"),
        (-1, [], "unknown"),
        (np.nan, [], "inputs"),
    ]:
        folder, params = tmp_path / where, jnp.full((4, 9), 0.5, "float32")
        watcher = train(folder, loss_of, data(value), params, chain, verbose=False)
        assert origin_of(folder).where == where
        loops.assert_identical(watcher.failed_batch, data(value)[STEP])


class LinenRoot(nn.Module):
    def __call__(self, x):
        return jnp.sqrt(x)  # here


class LinenBody(nn.Module):
    @nn.compact
    def __call__(self, x):
        return LinenRoot(name="root")(nn.Dense(1, use_bias=False, name="dense")(x))


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return LinenBody(name="body")(x)


def test_a_linen_layer_is_named_as_its_variables_are(tmp_path):
    params = {"params": {"body": {"dense": {"kernel": jnp.full((4, 1), 0.5, "float32")}}}}
    train(tmp_path, lambda p, x, y: LinenModel().apply(p, x).mean(), data(-1), params)
    origin = origin_of(tmp_path)
    assert (origin.where, origin.layer, origin.rows) == ("forward", "body/root", [ROW])
    assert origin.line == line_of(LinenRoot.__dict__["__call__"])
    assert gw.open_run(tmp_path).variables().variable.tolist() == ["body/dense/kernel"]


class Root(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.full((4, 1), 0.5, "float32"))

    def __call__(self, x):
        return jnp.sqrt(x @ self.kernel)  # here


def test_an_nnx_layer_is_named_and_the_model_is_left_as_it_was(tmp_path):
    def train_step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).mean())(model))

    model = nnx.Sequential(Root())
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
    with gw.watch(tmp_path, optimizer) as watcher:
        step = watcher.jit(train_step)
        for x, _ in data(0):
            step(model, optimizer, x)
    origin = origin_of(tmp_path)
    assert (origin.where, origin.layer, origin.rows) == ("backward", "layers/0", [ROW])
    assert origin.line == line_of(Root.__call__)
    assert (type(model.layers[0]), optimizer.step[...]) == (Root, 4)
