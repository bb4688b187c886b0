"""What the callbacks of Keras, Lightning and Hugging Face share: their arguments and results."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from gradwatch.causes.finding import Finding
from gradwatch.chain.processors import GradientProcessor, check_processors
from gradwatch.recording.options import Options
from gradwatch.recording.reacting.forwarding.trackers import LogTo
from gradwatch.recording.session import Session
from gradwatch.recording.writing.folders import run_folder


class Callback:
    """Between trainings it holds no session, and so can be copied and pickled."""

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        *,
        processors: Iterable[GradientProcessor] = (),
        detail_every: int = 10,
        initial_step: int | None = None,
        verbose: bool = True,
        probe_every: int | None = 500,
        replay: bool = True,
        save_batch: bool = False,
        numbered: bool = False,
        on_finding: Callable[[Finding], object] | None = None,
        stop_on: Literal["warning", "error"] | None = None,
        log_to: LogTo | None = None,
    ) -> None:
        self._check_framework()
        super().__init__()
        self._logdir = run_folder(logdir)
        self._chain = check_processors(processors)
        recording = detail_every, initial_step, verbose, probe_every, replay, save_batch, numbered
        self._options = Options(*recording, on_finding, stop_on, log_to)
        self._session: Session | None = None
        self._forget()

    @property
    def failed_batch(self) -> object:
        """The first batch that failed in the latest training, in NumPy, once it is replayed."""
        if self._failed_batch is None and self._session:
            return self._session.failed_batch
        return self._failed_batch

    @property
    def stopped_by(self) -> Finding | None:
        """The finding for which `stop_on` ended the latest training."""
        return self._session.reactions.stopped_by if self._session else self._stopped_by

    def _check_framework(self) -> None:
        """Refuse one that cannot be recorded, as early as can be."""

    def _forget(self) -> None:
        self._failed_batch: object = None
        self._stopped_by: Finding | None = None

    def _close(self, *, raising: bool = False, goes_on: bool = False) -> None:
        """As `Session.close`."""
        if (session := self._session) is None:
            return
        try:
            session.close(raising=raising, goes_on=goes_on)
        finally:
            if self._session is session:  # the drain's thread may have got here first
                self._failed_batch, self._stopped_by = self.failed_batch, self.stopped_by
                self._session = None
            if session.has_recorded:
                self._options = replace(self._options, initial_step=None)
