"""A watcher's part in a step: the raw gradients at the end of `backward`, and the call's entry."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, shards, support
from gradwatch.backends.torch.backward import BackwardTap
from gradwatch.backends.torch.gradients import Gradients
from gradwatch.backends.torch.hook import Hook
from gradwatch.backends.torch.journal import Entry, Journal, Look
from gradwatch.backends.torch.pipeline import Decision
from gradwatch.chain.problems import warn
from gradwatch.events.block import Outcome
from gradwatch.recording.backend import LEAST_SCALE

_NO_BACKWARD = (
    "gradwatch saw no backward pass before optimizer.step(), so `raw` is what the optimizer was "
    "handed, after any clip of your own. That happens when .grad is assigned by hand, with "
    "compiled autograd, and when the optimizer steps inside backward."
)


class Latch(Protocol):
    """Keeps a failed step for its replay."""

    @property
    def is_armed(self) -> bool: ...

    def keep(self, optimizer: Optimizer) -> None:
        """The step has failed, and the weights are still those that it saw."""


@dataclass
class _Raw:
    """The latest backward pass. It holds no gradient, which `zero_grad` must be able to free."""

    look: Look
    marks: list[tuple[int, int]]
    learning_rate: Tensor | float
    loss_scale: Tensor | None = None
    was_offered: Callable[[], bool] = lambda: False


class StepObserver:
    def __init__(self, hook: Hook, journal: Journal, scaler: GradScaler | None) -> None:
        self._hook, self._journal, self._scaler = hook, journal, scaler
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
        grads = self._hook.gradients(loss_scale)
        raw, self._raw = self._raw, None
        if raw and raw.was_offered():
            self._raw, raw = raw, None
            self.settle()
        if raw and not self._journal.pace.calls and self._scaler is None:
            self._find_scaler(raw)
        if raw is None or raw.look.variables is not grads.variables:
            if raw is None and grads.present and self._hook.advice.is_new(_NO_BACKWARD):
                warn(_NO_BACKWARD)
            raw = self._look(grads)
        pipeline, is_touched = self._hook.pipeline, raw.marks != _marks(grads)
        self._entry = entry = self._journal.open(
            pipeline.chain, raw.look, grads, self._rate(), raw.loss_scale, is_touched=is_touched
        )
        entry.found_inf = overflow.clone() if isinstance(overflow, Tensor) else 0.0
        decision = pipeline.decide(grads, entry, overflow)
        self._journal.seal(entry)
        self._keep_if_failed(entry, raw.loss_scale)
        return decision

    def finish(self, decision: Decision) -> None:
        entry, self._entry, self._raw = self._entry, None, None
        if entry:
            self._journal.close(entry, decision.outcome, self._hook.pipeline.dropped)

    def _follow(self) -> None:
        """Parameters may have been added, replaced or made since the last step."""
        if (trained := self._hook.trained()) is not self._trained:
            self._trained, self._group = trained, support.main_group(self._hook.optimizer)
            self._is_sharded = any(map(shards.is_sharded, trained.values()))
            self._tap.follow(self._hook.names.values())

    def _after_backward(self) -> None:
        with torch.no_grad(), self.harmless:
            self.settle()
            self._raw = None
            if not self.expects_more and self._hook.trained():
                scale = internals.loss_scale(self._scaler) if self._scaler else None
                self._raw = self._look(self._hook.gradients(scale))

    def _look(self, grads: Gradients) -> _Raw:
        if grads.variables is not self._trained:
            self._follow()
        pipeline = self._hook.pipeline
        is_armed = self.latch is not None and self.latch.is_armed and not self._is_sharded
        may_wait = pipeline.guard.has_checks or is_armed
        look = self._journal.look(grads, will_update=pipeline.will_update, may_wait=may_wait)
        raw = _Raw(look, _marks(grads), self._rate(), grads.loss_scale)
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
        """Overflow is how a loss scaler finds its scale."""
        is_kept = self.latch is not None and self.latch.is_armed and entry.has_failed()
        if is_kept and self.latch and (loss_scale is None or loss_scale <= LEAST_SCALE):
            with self.harmless:
                self.latch.keep(self._hook.optimizer)


def _marks(grads: Gradients) -> list[tuple[int, int]]:
    return [(id(gradient), internals.version(gradient)) for gradient in grads.present.values()]
