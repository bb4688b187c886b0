"""`SkipSpikes` inside the step. `gradwatch.chain.spikes` has the rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Effects
from gradwatch.backends.tensorflow.conditions import Condition, both
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.gradients.tensors import MATH
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.chain import spikes
from gradwatch.chain.processors import SkipSpikes


def spike_memory(memory: Memory, stage: SkipSpikes) -> tf.Variable:
    fresh: Sequence[float] = spikes.fresh_memory(stage)
    return memory.variable([len(fresh)], tf.float32, fresh)


@dataclass(frozen=True)
class SpikeJudge:
    """One stage, for one call."""

    stage: SkipSpikes
    memory: tf.Variable
    # The memory as the call found it.
    before: tf.Tensor

    def is_spike(self, grads: Gradients) -> tf.Tensor:
        return self._judge(grads)[0]

    def decide(self, grads: Gradients, counts: Condition) -> tuple[Condition, Effects]:
        """`is_spike`, and the op that remembers the norm. Both only if the call `counts`."""
        is_spike, after = self._judge(grads)
        noted = self.memory.assign(tf.where(counts, after, self.before), read_value=False)
        return both(counts, is_spike), [noted]

    def _judge(self, grads: Gradients) -> tuple[tf.Tensor, tf.Tensor]:
        norm = grads.global_norm()
        # A finite norm must stay finite in float32.
        norm = tf.where(tf.math.is_finite(norm), tf.minimum(norm, tf.float32.max), norm)
        return spikes.judge(MATH, self.stage, self.before, tf.cast(norm, tf.float32))
