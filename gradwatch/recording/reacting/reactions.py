"""What is done about a run while it trains: tell its findings, stop it, and forward it."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import tell
from gradwatch.events.untrusted import printable
from gradwatch.recording.held_warnings import HeldWarnings
from gradwatch.recording.options import Options
from gradwatch.recording.reacting.checker import Checker
from gradwatch.recording.reacting.forwarding.forwarder import Forwarder
from gradwatch.recording.reacting.workers import STEPS_BETWEEN_TURNS, Agreement
from gradwatch.recording.recorder import Recorder
from gradwatch.recording.writing.blocks import Steps

_SECONDS_FOR_THE_LAST_CALLS = 10.0


class Reactions:
    """One for each `fit` or `with` block. It outlasts a session that a new `compile` ends."""

    def __init__(self, options: Options) -> None:
        self._options = options
        asked = options.on_finding, options.stop_on, options.log_to
        self.are_on = any(option is not None for option in asked)
        # The trainer's own, which may hold a tracker's run.
        self.loggers: Sequence[object] = ()
        # Asks the loop to end. It is called on the training thread, after each step from then on.
        self.stop: Callable[[], None] = lambda: None
        self.stopped_by: Finding | None = None
        self.warnings = HeldWarnings()
        self._reason: Finding | None = None
        self._steps = self._nans = 0
        self._has_started = self._is_closed = False
        self._recorders: list[Recorder] = []
        self._agreement: Agreement | None = None
        self._checker: Checker | None = None
        self._forwarder: Forwarder | None = None
        self._caller: _Caller | None = None

    def start(self, recorders: Sequence[Recorder], folder: Path) -> None:
        """Each session calls this, on the training thread."""
        options, backend = self._options, recorders[0].backend
        self._recorders += recorders if self.are_on else ()
        if self._has_started or not self.are_on:
            return
        self._has_started, self._folder = True, folder
        if options.stop_on and (store := backend.store()):
            warn = functools.partial(self.warnings.add, topic="workers")
            self._agreement = Agreement(store, backend.is_chief, warn)
        if not backend.is_chief:
            return
        self._checker = Checker(self._on_finding, self.warnings.add)
        if options.on_finding is not None:
            self._caller = _Caller(options.on_finding, self.warnings.add)
        if options.log_to is not None:
            self._forwarder = Forwarder(options.log_to, folder.name, self.loggers, self.warnings)
            self._forwarder.connect()

    def on_written(self, recorder: Recorder, chains: Sequence[Steps]) -> None:
        """On the drain's thread."""
        if self._checker and chains:
            self._checker.follow(recorder.folder(), recorder.first_step)
        if self._forwarder:
            subfolder = "/".join(recorder.folder().relative_to(self._folder).parts)
            for steps in chains:
                self._forwarder.add_steps(steps, subfolder)

    def decides_to_stop(self, steps: int) -> bool:
        """After that many more `steps`, on the training thread. It is true only once."""
        self._steps += steps
        if self._forwarder:
            self._forwarder.connect()
        if self.stopped_by:
            return False
        if self._agreement is None:
            self.stopped_by = self._reason
        elif self._steps % STEPS_BETWEEN_TURNS < steps:
            self.stopped_by = self._agreement.on(self._reason)
        return self.stopped_by is not None

    def say_why(self, step: int) -> None:
        if self._options.verbose and self._checker and (why := self.stopped_by):
            tell(
                f"gradwatch: stopping after step {step:,}, for the {why.severity} {why.kind!r} "
                f"that began at step {why.step:,}."
            )

    def close(self, *, waiting: bool) -> None:
        """If `waiting`, the run is checked a last time, and what is left is told and sent."""
        was_closed, self._is_closed = self._is_closed, True
        if was_closed or not self._checker:
            return
        if self._reason and not self._steps:
            self.warnings.add(
                "stop_on could not end this loop: call watcher.step() after each step."
            )
        has_finished = False
        try:
            if waiting:
                self._checker.finish()
                has_finished = True
        finally:
            self._checker.close()
            for part in (self._forwarder, self._caller):
                if part:
                    part.close(waiting=has_finished)

    def _on_finding(self, finding: Finding) -> None:
        """On the checker's thread. The stop comes first, since printing can block."""
        level = self._options.stop_on
        if level and self._reason is None and finding.at_least(level):
            self._reason = finding
        if self._forwarder:
            self._forwarder.add_finding(finding)
        if self._options.verbose and self._is_news(finding):
            words = f"{finding.severity} ({finding.kind}): {finding.message} {finding.advice}"
            tell(printable(f"gradwatch: {words}".strip()))
        if self._caller:
            self._caller.add(finding)

    def _is_news(self, finding: Finding) -> bool:
        """The recorder has lines of its own, for the first NaN and for a mistake in the set-up."""
        told = any(finding.kind in recorder.told for recorder in self._recorders)
        self._nans += finding.kind == "non_finite"
        runs = {recorder.folder() for recorder in self._recorders if recorder.has_recorded}
        if finding.kind == "non_finite" and self._nans <= len(runs):
            for recorder in self._recorders:
                told |= recorder.alarms.has_told
                recorder.alarms.has_told = True
        return not told


class _Caller:
    """Calls the user's `on_finding` on a thread of its own, where it can hold up nothing."""

    def __init__(self, function: Callable[[Finding], object], warn: Callable[[str], None]) -> None:
        self._function, self._warn = function, warn
        self._findings: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, name="gradwatch on_finding", daemon=True
        )
        self._thread.start()

    def add(self, finding: Finding) -> None:
        self._findings.put(finding)

    def close(self, *, waiting: bool) -> None:
        self._findings.put(None)
        if waiting:
            self._thread.join(_SECONDS_FOR_THE_LAST_CALLS)
            if self._thread.is_alive():
                self._warn("on_finding is still running, and gradwatch waits no longer for it.")

    def _serve(self) -> None:
        while finding := self._findings.get():
            try:
                self._function(finding)
            except BaseException as error:  # even `sys.exit` would end only this thread
                self._warn(
                    f"on_finding raised {error!r}, and training goes on. To end it, use stop_on."
                )
