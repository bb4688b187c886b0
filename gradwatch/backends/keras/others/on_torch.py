"""`fit` on torch, which runs one batch at a time and reads rows as for `torch.optim`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from gradwatch.backends.keras.aliases import Model, Variable
from gradwatch.backends.keras.others import fitting, internals
from gradwatch.backends.keras.others.torch_hook import Hook
from gradwatch.backends.keras_optimizers import describe, settings_of
from gradwatch.backends.patches import Patches
from gradwatch.backends.torch import shards
from gradwatch.backends.torch.rows import Reader, as_floats
from gradwatch.backends.torch.stats.audit import audit
from gradwatch.backends.torch.step.journal import Entry, Journal
from gradwatch.chain.arrays import Array
from gradwatch.chain.wrappers import Accumulate
from gradwatch.events.block import Outcome, Records
from gradwatch.events.manifest import Audit
from gradwatch.recording.backend import Rows
from gradwatch.recording.measuring.user_stage import UserStage


class _Reader(Reader):
    def _facts(self, entries: Sequence[Entry], shift: int) -> Records:
        """Keras's counter takes in micro-batches too, and gives back those of a spike."""
        start, facts = self.iterations, super()._facts(entries, shift)
        gathered = sum(s.niter - 1 for s in entries[0].chain if isinstance(s, Accumulate))
        is_spike = (facts["check"] >= 0) & (facts["streak"] == 0)
        counted = np.isin(facts["outcome"], (Outcome.APPLIED, Outcome.ACCUMULATED))
        moves = counted - gathered * is_spike
        facts["iterations"] = start + np.cumsum(moves)
        facts["iterations_before"] = facts["iterations"] - moves
        self.iterations = int(facts["iterations"][-1])
        return facts


class _Backend:
    """See `gradwatch.recording.backend.Backend`."""

    in_lockstep = False
    store = staticmethod(shards.store)

    def __init__(self, hook: Hook, model: Model) -> None:
        self.optimizer, self.model, self.is_chief = hook.inner, model, shards.is_chief()
        self._hook, self._journal = hook, Journal(1)
        self._reader: _Reader | None = None

    def start(self, detail_every: int) -> None:
        self._hook.journal = self._journal = Journal(detail_every)
        versions = {"keras": keras.__version__, "torch": str(torch.__version__)}
        info, count = describe(self.optimizer, settings_of(self.optimizer)), self.iterations()
        self._reader = _Reader(self._journal, info, versions, UserStage(declared=True), count)

    def number_steps(self, offset: int) -> None:
        self._journal.pace.offset = offset

    def variables(self) -> dict[str, Variable]:
        trained = internals.built_variables(self.optimizer)
        return dict(zip(self._hook.names.of(trained), trained, strict=True))

    def calls(self) -> int:
        return self._journal.pace.calls

    def iterations(self) -> int:
        return (
            self._reader.iterations if self._reader else int(internals.calls_taken(self.optimizer))
        )

    def room(self) -> float:
        return math.inf

    def fetch(self, before: int) -> list[Rows]:
        return self._reader.fetch(before, list(self._hook.names.variables)) if self._reader else []

    def audit(self, step: int) -> Audit:
        weights = self.model.weights
        names = self._hook.names.of(weights)
        return audit(step, {name: v.value for name, v in zip(names, weights, strict=True)}, None)

    def is_holding(self) -> bool:
        return self._hook.pipeline.guard.is_holding

    def release(self) -> None:
        self._hook.pipeline.guard.release()


class Fitting(fitting.Fitting):
    hooks: dict[str, Hook]  # type: ignore[assignment]

    def _attach(self, patches: Patches) -> Mapping[str, _Backend]:
        self._losses = fitting.Losses(self.model, patches, _kept)
        for one in self.hooks.values():
            patches.set(one, "journal", None)
        return {name: _Backend(one, self.model) for name, one in self.hooks.items()}

    def _run(self, *arguments: Any) -> Any:
        self._begin()
        logs = {}
        for batch in arguments[0]:
            self._losses.begin()
            logs = self._plain([batch])
            self._note({name: self._losses.of(name) for name in self.hooks})
        return logs

    _fetch = staticmethod(as_floats)


def _kept(loss: Array) -> Tensor:
    return keras.ops.convert_to_tensor(loss).detach().float().mean()
