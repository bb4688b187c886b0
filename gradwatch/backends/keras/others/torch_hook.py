"""The hook on torch. `apply` hands its gradients to the pipeline that `torch.optim` has too."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from gradwatch.backends.keras.aliases import Optimizer, Variable
from gradwatch.backends.keras.others import hook, internals, optimizers
from gradwatch.backends.keras_optimizers import is_overwritten
from gradwatch.backends.patches import Patches
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.step.journal import Entry, Journal
from gradwatch.backends.torch.step.pipeline import Decision, Pipeline
from gradwatch.chain.plan import Stage
from gradwatch.chain.processors import GradientProcessor
from gradwatch.chain.wrappers import Accumulate, OwnClip
from gradwatch.events.block import Outcome


class _Pipeline(Pipeline):
    """With Keras's own accumulation as its first stage, and Keras's own clip as its last."""

    def __init__(self, hook: "Hook") -> None:
        super().__init__((*hook.before_clip, *hook.clips), [], hook.advice)
        self._hook = hook
        self._accumulators = dict.fromkeys(self._accumulators, self)  # type: ignore[arg-type]
        self.before_clip: Gradients | None = None

    @property
    def lacks_one(self) -> bool:
        inner = self._hook.inner
        return not (int(internals.calls_taken(inner)) + 1) % inner.gradient_accumulation_steps

    def add(self, grads: Gradients) -> Gradients | None:
        """The mean that Keras is about to form. A micro-batch that fails goes on to the check."""
        if not self.lacks_one:
            return grads if self.guard.has_checks and not grads.is_finite else None
        inner, variables = self._hook.inner, self._hook.names.variables
        sums = {
            n: g + internals.accumulator(inner, variables[n]).value
            for n, g in grads.present.items()
        }
        return grads.changed(
            {n: total / inner.gradient_accumulation_steps for n, total in sums.items()}
        )

    def discard_total(self) -> None:
        """A spike may lie in any of the micro-batches, so Keras forgets them all."""
        inner = self._hook.inner
        if steps := inner.gradient_accumulation_steps:
            internals.calls_taken(inner).assign_sub(steps - 1)
            for variable in internals.built_variables(inner):
                if (total := internals.accumulator(inner, variable)) is not None:
                    total.value.zero_()

    def _run(
        self, index: int, processor: GradientProcessor, stage: Stage, grads: Gradients
    ) -> Gradients:
        if not isinstance(processor, OwnClip):
            return super()._run(index, processor, stage, grads)
        self.before_clip = grads
        return grads.changed(optimizers.clipped(self._hook.inner, grads.present))


class Hook(hook.Hook):
    methods = ("apply",)
    journal: Journal | None = None

    def rebuild(self) -> None:
        super().rebuild()
        self.pipeline = _Pipeline(self)
        self._trained: dict[tuple[int, ...], dict[str, Tensor]] = {}
        self._known: dict[int, Variable] = {}

    def apply(
        self,
        optimizer: Optimizer,
        original: Callable[..., Any],
        grads: Any,
        trainable_variables: Any = None,
    ) -> None:
        """Under `jit_compile` the update is still compiled, and our work around it is not."""
        grads = list(grads)
        variables = None if trainable_variables is None else list(trainable_variables)
        decision, entry, handover = self._before(optimizer, grads, variables)
        try:
            if decision is None or decision.outcome != Outcome.SKIPPED:
                original(grads, variables)
        finally:
            self._after(decision, entry, handover)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _before(
        self,
        optimizer: Optimizer,
        grads: Sequence[Tensor | None],
        variables: Sequence[Variable] | None,
    ) -> tuple[Decision | None, Entry | None, Patches]:
        if not optimizer.built and variables:
            optimizer.build(variables)
        variables = internals.built_variables(self.inner) if variables is None else variables
        if len(grads) != len(variables) or all(gradient is None for gradient in grads):
            return None, None, Patches()  # Keras says what is wrong
        pairs = [pair for pair in zip(grads, variables, strict=True) if not is_overwritten(pair[1])]
        weights, scale = self._weights([v for _, v in pairs]), optimizers.loss_scale(optimizer)
        raw = Gradients.measure(
            weights, dict(zip(weights, (g for g, _ in pairs), strict=True)), scale
        )
        pipeline, entry = self.pipeline, None
        # Keras's loss scaler waits for the device to learn the same.
        overflow = optimizer is not self.inner and not raw.is_finite
        if self.journal:
            may_wait = pipeline.guard.has_checks or optimizer is not self.inner
            look = self.journal.look(raw, will_update=pipeline.will_update, may_wait=may_wait)
            rate = keras.ops.convert_to_tensor(self.inner.learning_rate).detach().clone()
            entry = self.journal.open(pipeline.chain, look, raw, rate, scale)
        for stage in () if entry else pipeline.chain:
            self.advice.on_unwatched(stage, hook.TO_WATCH)
        decision = pipeline.decide(raw, entry, overflow)
        if decision.outcome == Outcome.APPLIED and decision.skips_spike():
            pipeline.discard_total()
        if self.journal and entry:
            self.journal.seal(entry)
        final, pipeline.before_clip = pipeline.before_clip or decision.gradients, None
        if decision.outcome != Outcome.APPLIED or not self.changes_gradients:
            return decision, entry, Patches()
        handed = [(final.present.get(name), self.names.variables[name]) for name in weights]
        return decision, entry, optimizers.handing_over(self.inner, handed)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _after(self, decision: Decision | None, entry: Entry | None, handover: Patches) -> None:
        handover.close()
        if decision:
            self.pipeline.finish(decision)
        if decision and entry and self.journal:
            self.journal.close(entry, decision.outcome, self.pipeline.dropped)

    @property
    def changes_gradients(self) -> bool:
        return any(not isinstance(stage, Accumulate) for stage in self.before_clip)

    def _weights(self, variables: Sequence[Variable]) -> dict[str, Tensor]:
        """The same mapping for the same tensors, by which the journal tells one form of row."""
        key = tuple(id(variable.value) for variable in variables)
        if key not in self._trained:
            self._known |= {id(variable): variable for variable in variables}
            known = list(self._known.values())
            self.advise(known)
            self.pipeline.match(self.names.of(known))
            self._trained[key] = dict(
                zip(self.names.of(variables), (v.value for v in variables), strict=True)
            )
        return self._trained[key]
