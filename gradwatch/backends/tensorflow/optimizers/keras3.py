"""Keras 3's optimizers."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from gradwatch.backends.keras_optimizers import is_overwritten, own_accumulation
from gradwatch.backends.patches import Patches
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Applied, Gradient, Optimizer, Variable
from gradwatch.backends.tensorflow.names import backing
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter, Adjustments, Call, Pairs
from gradwatch.chain.plan import Setting
from gradwatch.chain.wrappers import Accumulate


class KerasAdapter(Adapter):
    method = "apply"
    takes_scaled_gradients = True
    clips_before_summing = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        for worker in self.workers:
            internals.check_keras_optimizer(worker)
            if not worker.gradient_accumulation_steps:
                continue
            if worker is not self.inner:
                raise NotImplementedError(
                    "gradwatch cannot follow gradient_accumulation_steps inside a MultiOptimizer, "
                    "whose parts would update on different steps. Leave it out, and use "
                    "AccumGradOptimizer(multi_optimizer, steps, reduce='mean')."
                )
            if internals.strategy_of(worker).num_replicas_in_sync > 1:
                raise NotImplementedError(
                    "Keras's gradient_accumulation_steps does not work across replicas. Leave it "
                    "out, and use AccumGradOptimizer(optimizer, steps, reduce='mean')."
                )

    def parse(
        self,
        grads: Iterable[Gradient | None],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> Call:
        grads = list(grads)
        if trainable_variables is None:
            trainable_variables = internals.built_variables(self.optimizer)
        variables = list(trainable_variables)
        if grads and len(grads) != len(variables):
            raise ValueError(
                f"The optimizer got {len(grads)} gradients for {len(variables)} variables. "
                "Pass both, in the same order: optimizer.apply(gradients, variables)."
            )
        pairs = list(zip(grads, variables, strict=False))
        return Call(
            [pair for pair in pairs if not is_overwritten(pair[1])],
            [pair for pair in pairs if is_overwritten(pair[1])],
        )

    def apply(self, call: Call, pairs: Pairs, adjustments: Adjustments) -> None:
        pairs = [*pairs, *call.bystanders]
        with contextlib.ExitStack() as stack:
            if adjustments.kept is not None and self.workers != [self.inner]:
                # A MultiOptimizer insists on all its variables, and its parts warn of each None.
                given = {id(variable) for _, variable in pairs}
                pairs += [(None, v) for _, v in call.pairs if id(v) not in given]
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Gradients do not exist")
            self.original([gradient for gradient, _ in pairs], [variable for _, variable in pairs])

    def build(self, call: Call) -> None:
        if not self.optimizer.built:
            self.optimizer.build([variable for _, variable in (*call.pairs, *call.bystanders)])
            self.optimizer.built = True

    def counter(self, call: Call | None) -> Variable:
        return backing(internals.calls_taken(self.inner))

    def learning_rate(self) -> tf.Tensor | float | None:
        return max(self.workers, key=_weight_count).learning_rate

    def variables(self) -> list[Variable]:
        return [v for v in internals.built_variables(self.inner) if not is_overwritten(v)]

    def loss_scale(self) -> tf.Tensor | float | None:
        scaled = self.skips_overflow or self.optimizer.loss_scale_factor is not None
        # Through the class, since `fit` listens on the instance for the step's loss.
        return type(self.optimizer).scale_loss(self.optimizer, 1.0) if scaled else None

    @property
    def skips_overflow(self) -> bool:
        return isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer)

    def refused_update(self, before: tf.Tensor, after: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        return tf.equal(before, after)

    def own_accumulation(self) -> Accumulate | None:
        return own_accumulation(self.inner)

    def clipped(self, clipper: Optimizer, pairs: Pairs) -> list[Gradient | None]:
        own = {id(backing(variable)) for variable in internals.built_variables(clipper)}
        mine = [gradient for gradient, variable in pairs if id(backing(variable)) in own]
        results = iter(getattr(clipper, internals.CLIP)(mine) if mine else ())
        return [next(results) if id(backing(v)) in own else g for g, v in pairs]

    @contextlib.contextmanager
    def adjusted(self, adjustments: Adjustments) -> Iterator[None]:
        with Patches() as patches:
            for worker in self.workers:
                if adjustments.reduced:
                    patches.set(worker, internals.ALL_REDUCE, list)
                if adjustments.multipliers:
                    _multiply_rates(patches, worker, adjustments.multipliers)
                if worker is not self.inner and _has_none_of(worker, adjustments.kept):
                    patches.set(worker, "apply", lambda *arguments: None)
            if adjustments.means is not None:
                clip, means = getattr(self.inner, internals.CLIP), list(adjustments.means)
                patches.set(self.inner, internals.CLIP, lambda own_means: clip(means))
            yield

    def settings(self) -> Mapping[str, Setting]:
        if self.workers != [self.inner]:
            return {"parts": ", ".join(type(worker).__name__ for worker in self.workers)}
        return super().settings()


def _weight_count(worker: Optimizer) -> int:
    return sum(backing(v).shape.num_elements() for v in internals.built_variables(worker))


def _has_none_of(worker: Optimizer, kept: Sequence[Variable] | None) -> bool:
    own = {id(backing(variable)) for variable in internals.built_variables(worker)}
    return kept is not None and not any(id(backing(variable)) in own for variable in kept)


def _multiply_rates(patches: Patches, worker: Optimizer, multipliers: Mapping[int, float]) -> None:
    """Give each variable its own learning rate, for its update and for decoupled weight decay."""
    update, decay = worker.update_step, getattr(worker, internals.DECAY)
    rate = getattr(worker, internals.CURRENT_RATE)
    # Replicas take turns in `decay_by_group`, so it sets this and never nests a patch.
    decay_factor = 1.0

    def factor_of(variable: Variable) -> float:
        return multipliers.get(id(backing(variable)), 1.0)

    def decay_by_group(variables: Sequence[Variable]) -> None:
        nonlocal decay_factor
        groups = defaultdict(list)
        for variable in variables:
            groups[factor_of(variable)].append(variable)
        for factor, group in groups.items():
            decay_factor = factor
            decay(group)
        decay_factor = 1.0

    def update_step(
        gradient: Gradient | None, variable: Variable, learning_rate: tf.Tensor
    ) -> Applied:
        factor = factor_of(variable)
        return update(gradient, variable, learning_rate if factor == 1 else learning_rate * factor)

    def current_rate() -> tf.Tensor:
        return rate() if decay_factor == 1 else rate() * decay_factor

    patches.set(worker, "update_step", update_step)
    patches.set(worker, internals.DECAY, decay_by_group)
    patches.set(worker, internals.CURRENT_RATE, current_rate)
