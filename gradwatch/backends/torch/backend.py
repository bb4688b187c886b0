"""A hooked optimizer, as the host sees it: see `gradwatch.recording.backend.Backend`."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from gradwatch.backends.torch import shards, support
from gradwatch.backends.torch.attaching import prepare
from gradwatch.backends.torch.rows import Reader
from gradwatch.backends.torch.stats.audit import audit
from gradwatch.backends.torch.step.hook import Hook
from gradwatch.backends.torch.step.journal import Journal
from gradwatch.backends.torch.step.observer import Latch, StepObserver
from gradwatch.chain.advice import Chain
from gradwatch.chain.equality import same_chain
from gradwatch.chain.problems import warn
from gradwatch.chain.processors import SkipSpikes
from gradwatch.events.manifest import Audit
from gradwatch.recording.backend import Rows
from gradwatch.recording.measuring.user_stage import UserStage

# The updates that each optimizer was seen to make, for those that keep no count.
_ITERATIONS: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def attached(
    optimizer: Optimizer, model: object, scaler: object = None, chain: Chain = ()
) -> Iterator["TorchBackend"]:
    """Hook the optimizer, with `chain` before what it has, for the length of one session."""
    # Accelerate's optimizer knows its scaler.
    scaler = support.checked_scaler(
        getattr(optimizer, "scaler", None) if scaler is None else scaler
    )
    hook = prepare(optimizer, chain, model)
    if hook.is_claimed:
        raise RuntimeError(
            "This optimizer is already being watched. Use one GradWatch or one watch block."
        )
    hook.is_claimed = True
    backend = TorchBackend(hook, hook.model if model is None else model, scaler)
    try:
        if chain and any(same_chain(chain, other) for other in hook.attachments):
            chain = ()
            warn("GradWatch's processors are already attached to the optimizer. They run once.")
        elif chain:
            hook.attachments.insert(0, chain := (*chain,))
            hook.rebuild()
            backend.brings_skipping = any(isinstance(stage, SkipSpikes) for stage in chain)
        yield backend
    finally:
        backend.stop()
        hook.attachments = [other for other in hook.attachments if other is not chain]
        hook.is_claimed = False
        hook.rebuild()
        hook.remove_if_idle()


class TorchBackend:
    # A check is judged on the host, from the same norms in every process.
    in_lockstep = False
    store = staticmethod(shards.store)

    def __init__(self, hook: Hook, model: Module | None, scaler: GradScaler | None) -> None:
        self.optimizer, self.model, self.is_chief = hook.optimizer, model, shards.is_chief()
        self._hook, self._scaler = hook, scaler
        # A trainer may tell more, before `start`.
        self.versions = {"torch": str(torch.__version__)}
        self.user_stage = UserStage()
        self.brings_skipping = False
        self.updates = _ITERATIONS.get(self.optimizer, 0)
        self._reader: Reader | None = None
        self._latch: Latch | None = None
        self._undo = contextlib.ExitStack()

    @property
    def names(self) -> Mapping[str, Tensor]:
        return self._hook.names

    @property
    def chain(self) -> Chain:
        return self._hook.pipeline.chain

    def start(self, detail_every: int) -> None:
        self._journal = Journal(detail_every)
        info, count = support.describe(self.optimizer), self.iterations()
        self._reader = Reader(self._journal, info, self.versions, self.user_stage, count)
        self._is_sharded = any(map(shards.is_sharded, self.names.values()))
        self.observer = StepObserver(self._hook, self._journal, self._scaler, self.user_stage)
        self._hook.observer = self.observer
        self.observer.judges_raw = self.brings_skipping and self.user_stage.processor is not None
        self.observer.latch = self._latch
        self._undo.callback(self.observer.close)
        self._undo.enter_context(self.optimizer.register_load_state_dict_post_hook(self._restore))

    def stop(self) -> None:
        self._undo.close()
        self._hook.observer = None
        self.release()
        if self._reader:
            _ITERATIONS[self.optimizer] = self._reader.iterations

    def _restore(self, optimizer: Optimizer) -> None:
        """Later in a run, a counter that leaps ahead would look like steps that were missed."""
        count, calls = support.own_counter(optimizer), self.calls()
        if count is not None and (
            not calls or count <= self.iterations() + len(self._journal.entries)
        ):
            assert self._reader is not None
            self._reader.restored[calls] = count

    def keep_failures(self, latch: Latch) -> None:
        self._latch = latch
        if self._reader:
            self.observer.latch = latch

    def settle(self) -> None:
        """At the end of a step: record it, if the loss scaler skipped it without a word."""
        if self._reader:
            self.observer.settle()

    def step_number(self) -> int:
        """That of the next call."""
        return self.calls() + self._offset

    def number_steps(self, offset: int) -> None:
        """Processes that share a model must agree on detail steps, and may not on the offset."""
        self._offset = offset
        if not self._is_sharded:
            self._journal.pace.offset = offset
        elif not self.calls():
            self._journal.pace.offset = self.iterations()

    def variables(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.names.items() if p.requires_grad}

    def calls(self) -> int:
        return self._journal.pace.calls if self._reader else 0

    def iterations(self) -> int:
        if self._reader:
            return self._reader.iterations
        count = support.own_counter(self.optimizer)
        return self.updates if count is None else count

    def room(self) -> float:
        return math.inf

    def fetch(self, before: int) -> list[Rows]:
        return self._reader.fetch(before, list(self.names)) if self._reader else []

    def audit(self, step: int) -> Audit:
        return audit(step, self.names, self.model)

    def is_holding(self) -> bool:
        return self._hook.pipeline.guard.is_holding

    def release(self) -> None:
        self._hook.pipeline.guard.release()
