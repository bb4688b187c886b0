"""Runs the chain for `step`, and keeps the gradients at each position in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Effects, Gradient
from gradwatch.backends.tensorflow.conditions import Condition, both, negate, operations
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.measured import Gradients, absent
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.names import backing
from gradwatch.backends.tensorflow.step.accumulation import Accumulator, own_mean
from gradwatch.backends.tensorflow.step.spikes import SpikeJudge
from gradwatch.chain import processors as p
from gradwatch.chain.running import newly_dropped, run_stage
from gradwatch.chain.wrappers import Accumulate, OwnClip


@dataclass(frozen=True)
class ChainResult:
    """From some position to the end of the chain. Each list has an entry for each position."""

    positions: list[Gradients]
    # False past an accumulating stage whose total is not complete.
    reached: list[Condition]
    effects: Effects

    def then(self, rest: "ChainResult") -> "ChainResult":
        return ChainResult(
            self.positions + rest.positions,
            self.reached + rest.reached,
            self.effects + rest.effects,
        )


@dataclass(frozen=True)
class Runner:
    layout: Layout
    accumulators: Mapping[int, Accumulator]
    judges: Mapping[int, SpikeJudge] = field(default_factory=dict)
    # Under replicas that Keras clips one by one: the sum of their clipped gradients.
    clipped_by_replica: Mapping[str, Gradient | None] | None = None

    def run(self, grads: Gradients, usable: Condition, start: int = 0) -> ChainResult:
        """`usable` says whether the gradients may enter an accumulator."""
        positions = [grads]
        for index in range(start, len(self.layout.chain)):
            processor = self.layout.chain[index]
            grads = grads.unscaled()
            if isinstance(processor, Accumulate):
                so_far = ChainResult(positions, [True] * len(positions), [])
                return so_far.then(self._accumulate(index, grads, usable))
            if isinstance(processor, p.CheckGradient):
                usable = both(usable, grads.finite())
            if index in self.judges and index < max(self.accumulators, default=0):
                usable = both(usable, negate(self.judges[index].is_spike(grads)))
            grads = self._stage(index, grads)
            positions.append(grads)
        return ChainResult(positions, [True] * len(positions), [])

    def _stage(self, index: int, grads: Gradients) -> Gradients:
        processor, stage = self.layout.chain[index], self.layout.plan[index]
        if isinstance(processor, OwnClip):
            return self._own_clip(processor, grads)
        result = run_stage(processor, stage, grads)
        if dropped := newly_dropped(stage, grads, result):
            seen = self.layout.seen_dropped
            self.layout.seen_dropped = seen | {index: seen.get(index, frozenset()) | dropped}
        return result

    def _own_clip(self, clip: OwnClip, grads: Gradients) -> Gradients:
        """Measure what the optimizer's clip will do, by running that very code."""
        if self.clipped_by_replica is not None:
            is_last = clip is self.layout.chain[-1]
            return grads.changed(self.clipped_by_replica) if is_last else grads
        pairs = [(gradient, grads.variables[name]) for name, gradient in grads.present.items()]
        clipped = self.layout.adapter.clipped(self.layout.clippers[clip], pairs)
        return grads.changed(dict(zip(grads.present, clipped, strict=True)))

    def _accumulate(self, index: int, grads: Gradients, usable: Condition) -> ChainResult:
        if self.layout.chain[index] is self.layout.own_accumulation:
            inner = self.layout.adapter.inner
            taken = backing(internals.calls_taken(inner))
            complete = tf.equal((taken + 1) % inner.gradient_accumulation_steps, 0)
            return self._only_if(
                complete, index, grads, lambda: self.run(own_mean(inner, grads), usable, index + 1)
            )

        accumulator = self.accumulators[index]
        complete, added = accumulator.add(grads, usable)

        def with_total() -> ChainResult:
            total, resets = accumulator.total(grads)
            rest = self.run(total, True, index + 1)
            return replace(rest, effects=rest.effects + operations(resets))

        rest = self._only_if(complete, index, grads, with_total)
        return replace(rest, effects=rest.effects + added)

    def _only_if(
        self, complete: tf.Tensor, index: int, grads: Gradients, rest: Callable[[], ChainResult]
    ) -> ChainResult:
        """Run the stages after `index` only if the total is `complete`."""
        length = len(self.layout.chain) - index
        nothing = Gradients(
            grads.variables, dict.fromkeys(grads.by_name), absent(len(grads.variables))
        )
        if tf.executing_eagerly():
            return rest() if complete else ChainResult([nothing] * length, [False] * length, [])

        # Only tensors can leave a branch, and the other branch must offer tensors like them.
        needed = {*self.layout.tap_positions, self.layout.handover}
        traced: list[Gradients] = []

        def run_rest() -> Effects:
            chained = rest()
            traced.extend(chained.positions)
            with tf.control_dependencies(chained.effects):
                reached = [tf.identity(r) for r in chained.reached]
            return [reached, [f.norms for f in traced], gradients(tensors.dense)]

        def idle() -> Effects:
            blanks = gradients(lambda _, weight: tf.zeros(weight.shape, weight.dtype.base_dtype))
            return [[tf.constant(False)] * length, [nothing.norms] * length, blanks]

        def gradients(
            make: Callable[[Gradient, tf.Variable], tf.Tensor],
        ) -> list[dict[str, tf.Tensor]]:
            return [
                {name: make(g, backing(f.variables[name])) for name, g in f.present.items()}
                if position in needed
                else {}
                for position, f in enumerate(traced, index + 1)
            ]

        reached, norms, passed = tf.compat.v1.cond(complete, run_rest, idle, strict=True)
        positions = [
            Gradients(f.variables, dict.fromkeys(f.by_name) | tensors_out, norms_out)
            for f, norms_out, tensors_out in zip(traced, norms, passed, strict=True)
        ]
        return ChainResult(positions, list(reached), [reached[0]])
