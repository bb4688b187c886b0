"""What recording an Optax loop costs: `python -m bench.jax_recording [PART ...]`."""

import contextlib
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax

import gradwatch as gw
from bench import table
from bench.table import AGAIN, PLAIN, Clock, Row, Spent, at_most, main, ratios, slowdown, take_turns
from gradwatch.backends.jax import watcher  # noqa: F401 - importing is no part of a first step
from gradwatch.backends.jax.step import branches

_WATCHED, _OWN = "watcher.jit", "your own jax.jit"
_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(1000, 128)(ids)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(axis=1))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (32, 64, 128):
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class Workload(NamedTuple):
    name: str
    model: nn.Module
    batch: tuple[int, ...]
    target: float
    # A multiple of `detail_every`, so that each turn holds its share of detail steps.
    steps_a_turn: int = 10
    is_sgd: bool = False


_USUAL = [
    Workload("CNN", CNN(), (64, 32, 32, 3), 1.02),
    Workload("transformer", Transformer(), (16, 64), 1.02),
]
_TINY = Workload("tiny model", MLP((64, 32)), (32, 64), 1.15, steps_a_turn=1000)
_LARGE = Workload("50 million weights", MLP((2048,) * 12), (64, 2048), 1.10, is_sgd=True)


class Trial:
    """A model that trains a little at a time, between its rivals' turns."""

    def __init__(self, workload: Workload, side: str, root: Path, stack: contextlib.ExitStack):
        model, rng = workload.model, np.random.default_rng(0)
        if isinstance(model, Transformer):
            x = rng.integers(1000, size=workload.batch, dtype="int32")
        else:
            x = rng.standard_normal(workload.batch, "float32")
        # Endless fresh labels, so that no model converges on gradients of zero.
        labels = rng.integers(10, size=(101, len(x)), dtype="int32")
        self._x, self._labels = jax.device_put(x), itertools.cycle(jax.device_put(list(labels)))
        tx = optax.sgd(1e-3) if workload.is_sgd else optax.chain(_ADAMW)
        params = jax.tree.map(
            lambda s: jax.device_put(rng.standard_normal(s.shape, "float32") * np.float32(0.03)),
            jax.eval_shape(model.init, jax.random.key(0), x),
        )
        self._state = jax.block_until_ready((params, tx.init(params)))

        def train_step(state, x, y):
            def loss_of(params):
                logits = model.apply(params, x)
                return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

            loss, grads = jax.value_and_grad(loss_of)(state[0])
            updates, inner = tx.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), inner), loss

        clock, self._watcher = Clock(), None
        if side in (_WATCHED, _OWN):
            self._watcher = stack.enter_context(gw.watch(tempfile.mkdtemp(dir=root), tx))
        jit = self._watcher.jit if side == _WATCHED else jax.jit
        self._step = jit(train_step, donate_argnums=0)
        self.take(1)
        self.first_step = clock.read()

    def take(self, steps: int) -> Spent:
        """Through the last write, so that none of it falls into another's turn."""
        clock = Clock()
        for y in itertools.islice(self._labels, steps):
            self._state, loss = self._step(self._state, self._x, y)
            if self._watcher:
                self._watcher.step(loss=loss)
        jax.block_until_ready(self._state)
        if self._watcher:
            self._watcher._session.flush()
        return clock.read().per(steps)


def race(workload: Workload, side: str, root: Path, rounds: int) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        # The first to compile also pays for starting XLA, so the second is the one to beat.
        trials = {name: Trial(workload, name, root, stack) for name in (AGAIN, PLAIN, side)}
        times = take_turns([*trials], lambda n: trials[n].take(workload.steps_a_turn), rounds)
    plain = statistics.median(spent.wall for spent in times[PLAIN])
    what = f"JAX, {workload.name} ({plain * 1e3:.3g} ms a step): {side}"
    yield slowdown(what, times, side, workload.target if side == _WATCHED else None)
    if side == _WATCHED and workload is not _LARGE:
        ours, theirs = trials[side].first_step, trials[PLAIN].first_step
        ratio, more = ours.wall / theirs.wall, ours.wall - theirs.wall
        yield Row(
            f"JAX, {workload.name}: to the end of the first step",
            f"{ratio:.2f}x, {more:.1f} s more",
            "at most 1.5x, or 2 s more",
            ratio <= 1.5 or more <= 2,
            f"{ours.cpu / theirs.cpu:.2f}x, {ours.cpu - theirs.cpu:.1f} s more",
        )


def steps(root: Path, rounds: int) -> Iterator[Row]:
    for workload in _USUAL:
        yield from race(workload, _WATCHED, root, rounds)


def tiny(root: Path, rounds: int) -> Iterator[Row]:
    yield from race(_TINY, _WATCHED, root, rounds)


def large(root: Path, rounds: int) -> Iterator[Row]:
    yield from race(_LARGE, _WATCHED, root, rounds)


def _alone(side: str, root: Path) -> tuple[Spent, int, int]:
    """The first step, the process's peak in bytes, and the memory that XLA planned for the step."""
    with contextlib.ExitStack() as stack:
        trial = Trial(_LARGE, side, root, stack)
        trial.take(2)
        plans = (program.get_compiled_memory_stats() for program in _programs())
        planned = max(plan.argument_size_in_bytes + plan.temp_size_in_bytes for plan in plans)
    return trial.first_step, table.peak_resident_bytes(), planned


def memory(root: Path, rounds: int) -> Iterator[Row]:
    found = take_turns([PLAIN, _WATCHED], lambda side: table.afresh(_alone, side, root), rounds)
    (first, peak, planned), (plain_first, plain_peak, plain_planned) = (
        zip(*found[side], strict=True) for side in (_WATCHED, PLAIN)
    )
    what, times = f"JAX, {_LARGE.name}", {_WATCHED: first, PLAIN: plain_first}
    yield slowdown(f"{what}: to the end of the first step", times, _WATCHED, 2)
    yield at_most(
        f"{what}: peak memory ({plain_peak[0] >> 20} MB)", ratios(peak, plain_peak), 1.05, "x"
    )
    yield Row(
        f"{what}: XLA's plan for the step ({plain_planned[0] >> 20} MB)",
        f"{planned[0] / plain_planned[0]:.2f}x",
    )


def waits(root: Path, rounds: int) -> Iterator[Row]:
    """In the step that a GPU would get, compiled for this machine."""
    jax.clear_caches()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(branches, "on_cpu", return_value=False))
        stack.callback(jax.clear_caches)
        trial = Trial(_TINY, _WATCHED, root, stack)
        with jax.transfer_guard_device_to_host("disallow"):
            trial.take(20)
        texts = [module.to_string() for program in _programs() for module in program.hlo_modules()]
    (text,) = (text for text in texts if text.startswith("HloModule jit_train_step"))
    count = len(re.findall(r" (?:conditional|while)\(|callback", text))
    yield Row(
        "JAX, off the CPU: branches, loops and callbacks in a step", str(count), "0", not count
    )


def fallback(root: Path, rounds: int) -> Iterator[Row]:
    for workload in _USUAL:
        yield from race(workload, _OWN, root, rounds)


def _programs() -> list:
    return jax.devices()[0].client.live_executables()


if __name__ == "__main__":
    main(
        __doc__,
        {steps: 9, tiny: 15, large: 3, memory: 1, waits: 1, fallback: 3},
        quick={steps: 3, tiny: 5, waits: 1},
    )
