"""Brings one backend's rows to one run. Its session calls it."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradwatch.chain.dialects import dialect_for
from gradwatch.events.inspections import Inspection
from gradwatch.events.manifest import Audit
from gradwatch.events.records.history import read_history
from gradwatch.recording.alarms import Alarms
from gradwatch.recording.backend import Backend, Rows
from gradwatch.recording.held_warnings import HeldWarnings
from gradwatch.recording.metrics import Fetch, HeldMetrics, single_numbers
from gradwatch.recording.options import Options
from gradwatch.recording.step_info import StepInfo, annotate
from gradwatch.recording.writing.attempts import Trainee
from gradwatch.recording.writing.blocks import Steps, assemble
from gradwatch.recording.writing.outputs import print_gradients
from gradwatch.recording.writing.resuming import locate

# What gradwatch could not do, in a warning.
RECORD_STEPS, _RECORD_METRICS = "record some steps", "record some metrics"


class Recorder:
    def __init__(self, backend: Backend, folder: Callable[[], Path], options: Options) -> None:
        self.backend, self.folder = backend, folder
        self.alarms = Alarms(backend, options.verbose and backend.is_chief)
        self.warnings = HeldWarnings()
        # What probes and replays found, for the next drain to write. Only the chief keeps them.
        self.documents: deque[Inspection] = deque(maxlen=None if backend.is_chief else 0)
        self.has_recorded = False
        # The kinds of finding that the first probe proved, and that have been printed.
        self.told: set[str] = set()
        # The most calls that one step of the training loop has made.
        self.calls_a_step = 1
        self._options = options
        self._iterations = backend.iterations() or 0
        self._history_of = functools.cache(read_history)
        self._trainee: Trainee | None = None

    def start(self, epoch: int) -> None:
        self.backend.start(self._options.detail_every)
        # The calls that had finished at the last drain, that it took, and that have had an info.
        self._seen = self._drained = self._described = self.backend.calls()
        self._metrics = HeldMetrics(self._seen)
        self._iterations, self._epoch = self.backend.iterations() or 0, epoch
        self._place()

    @property
    def first_step(self) -> int:
        return self._start.step

    @property
    def last_step(self) -> int:
        return self._drained - 1 + self._offset

    def counter_moved(self) -> bool:
        return (self.backend.iterations() or 0) != self._iterations

    def accept_counter(self) -> None:
        self._iterations = self._start.attempt.iterations = self.backend.iterations() or 0

    def add_metrics(self, logs: Mapping[Any, Any], fetch: Fetch) -> None:
        with self.warnings.trying_to(_RECORD_METRICS):
            if values := single_numbers(logs):
                self._metrics.add(self.backend.calls(), values, fetch)

    def drain(
        self, infos: list[StepInfo], *, idle: bool, patient: bool, closing: bool
    ) -> list[Steps]:
        """Write the finished calls, and return them.

        Unless training is `idle`, a call's info may be on its way. So a call without one waits for
        the next drain or, if `patient`, until the info comes.
        """
        calls = self.backend.calls()
        overdue = self._drained if patient else self._seen
        limit = calls if idle else max(overdue, infos[-1].calls if infos else 0)
        scalars = self._with_scalars(infos)
        with self.warnings.trying_to(_RECORD_METRICS):
            scalars += self._metrics.collect()
        fetched, by_chain = self.backend.fetch(limit), dict[int, list[Rows]]()
        for rows in fetched:
            by_chain.setdefault(id(rows.manifest), []).append(rows)
        if fetched and not self.has_recorded:
            self._confirm_start(fetched)
        chains = [self._assemble(parts, infos) for parts in by_chain.values()]
        if RECORD_STEPS not in self.warnings.topics:  # which would be the cause of a gap
            self._check_complete(chains, limit - self._drained, idle=idle)
        if chains:
            self._iterations = int(chains[-1].facts["iterations"][-1])
        audit, damage = self.alarms.audit(limit - 1 + self._offset, urgent=closing)
        if damage:
            self.warnings.add(damage, "damage")
        try:
            if self.backend.is_chief:
                self._write(chains, scalars, audit, closing=closing)
        except OSError as error:
            self.warnings.add(
                f"gradwatch cannot write to {str(self.folder())!r}: {error.strerror or error}. "
                "Training goes on. Steps are missing from the run until writing works again.",
                "write",
            )
        self._seen, self._drained = calls, limit
        return chains

    def _with_scalars(self, infos: Sequence[StepInfo]) -> list[StepInfo]:
        """The infos that have plain scalars. A loss becomes one if its step is already written."""
        found, before = [], self._described
        for info in infos:
            if before < info.calls <= self._drained and info.loss is not None:
                found.append(info._replace(scalars={**info.scalars, "loss": info.loss}))
            elif info.scalars:
                found.append(info)
            if info.calls - before > self.calls_a_step:
                self.calls_a_step = info.calls - before
            before = info.calls
        self._described = before
        return found

    def _place(self) -> None:
        """Find the step of the next call that is drained."""
        backend, variables = self.backend, self.backend.variables()
        owners = [owner for owner in (*variables.values(), backend.model) if owner is not None]
        names, optimizer = frozenset(variables), backend.optimizer
        trainee = Trainee(self.folder(), self._iterations, self._epoch, names, optimizer, owners)
        if trainee != self._trainee:
            self._trainee = trainee
            self._start = locate(trainee, self._options.initial_step, self._history_of)
            self._offset = self._start.step - self._drained
            backend.number_steps(self._offset)

    def _confirm_start(self, parts: Sequence[Rows]) -> None:
        """A checkpoint may have been restored since `start`, or as the optimizer was built."""
        first = min((rows.facts[0] for rows in parts), key=lambda facts: int(facts["call"]))
        lost = int(first["call"]) - self._drained  # to a ring that overran
        before = int(first["iterations_before"]) - lost
        self._iterations = max(self._iterations if lost else 0, before)
        self._place()
        self._history_of.cache_clear()
        if self._start.warning and self.backend.is_chief:
            self.warnings.add(self._start.warning)

    def _assemble(self, parts: Sequence[Rows], infos: list[StepInfo]) -> Steps:
        with np.errstate(all="ignore"):
            steps = assemble(parts, self._offset)
        annotate(steps.block.steps, steps.facts["call"], infos)
        self.has_recorded = True
        self.alarms.inspect(steps)
        if self.backend.is_chief:
            print_gradients(steps)
        return steps

    def _check_complete(self, chains: Sequence[Steps], expected: int, *, idle: bool) -> None:
        has_unseen = idle and not self.has_recorded and self.counter_moved()
        if sum(len(steps.facts) for steps in chains) < expected:
            self.warnings.add(
                f"More than {self.backend.room()} steps ran before gradwatch could fetch them, and "
                "the earliest are missing from the run. Call watcher.step() more often."
            )
        elif len(chains) == 1 and self.backend.iterations() is not None:
            facts = chains[0].facts
            counted = np.append(self._iterations, facts["iterations"][:-1])
            has_unseen = bool((facts["iterations_before"] > counted).any())
        if has_unseen:
            fix = dialect_for(self.backend.optimizer).unseen_steps
            self.warnings.add(f"The optimizer took steps that gradwatch did not see. {fix}")

    def _write(
        self,
        chains: Sequence[Steps],
        scalars: Sequence[StepInfo],
        audit: Audit | None,
        *,
        closing: bool,
    ) -> None:
        attempt = self._start.attempt
        assert self._trainee
        for steps in chains:
            attempt.iterations = self._iterations
            attempt.add(steps, self._trainee, self.warnings.add)
        if not (self.documents or (self.has_recorded and attempt.writer)):
            return
        writer = attempt.open()
        while self.documents:
            writer.add_inspection(self.documents.popleft())
        for info in scalars:
            step = max(info.calls - 1 + self._offset, self._start.step)
            writer.add_scalars(step, info.wall_time, info.scalars)
        if audit:
            writer.add_audit(audit)
        if closing:
            writer.repeat_manifest()
        writer.flush()
