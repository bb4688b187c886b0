"""`CheckGradient` and `SkipSpikes` inside the step: which updates must not happen.

Their *memory* goes from call to call as one float32 vector, outside the optimizer's state. It holds
each check's failures in a row, and then what each `SkipSpikes` has seen.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step.gradients import Gradients
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.chain import spikes
from gradwatch.chain.arrays import Array
from gradwatch.chain.processors import CheckGradient, GradientProcessor, SkipSpikes


class Verdict(NamedTuple):
    # For the next call.
    memory: Array
    # No check failed or is holding the updates, and this is no spike.
    allowed: Array = True
    # The stage that forbade it. For a check: its failures in a row, and if they are at its limit.
    check: Array = -1
    streak: Array = 0
    tripped: Array = False
    # The accumulated total was a spike. Were it kept, the next call would be one again.
    discards_total: Array = False


def check_limits(chain: Sequence[GradientProcessor]) -> Array:
    """For each check, the failures in a row at which it holds all updates for the host."""
    checks = [stage for stage in chain if isinstance(stage, CheckGradient)]
    return np.array([1 if c.action == "raise" else c.max_consecutive for c in checks], np.float32)


def fresh_memory(chain: Sequence[GradientProcessor]) -> Array:
    windows = [spikes.fresh_memory(stage) for stage in chain if isinstance(stage, SkipSpikes)]
    return np.concatenate([np.zeros_like(check_limits(chain)), *windows])


def without_streaks(chain: Sequence[GradientProcessor], memory: Array) -> Array:
    """On the host: the memory, once the checks have forgotten their failures."""
    copy = np.asarray(memory).copy()
    copy[: len(check_limits(chain))] = 0
    return copy


def is_holding(chain: Sequence[GradientProcessor], memory: Array) -> Array:
    limits = check_limits(chain)
    return (memory[: len(limits)] >= limits).any() if len(limits) else np.False_


def judge(
    layout: Layout,
    positions: Sequence[Gradients],
    reached: Callable[[int], Array],
    memory: Array,
    overflow: Array,
) -> Verdict:
    """A call that is held, or that overflowed under a loss scaler, counts neither way."""
    gather = layout.accumulation

    def failure(stage: int) -> Array:
        if gather is None or stage < gather:
            return ~positions[stage].finite()
        # A micro-batch must not reach the total, which is part of the optimizer's state.
        return ~positions[gather].finite() | (reached(stage) & ~positions[stage].finite())

    verdict = _checked(layout, failure, memory, overflow)
    parts, start = [verdict.memory], len(check_limits(layout.chain))
    for index, stage in enumerate(layout.chain):
        if not isinstance(stage, SkipSpikes):
            continue
        before = memory[start : (start := start + len(spikes.fresh_memory(stage)))]
        is_spike, after = spikes.judge(jnp, stage, before, positions[index].global_norm())
        counts = jnp.logical_and(reached(index), verdict.allowed) & ~overflow
        parts.append(jnp.where(counts, after, before).astype(np.float32))
        is_spike &= counts
        verdict = verdict._replace(
            allowed=verdict.allowed & ~is_spike, check=jnp.where(is_spike, index, verdict.check)
        )
        if reached(index) is not True:
            verdict = verdict._replace(discards_total=verdict.discards_total | is_spike)
    return verdict._replace(memory=jnp.concatenate(parts)) if parts[1:] else verdict


def _checked(
    layout: Layout, failure: Callable[[int], Array], memory: Array, overflow: Array
) -> Verdict:
    """The verdict of the checks, with only their part of the memory."""
    stages = layout.stages_of(CheckGradient)
    if not stages:
        return Verdict(np.zeros(0, np.float32))
    held, streaks = is_holding(layout.chain, memory), memory[: len(stages)]
    ignored = held | overflow
    failed = jnp.stack([failure(stage) for stage in stages]) & ~ignored
    streaks = jnp.where(failed, streaks + 1, jnp.where(ignored, streaks, 0))
    urgency = jnp.where(failed, streaks - check_limits(layout.chain), -np.inf)
    worst = jnp.argmax(urgency)
    check = jnp.where(failed.any(), jnp.array(stages)[worst], -1)
    streak = jnp.where(failed.any(), streaks[worst], 0)
    return Verdict(streaks, ~held & ~failed.any(), check, streak, urgency.max() >= 0)
