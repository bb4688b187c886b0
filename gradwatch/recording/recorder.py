"""Writes one backend's rows to one run. Its session calls it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradwatch.chain.dialects import dialect_for
from gradwatch.events.inspections import Inspection
from gradwatch.events.manifest import Audit
from gradwatch.events.records.writer import EventWriter
from gradwatch.recording.alarms import Alarms
from gradwatch.recording.backend import Backend, Rows
from gradwatch.recording.metrics import HeldMetrics
from gradwatch.recording.options import Options
from gradwatch.recording.step_info import StepInfo, annotate
from gradwatch.recording.writing.attempts import Trainee, locate
from gradwatch.recording.writing.blocks import Steps, assemble
from gradwatch.recording.writing.outputs import print_gradients, write_summaries


class Recorder:
    def __init__(self, backend: Backend, folder: Callable[[], Path], options: Options) -> None:
        self.backend, self.folder = backend, folder
        self.alarms = Alarms(backend, options.verbose and backend.is_chief)
        # For the training thread to give, so that warning filters and tracebacks work as usual.
        self.warnings: deque[str] = deque()
        # What probes and replays found, for the next drain to write.
        self.documents: deque[Inspection] = deque()
        self.recorded = 0
        # The kinds of finding that the first probe proved, and that have been printed.
        self.told: set[str] = set()
        # The most calls that one step of the training loop has made.
        self.calls_a_step = 1
        self._options = options
        self._iterations = backend.iterations() or 0
        self._warned: set[str] = set()

    def start(self, epoch: int) -> None:
        self.backend.start(self._options.detail_every)
        self._seen = self._drained = self._described = self.backend.calls()
        self.metrics = HeldMetrics(self._seen)
        self._iterations = self.backend.iterations() or 0
        self._place(self._describe(epoch))

    @property
    def first_step(self) -> int:
        return self._start.step

    @property
    def last_step(self) -> int:
        return self._drained - 1 + self._offset

    @property
    def has_warned(self) -> bool:
        return bool(self._warned)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self.warnings.append(message)

    def warn_of_metrics(self, error: Exception) -> None:
        self.warn_once(f"gradwatch could not record some metrics: {error!r}", "metrics")

    def counter_moved(self) -> bool:
        return (self.backend.iterations() or 0) != self._iterations

    def accept_counter(self) -> None:
        self._iterations = self._start.attempt.iterations = self.backend.iterations() or 0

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
        late = self._late_losses(infos) + self._fetch_metrics()
        by_chain: dict[int, list[Rows]] = {}
        for rows in self.backend.fetch(limit):
            by_chain.setdefault(id(rows.manifest), []).append(rows)
        if by_chain and not self.recorded:
            self._confirm_start([rows for parts in by_chain.values() for rows in parts])
        chains = [self._assemble(parts, infos) for parts in by_chain.values()]
        self._check_complete(chains, limit - self._drained, idle=idle)
        audit, damage = self.alarms.audit(limit - 1 + self._offset, urgent=closing)
        if damage:
            self.warn_once(damage, "damage")
        try:
            if self.backend.is_chief and (self.recorded or self.documents):
                self._write(chains, late, audit, closing=closing)
        except OSError as error:
            self.warn_once(
                f"gradwatch cannot write to {str(self.folder())!r}: {error.strerror or error}. "
                "Training goes on. Steps are missing from the run until writing works again.",
                "write",
            )
        self._seen, self._drained = calls, limit
        return chains

    def _late_losses(self, infos: Sequence[StepInfo]) -> list[StepInfo]:
        """`infos`, with each loss whose step is already written among the plain scalars."""
        found = []
        for info in infos:
            if info.loss is not None and self._described < info.calls <= self._drained:
                info = replace(info, scalars={**info.scalars, "loss": info.loss})
            found.append(info)
            self.calls_a_step = max(self.calls_a_step, info.calls - self._described)
            self._described = info.calls
        return found

    def _fetch_metrics(self) -> list[StepInfo]:
        try:
            return self.metrics.collect()
        except Exception as error:  # a trainer's logs can hold anything, and must cost no step
            self.warn_of_metrics(error)
            return []

    def _describe(self, epoch: int) -> Trainee:
        backend, variables = self.backend, self.backend.variables()
        owners = [owner for owner in (*variables.values(), backend.model) if owner is not None]
        return Trainee(
            self.folder(), self._iterations, epoch, frozenset(variables), backend.optimizer, owners
        )

    def _place(self, trainee: Trainee) -> None:
        self._trainee, self._start = trainee, locate(trainee, self._options.initial_step)
        self._offset = self._start.step - self._drained
        self.backend.number_steps(self._offset)

    def _confirm_start(self, parts: Sequence[Rows]) -> None:
        """A checkpoint may have been restored since `start`, or as the optimizer was built."""
        first = min((rows.facts[0] for rows in parts), key=lambda facts: int(facts["call"]))
        lost = int(first["call"]) - self._drained  # to a ring that overran
        before = int(first["iterations_before"]) - lost
        self._iterations = max(self._iterations if lost else 0, before)
        if (trainee := self._describe(self._trainee.epoch)) != self._trainee:
            self._place(trainee)
        if self._start.warning and self.backend.is_chief:
            self.warn_once(self._start.warning)

    def _assemble(self, parts: Sequence[Rows], infos: list[StepInfo]) -> Steps:
        with np.errstate(all="ignore"):
            steps = assemble(parts, self._offset)
        annotate(steps.block.steps, steps.facts["call"], infos)
        self.recorded += len(steps.facts)
        self.alarms.inspect(steps)
        if self.backend.is_chief:
            print_gradients(steps)
        return steps

    def _check_complete(self, chains: Sequence[Steps], expected: int, *, idle: bool) -> None:
        if sum(len(steps.facts) for steps in chains) < expected:
            self.warn_once(
                f"More than {self.backend.room()} steps ran before gradwatch could fetch them, and "
                "the earliest are missing from the run. Call watcher.step() more often."
            )
        elif len(chains) == 1:
            facts = chains[0].facts
            skipped = facts["iterations_before"] > np.append(
                self._iterations, facts["iterations"][:-1]
            )
            if skipped.any() and self.backend.iterations() is not None:
                self._warn_of_unseen_steps()
        for steps in chains:
            self._iterations = int(steps.facts["iterations"][-1])
        if idle and not self.recorded and self.counter_moved():
            self._warn_of_unseen_steps()

    def _warn_of_unseen_steps(self) -> None:
        fix = dialect_for(self.backend.optimizer).unseen_steps
        self.warn_once(f"The optimizer took steps that gradwatch did not see. {fix}")

    def _write(
        self,
        chains: Sequence[Steps],
        infos: Sequence[StepInfo],
        audit: Audit | None,
        *,
        closing: bool,
    ) -> None:
        attempt = self._start.attempt
        if attempt.first_step is None:
            attempt.first_step = self._start.step
        for steps in chains:
            attempt.next_step = int(steps.block.steps["step"][-1]) + 1
            attempt.iterations = self._iterations
            writer, manifest_id = attempt.begin(steps.manifest, self._trainee, self.warn_once)
            writer.add_block(replace(steps.block, manifest_id=manifest_id))
            write_summaries(writer, steps)
        if attempt.writer is None:
            if not self.documents:
                return
            attempt.writer = EventWriter(attempt.folder)
        while self.documents:
            attempt.writer.add_inspection(self.documents.popleft())
        for info in infos:
            if info.scalars:
                step = max(info.calls - 1 + self._offset, self._start.step)
                attempt.writer.add_scalars(step, info.wall_time, info.scalars)
        if audit:
            attempt.writer.add_audit(audit)
        if closing:
            attempt.writer.repeat_manifest()
        attempt.writer.flush()
