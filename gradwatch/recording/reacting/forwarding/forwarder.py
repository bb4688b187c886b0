"""The thread that sends, so that no tracker can slow or stop training."""

import threading
import time
from collections.abc import Callable, Sequence

from gradwatch.causes.finding import Finding
from gradwatch.recording.reacting.forwarding.backlog import Backlog
from gradwatch.recording.reacting.forwarding.trackers import STARTS, LogTo, Tracker, find_tracker
from gradwatch.recording.writing.blocks import Steps

_SECONDS_AT_THE_END = 5.0
# A trainer's logger may start its run late, so the lack of one is told only after this long.
_SECONDS_FOR_A_RUN_TO_START = 30.0


class Forwarder:
    def __init__(
        self, log_to: LogTo, name: str, loggers: Sequence[object], warn: Callable[[str, str], None]
    ) -> None:
        """`name` sets its metrics apart, if another watcher already sends to the same place."""
        self._log_to, self._loggers, self._warn = log_to, loggers, warn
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
        try:
            tracker = find_tracker(self._log_to, self._loggers)
        except Exception as error:  # whatever is wrong with the tracker, training must go on
            self._is_looking = False
            self._warn_of(error)
            return
        if tracker:
            self._is_looking = False
            self._thread = threading.Thread(
                target=self._serve, args=[tracker], name="gradwatch log_to", daemon=True
            )
            self._thread.start()
        elif self._closing.is_set() or time.monotonic() > self._overdue:
            self._warn(
                f"log_to={self._label} found no run, and so has sent nothing. gradwatch starts "
                f"none: before training, call {STARTS[str(self._log_to)]}.",
                "no run",
            )

    def close(self, *, waiting: bool) -> None:
        _OPEN.discard(self)
        self._closing.set()
        if waiting:
            self.connect()
        if waiting and self._thread:
            self._thread.join(_SECONDS_AT_THE_END)
            if self._thread.is_alive():
                self._warn(
                    f"gradwatch did not wait for {self._label}, which is slow to answer and may "
                    "lack the last steps. The run's folder has them all.",
                    "slow tracker",
                )

    def _serve(self, tracker: Tracker) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(tracker.seconds_between_sendings)
            try:
                if len(self._backlog) and (warning := tracker.send(self._backlog)):
                    self._warn(warning, warning)
            except Exception as error:  # it may be back for the next sending
                self._warn_of(error)

    def _warn_of(self, error: Exception) -> None:
        self._warn(
            f"gradwatch could not send to {self._label}, and training goes on: {error!r}", "tracker"
        )


_OPEN: set[Forwarder] = set()
