"""Calls the optimizer with the chain's result, and runs the stages that follow an update."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Applied, Effects, Gradient, Variable
from gradwatch.backends.tensorflow.conditions import Condition, operations
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.names import backing
from gradwatch.backends.tensorflow.optimizers.adapter import Adjustments, Call, Pairs
from gradwatch.backends.tensorflow.step.accumulation import add_to
from gradwatch.backends.tensorflow.step.chain import ChainResult
from gradwatch.backends.tensorflow.step.replicas import Replicas
from gradwatch.chain import processors as p
from gradwatch.chain.wrappers import AfterUpdate


@dataclass(frozen=True)
class Update:
    layout: Layout
    call: Call
    chained: ChainResult
    overflow: Condition
    replicas: Replicas | None
    # As in `buffer.Recording`.
    gate: tf.Tensor | None

    def prepare(self) -> Callable[[], Applied]:
        """The call of the optimizer. Its all-reduce refuses tensors from both sides of a branch."""
        adapter = self.layout.adapter
        if self.layout.only_observes:
            adjustments = Adjustments()
            gradients = self.replicas.own if self.replicas else [g for g, _ in self.call.pairs]
            variables = [variable for _, variable in self.call.pairs]
        else:
            pairs, adjustments = self._processed()
            gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]
        if self.gate is not None:
            gradients = [self._gated(g, v) for g, v in zip(gradients, variables, strict=True)]

        def on_replica(gradients: list[Gradient | None]) -> Applied:
            return adapter.apply(
                self.call, list(zip(gradients, variables, strict=True)), adjustments
            )

        def apply() -> Applied:
            with adapter.adjusted(adjustments):
                if self.replicas is None:
                    return on_replica(gradients)
                self.replicas.strategy.extended.call_for_each_replica(on_replica, args=(gradients,))
            return None

        return apply

    def _gated(self, gradient: Gradient | None, variable: Variable) -> Gradient | None:
        if gradient is None:
            return None
        gradient = tensors.as_gradient(gradient, backing(variable))
        if not isinstance(gradient, tf.IndexedSlices):
            return tensors.multiply(gradient, self.gate)
        # With no gate, XLA copies the table, but sums the rows once for us and the optimizer.
        is_small = tf.size(gradient.values, tf.int64) >= backing(variable).shape.num_elements()
        gate = tf.cast(tf.where(is_small, 1.0, self.gate), gradient.indices.dtype)
        return tf.IndexedSlices(gradient.values, gradient.indices * gate, gradient.dense_shape)

    def _processed(self) -> tuple[Pairs, Adjustments]:
        raw, final = self.chained.positions[0], self.chained.positions[self.layout.handover]
        means = None
        if self.layout.own_accumulation:
            # Keras gets the micro-batch. The processed mean replaces its own when that is due.
            gradients = {name: raw.by_name[name] for name in final.by_name}
            means = [final.by_name[name] for name, g in gradients.items() if g is not None]
        elif raw.loss_scale is None:
            gradients = dict(final.by_name)
        else:
            gradients = {
                name: None if g is None else tensors.multiply(g, raw.loss_scale)
                for name, g in final.by_name.items()
            }
        if self.overflow is not False:
            gradients = self._with_overflow(gradients)
        kept = [raw.variables[name] for name in gradients]
        adjustments = Adjustments(
            reduced=self.replicas is not None,
            multipliers=self._multipliers(),
            means=means,
            kept=kept if len(kept) < len(raw.variables) else None,
        )
        return list(zip(gradients.values(), kept, strict=True)), adjustments

    def _with_overflow(self, gradients: dict[str, Gradient | None]) -> dict[str, Gradient | None]:
        """The scaler must see an overflow, even one that a stage clipped, dropped or held back."""
        raw = self.chained.positions[0]
        # An eager micro-batch that overflowed left no gradients at the end of the chain.
        if all(gradient is None for gradient in gradients.values()):
            gradients = dict(raw.by_name)
        candidates = [name for name, g in gradients.items() if g is not None and raw.size(name)]
        smallest = min(candidates, key=raw.size)
        poison = tf.where(self.overflow, math.nan, 1.0)
        return gradients | {smallest: tensors.multiply(gradients[smallest], poison)}

    def _multipliers(self) -> dict[int, float]:
        variables = self.chained.positions[0].variables
        multipliers: dict[int, float] = {}
        for index in self.layout.indices_of(p.ScaleUpdate):
            for name, factor in self.layout.plan[index].factors.items():
                if name in variables:
                    key = id(backing(variables[name]))
                    multipliers[key] = multipliers.get(key, 1.0) * factor
        return multipliers

    def accumulate_dropped(self) -> Effects:
        """Keras never gets a variable that a stage drops, but earlier stages need its mean."""
        raw, final = self.chained.positions[0], self.chained.positions[self.layout.handover]
        inner = self.layout.adapter.inner
        return [
            add_to(backing(internals.accumulator(inner, raw.variables[name])), gradient)
            for name, gradient in raw.unscaled().present.items()
            if name not in final.by_name
        ]

    def after(self) -> Effects:
        """As with nested wrappers, the function attached first runs first."""
        done: Effects = []
        for index in reversed(self.layout.indices_of(AfterUpdate)):
            stage, grads = self.layout.chain[index], self.chained.positions[index]
            assert isinstance(stage, AfterUpdate)
            run = _assigning(stage.func) if stage.assigns else stage.func
            with tf.control_dependencies(done):
                done = done + operations([run(grads.variables[name]) for name in grads.by_name])
        return done


def _assigning(func: Callable[[Variable], object]) -> Callable[[Variable], object]:
    def assign(variable: Variable) -> object:
        value = func(variable)
        weight = backing(variable)
        return None if value is None else weight.assign(tf.cast(value, weight.dtype.base_dtype))

    return assign
