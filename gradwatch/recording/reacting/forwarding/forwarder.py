"""The thread that sends, so that no tracker can slow or stop training."""

import threading
import time
from collections.abc import Sequence

from gradwatch.causes.finding import Finding
from gradwatch.recording.held_warnings import HeldWarnings
from gradwatch.recording.reacting.forwarding.backlog import Backlog
from gradwatch.recording.reacting.forwarding.trackers import STARTS, LogTo, Tracker, find_tracker
from gradwatch.recording.writing.blocks import Steps

_SECONDS_AT_THE_END = 5.0
# A trainer's logger may start its run late, so the lack of one is told only after this long.
_SECONDS_FOR_A_RUN_TO_START = 30.0


class Forwarder:
    def __init__(
        self, log_to: LogTo, name: str, loggers: Sequence[object], warnings: HeldWarnings
    ) -> None:
        """`name` sets its metrics apart, if another watcher already sends to the same place."""
        self._log_to, self._loggers, self._warnings = log_to, loggers, warnings
        self._name = name if any(other._log_to == log_to for other in list(_OPEN)) else ""
        self._label = repr(log_to) if isinstance(log_to, str) else "the function in log_to"
        self._backlog, self._closing = Backlog(), threading.Event()
        self._thread: threading.Thread | None = None
        self._is_looking = True
        self._overdue = time.monotonic() + _SECONDS_FOR_A_RUN_TO_START
        _OPEN.add(self)

    def add_steps(self, steps: Steps, subfolder: str) -> None:
        self._backlog.add_steps(steps, "/".join(filter(None, [self._name, subfolder])))

    def add_finding(self, finding: Finding) -> None:
        self._backlog.add_finding(finding, self._name)

    def connect(self) -> None:
        """Look for the tracker's run, until there is one. Call this on the training thread."""
        if not self._is_looking:
            return
        tracker, self._is_looking = None, False  # for good, if looking fails
        with self._warnings.trying_to(f"send to {self._label}"):
            tracker = find_tracker(self._log_to, self._loggers)
            self._is_looking = tracker is None
        if tracker:
            self._thread = threading.Thread(
                target=self._serve, args=[tracker], name="gradwatch log_to", daemon=True
            )
            self._thread.start()
        elif self._is_looking and (self._closing.is_set() or time.monotonic() > self._overdue):
            self._warnings.add(
                f"log_to={self._label} found no run, and so has sent nothing. gradwatch starts "
                f"none: before training, call {STARTS[str(self._log_to)]}."
            )

    def close(self, *, waiting: bool) -> None:
        _OPEN.discard(self)
        self._closing.set()
        if waiting:
            self.connect()
        if waiting and self._thread:
            self._thread.join(_SECONDS_AT_THE_END)
            if self._thread.is_alive():
                self._warnings.add(
                    f"gradwatch did not wait for {self._label}, which is slow to answer and may "
                    "lack the last steps. The run's folder has them all."
                )

    def _serve(self, tracker: Tracker) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(tracker.seconds_between_sendings)
            with self._warnings.trying_to(f"send to {self._label}"):
                if len(self._backlog) and (warning := tracker.send(self._backlog)):
                    self._warnings.add(warning)


_OPEN: set[Forwarder] = set()
