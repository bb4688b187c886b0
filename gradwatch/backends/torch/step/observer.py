"""A watcher's part in a step: the raw gradients at the end of `backward`, and the call's entry."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, support
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.step.backward import BackwardTap
from gradwatch.backends.torch.step.hook import Hook
from gradwatch.backends.torch.step.journal import Entry, Journal, Look
from gradwatch.backends.torch.step.marks import Marks
from gradwatch.backends.torch.step.pipeline import Decision
from gradwatch.chain.problems import warn
from gradwatch.chain.wrappers import OwnClip
from gradwatch.events.block import Outcome
from gradwatch.recording.backend import LEAST_SCALE
from gradwatch.recording.measuring.user_stage import UserStage

_NO_BACKWARD = (
    "gradwatch saw no backward pass before optimizer.step(), so `raw` is what the optimizer was "
    "handed, after any clip of your own. That happens when .grad is assigned by hand, with "
    "compiled autograd, and when the optimizer steps inside backward."
)
_HIDDEN_SPIKES = (
    "SkipSpikes gets the gradients after your own clip, which hides spikes from it. Remove that "
    "clip, and attach [SkipSpikes(), GlobalNormClip(...)] instead."
)


class Latch(Protocol):
    """Keeps a failed step for its replay."""

    @property
    def is_armed(self) -> bool: ...

    def keep_if(self, optimizer: Optimizer, failure: Tensor | float) -> None:
        """Before the update. The step has failed if `failure` is NaN or Inf."""


@dataclass
class _Raw:
    """The latest backward pass."""

    look: Look
    # As `Gradients.vector`: still scaled.
    vector: Tensor
    marks: Marks
    learning_rate: Tensor | float
    loss_scale: Tensor | None = None
    # Whether the loss scaler has been asked to step since.
    was_offered: Callable[[], bool] = lambda: False


class StepObserver:
    def __init__(
        self, hook: Hook, journal: Journal, scaler: GradScaler | None, user_stage: UserStage
    ) -> None:
        self._hook, self._journal, self._scaler = hook, journal, scaler
        self._user_stage = user_stage
        # Whether `SkipSpikes` looks past the clip: that of a trainer, whose callback brought it.
        self.judges_raw = False
        self.harmless: contextlib.AbstractContextManager[None] = journal.harmless
        self.latch: Latch | None = None
        # A trainer sets this while it knows that more micro-batches will follow.
        self.expects_more = False
        self._raw: _Raw | None = None
        self._entry: Entry | None = None
        self._trained: object = None
        self._tap = BackwardTap(self._after_backward)
        self._follow()

    def close(self) -> None:
        self._tap.close()

    def settle(self) -> None:
        """A step that the loss scaler skips calls no hook. Only the scaler's own state shows it."""
        if self._raw is None or not self._raw.was_offered():
            return
        raw, self._raw = self._raw, None
        chain, look = self._hook.pipeline.chain, raw.look
        look.details = None
        positions = [look] * (len(chain) + 2)
        entry = Entry(self._journal, chain, positions, raw.learning_rate, raw.loss_scale)
        self._keep_if_failed(entry, raw.loss_scale)
        self._journal.close(entry, Outcome.OVERFLOW, self._hook.pipeline.dropped)

    def decide(self, loss_scale: Tensor | None, overflow: Tensor | bool) -> Decision:
        raw, self._raw = self._raw, None
        if raw and raw.was_offered():
            self._raw, raw = raw, None
            self.settle()
        if raw and not self._journal.pace.calls and self._scaler is None:
            self._find_scaler(raw)
        if raw is None or raw.look.variables is not self._hook.variables:
            grads = self._hook.gradients(loss_scale)
            if raw is None and grads.present and self._hook.advice.is_new(_NO_BACKWARD):
                warn(_NO_BACKWARD)
            raw, is_touched = self._look(grads), False
            raw.marks.prove_no_write(grads.by_name.values())
        else:
            grads, is_touched = self._since(raw, loss_scale)
        pipeline = self._hook.pipeline
        self._entry = entry = self._journal.open(
            pipeline.chain, raw.look, grads, self._rate(), raw.loss_scale, is_touched=is_touched
        )
        entry.found_inf = overflow.clone() if isinstance(overflow, Tensor) else 0.0
        if pipeline.skips_spikes and isinstance(self._user_stage.processor, OwnClip):
            self._mind_the_clip(entry)
        decision = pipeline.decide(grads, entry, overflow)
        self._journal.seal(entry)
        self._keep_if_failed(entry, raw.loss_scale)
        return decision

    def finish(self, decision: Decision) -> None:
        entry, self._entry, self._raw = self._entry, None, None
        if entry:
            self._journal.close(entry, decision.outcome, self._hook.pipeline.dropped)

    def _since(self, raw: _Raw, loss_scale: Tensor | None) -> tuple[Gradients, bool]:
        """The gradients now, and whether the user's code is known to have worked on them."""
        variables, by_name = raw.look.variables, self._hook.unmeasured()
        is_touched = raw.marks.show_change(by_name.values())
        if raw.marks.prove_no_write(by_name.values()) and not is_touched:
            return Gradients(variables, by_name, raw.vector, loss_scale), False
        return Gradients.measure(variables, by_name, loss_scale), is_touched

    def _mind_the_clip(self, entry: Entry) -> None:
        """A clip before the chain leaves no spike to see."""
        if self.judges_raw:
            entry.unclipped = entry.positions[0].norms
        elif self._hook.advice.is_new(_HIDDEN_SPIKES):
            warn(_HIDDEN_SPIKES)

    def _follow(self) -> None:
        """Parameters may have been added, replaced or made since the last step."""
        if (trained := self._hook.trained()) is not self._trained:
            self._trained, self._group = trained, support.main_group(self._hook.optimizer)
            self._tap.follow(self._hook.names.values())

    def _after_backward(self) -> None:
        with torch.set_grad_enabled(False), self.harmless:
            self.settle()
            self._raw = None
            if not self.expects_more and self._hook.trained():
                scale = internals.loss_scale(self._scaler) if self._scaler else None
                self._raw = self._look(self._hook.gradients(scale))

    def _look(self, grads: Gradients) -> _Raw:
        if grads.variables is not self._trained:
            self._follow()
        pipeline = self._hook.pipeline
        may_wait = pipeline.guard.has_checks
        look = self._journal.look(grads, will_update=pipeline.will_update, may_wait=may_wait)
        marks = Marks(grads.by_name.values())
        raw = _Raw(look, grads.vector, marks, self._rate(), grads.loss_scale)
        if self._scaler:
            raw.was_offered = internals.was_offered(self._scaler, self._hook.optimizer)
        return raw

    def _find_scaler(self, raw: _Raw) -> None:
        """One that the user did not name. The first raw gradients were measured without it."""
        self._scaler = support.checked_scaler(internals.scaler_on_stack())
        if self._scaler and (scale := internals.loss_scale(self._scaler)) is not None:
            raw.loss_scale, norms = scale, raw.look.norms
            raw.look.norms = torch.where(norms < 0, norms, norms / scale.to(norms.device))
            raw.look.details = None

    def _rate(self) -> Tensor | float:
        rate = self._hook.optimizer.param_groups[self._group].get("lr")
        if isinstance(rate, Tensor):
            return rate.detach().reshape(()).clone()
        return torch.nan if rate is None else rate

    def _keep_if_failed(self, entry: Entry, loss_scale: Tensor | None) -> None:
        """An overflow is no failure while the loss scaler can still lower its scale."""
        if self.latch and self.latch.is_armed:
            with self.harmless:
                failure = entry.failure()
                if loss_scale is not None and (isinstance(failure, Tensor) or failure):
                    device = getattr(failure, "device", loss_scale.device)
                    failure = torch.where(loss_scale.to(device) <= LEAST_SCALE, failure, 0.0)
                self.latch.keep_if(self._hook.optimizer, failure)
