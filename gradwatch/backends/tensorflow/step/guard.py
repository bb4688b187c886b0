"""`CheckGradient` inside the step: which updates must not happen."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Effects
from gradwatch.backends.tensorflow.conditions import Condition, both, choose, negate
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.step.chain import ChainResult
from gradwatch.chain import processors as p


@dataclass(frozen=True)
class Verdict:
    passed: Condition = True
    # For the check that is nearest its limit: its place in the chain, and its failures in a row.
    check: tf.Tensor | float = -1.0
    streak: tf.Tensor | float = 0.0
    # Whether this very step brought a check to its limit.
    tripped: Condition = False
    effects: tuple[tf.Operation, ...] = ()

    def with_spike(self, stage: int, is_spike: Condition, noted: Effects) -> "Verdict":
        """With the word of a `SkipSpikes`, which judges only what has passed so far."""
        return replace(
            self,
            passed=both(self.passed, negate(is_spike)),
            check=choose(is_spike, tf.constant(stage, tf.float64), self.check),
            streak=choose(is_spike, tf.constant(0, tf.float64), self.streak),
            effects=(*self.effects, *noted),
        )


def limit_of(check: p.CheckGradient) -> int:
    return 1 if check.action == "raise" else check.max_consecutive


class Guard:
    """Counts each check's failures in a row. At its limit it holds all updates for the host."""

    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._layout = layout
        self._memory = memory
        self._checks = {i: s for i, s in enumerate(layout.chain) if isinstance(s, p.CheckGradient)}
        self._limits = [limit_of(check) for check in self._checks.values()]
        self._streaks = memory.variable([len(self._checks)], tf.float64)

    def release(self) -> None:
        self._memory.put(self._streaks, 0)

    def is_holding(self) -> bool:
        return bool((self._memory.fetch(self._streaks) >= self._limits).any())

    def holding(self, watched: Condition) -> Condition:
        """With no watcher to end a hold, there is none."""
        return both(watched, tf.reduce_any(self._streaks.read_value() >= self._limits))

    def judge(self, chained: ChainResult, ignored: Condition) -> Verdict:
        """A step that overflowed or is held is `ignored`, and counts neither way."""
        failures, ran = [], []
        for index in self._checks:
            failure = both(chained.reached[index], ~chained.positions[index].finite())
            reached = chained.reached[index]
            if self._layout.own_accumulation:
                failure, reached = failure | ~chained.positions[0].finite(), True
            failures.append(both(negate(ignored), failure))
            ran.append(both(negate(ignored), reached))
        failed, before = tf.stack(failures), self._streaks.read_value()
        streaks = tf.where(
            failed, before + 1, tf.where(tf.stack(ran), tf.zeros_like(before), before)
        )
        # Failures come first, and of those the nearest to its limit.
        urgency = tf.where(failed, streaks - self._limits, -math.inf)
        worst = tf.argmax(urgency)
        any_failed = tf.reduce_any(failed)
        return Verdict(
            passed=~any_failed,
            check=tf.where(any_failed, tf.gather(np.array(list(self._checks), float), worst), -1),
            streak=tf.gather(streaks, worst),
            tripped=tf.reduce_max(urgency) >= 0,
            effects=(self._streaks.assign(streaks, read_value=False),),
        )

    def complain(self, chained: ChainResult, verdict: Verdict, watched: Condition) -> Effects:
        """Fail in the graph if no watcher is there to raise. This runs only on a skipped step."""
        if watched is True or internals.in_xla():
            return []
        norms = tf.stack([grads.norms for grads in chained.positions])
        at_check = tf.gather(norms, tf.cast(tf.maximum(verdict.check, 0), tf.int64))
        at_check = tf.where(tf.reduce_all(tf.math.is_finite(at_check)), norms[0], at_check)
        message = (
            "CheckGradient met NaN or Inf, and kept it out of the weights. To learn where it "
            "began, train with gradwatch.GradWatch or gradwatch.watch. The variables:"
        )
        fatal = both(verdict.tripped, negate(watched))
        with tf.device("CPU:0"):  # a GPU has no strings
            names = tf.boolean_mask(
                list(chained.positions[0].variables), ~tf.math.is_finite(at_check)
            )
            return [tf.debugging.Assert(negate(fatal), [message, names], summarize=10)]
