"""Runs a chain while nothing records."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax import host, internals
from gradwatch.backends.jax.step import guard
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.step.step import Call, Step
from gradwatch.chain.advice import Advice
from gradwatch.chain.arrays import Array
from gradwatch.chain.problems import NonFiniteGradientError, listing, warn
from gradwatch.chain.processors import GradientProcessor, SkipSpikes


class Unwatched:
    """With no watcher, the memory stays on the host. A compiled step asks only for `SkipSpikes`."""

    def __init__(self, chain: Sequence[GradientProcessor], advice: Advice, fix: str) -> None:
        """`fix` says how to watch."""
        self._chain, self._advice, self._fix = chain, advice, fix
        self._limits, self._fresh = guard.check_limits(chain), guard.fresh_memory(chain)
        # One optimizer may serve two models, whose norms have nothing in common.
        self._memories: dict[Layout, Array] = {}

    def recall(self, layout: Layout) -> Array:
        return np.asarray(self._memories.get(layout, self._fresh))

    def remember(self, layout: Layout, memory: Array) -> None:
        """For a compiled step, which could not raise at the end of a streak."""
        self._memories[layout] = guard.without_streaks(self._chain, memory)

    def run(self, call: Call) -> Any:
        is_eager, layout = internals.is_eager(), call.layout
        self._advise(call, is_eager)
        if is_eager:
            step = Step(call, self._memories.get(layout, self._fresh))
            self._memories[layout] = step.verdict.memory
            if step.verdict.tripped:
                self.remember(layout, step.verdict.memory)
                self._complain(layout, _failures(step))
            return step.result
        if layout.stages_of(SkipSpikes):
            step = Step(call, host.read(lambda: self.recall(layout)))
            host.write(lambda memory: self.remember(layout, memory), step.verdict.memory)
        else:
            step = Step(call, self._fresh)
        if 1 in self._limits:
            complain, failures = functools.partial(self._complain, layout), _failures(step)
            tripped = step.verdict.tripped
            jax.lax.cond(
                tripped, lambda: jax.debug.callback(complain, failures & tripped), lambda: None
            )
        return step.result

    def _advise(self, call: Call, is_eager: bool) -> None:
        for stage in self._chain:
            self._advice.on_unwatched(stage, self._fix)
        if (self._limits > 1).any() and not is_eager and self._advice.is_new("skip"):
            warn(
                "CheckGradient('skip') will skip non-finite steps, but with no watcher a "
                f"compiled step cannot raise if they never end. {self._fix}"
            )
        if not call.layout.stages_of(SkipSpikes):
            return
        if transform := internals.transform_over(list(call.gradients.values())):
            raise NotImplementedError(
                f"SkipSpikes cannot remember norms under {transform}, where one call of the "
                "optimizer is many steps or none. Take it out of the chain, or call the optimizer "
                f"outside {transform}."
            )
        if internals.is_inside_multi_steps():
            raise NotImplementedError(
                "SkipSpikes is inside optax.MultiSteps, which would show it every partial total. "
                "Attach the chain outside: apply_grad_processors(optax.MultiSteps(tx, k), [...])."
            )

    def _complain(self, layout: Layout, failures: Array) -> None:
        """Under `vmap` a branch always runs, so this may be called with no failure."""
        for failed in (row for row in np.asarray(failures) if row.any()):
            variables = list(itertools.compress(layout.names, failed))[::-1]
            raise NonFiniteGradientError(
                f"CheckGradient met NaN or Inf in {listing(variables)}, and kept it out of the "
                f"weights. To learn where it began, record the run. {self._fix}",
                variables=variables,
            )


def _failures(step: Step) -> Array:
    """By position and variable."""
    return jnp.stack([~jnp.isfinite(grads.norms.roots) for grads in step.positions])
