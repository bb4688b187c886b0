"""`recording.measuring.pace`, inside the step. Subsets that take turns each have their own."""

import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Effects
from gradwatch.backends.tensorflow.conditions import Condition, both, choose, operations
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.recording.measuring.pace import BUDGET, FAILURES_IN_DETAIL, STEPS_TO_REGAIN_ONE

_FULL_CREDIT = BUDGET * STEPS_TO_REGAIN_ONE
_NEVER = -1


def extra_details(steps: int) -> int:
    """The most detail steps that failures can add in so many steps."""
    return BUDGET + steps // STEPS_TO_REGAIN_ONE + 1


class Periodic:
    def __init__(self, memory: Memory, every: int) -> None:
        self._every = every
        self._last = memory.variable([], tf.float64, _NEVER)

    def decide(self, step: tf.Tensor, possible: Condition) -> tuple[tf.Tensor, Effects]:
        period, last = step // self._every, self._last.read_value()
        noted = self._last.assign(choose(possible, period, last), read_value=False)
        return both(possible, tf.not_equal(period, last)), operations([noted])


class DetailPace:
    # The last period with a step, the last with an update, failures in a row, and credit.
    _START = (_NEVER, _NEVER, 0, _FULL_CREDIT)

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._state = memory.variable([len(self._START)], tf.float64, self._START)

    def restart(self) -> None:
        self._memory.put(self._state, self._START)

    def decide(
        self, period: tf.Tensor, updates: Condition, failed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, Effects]:
        """Whether this is a detail step, whether it is a regular one, and the op that notes it."""
        last_step, last_update, failures, credit = tf.unstack(self._state.read_value())
        due = tf.not_equal(period, choose(updates, last_update, last_step))
        failures = (failures + 1) * tf.cast(failed, tf.float64)
        wanted = failed & (failures <= FAILURES_IN_DETAIL) & (credit >= STEPS_TO_REGAIN_ONE)
        cost = tf.cast(wanted & ~due, tf.float64) * STEPS_TO_REGAIN_ONE
        credit = tf.minimum(credit + 1 - cost, _FULL_CREDIT)
        state = tf.stack([period, choose(updates, period, last_update), failures, credit])
        return due | wanted, due, operations([self._state.assign(state, read_value=False)])
