"""The life cycle of recording. The callback and `watch` only attach backends, and feed this."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gradwatch.chain.problems import NonFiniteGradientError, warn
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.backend import Backend
from gradwatch.recording.drain import Drain
from gradwatch.recording.inspections import Inspections, Inspector
from gradwatch.recording.metrics import Fetch, as_floats
from gradwatch.recording.options import Options
from gradwatch.recording.reacting.reactions import Reactions
from gradwatch.recording.reacting.workers import STEPS_BETWEEN_TURNS
from gradwatch.recording.recorder import RECORD_STEPS, Recorder
from gradwatch.recording.step_info import StepInfo, StepSource
from gradwatch.recording.writing.folders import check_writable, claimed, numbered_folder


class Session:
    """Records a run for each backend. Call `start`, then `after_steps`, and at last `close`."""

    def __init__(
        self,
        logdir: Path,
        backends: Mapping[str, Backend],
        source: StepSource,
        options: Options,
        attached: contextlib.ExitStack,
        *,
        if_unused: str,
        subfolder: Callable[[str], str] = lambda name: "",
    ) -> None:
        """This takes over `attached`, and closes it last. It warns `if_unused` if no step is seen.

        Only the first step may show which backends work, so `subfolder` is asked late.
        """
        if not options.numbered:
            attached.enter_context(claimed(logdir))
        if any(backend.is_chief for backend in backends.values()):
            check_writable(logdir)

        def folder(name: str) -> Path:
            return self.folder / subfolder(name)

        self._recorders = [
            Recorder(backend, functools.partial(folder, name), options)
            for name, backend in backends.items()
        ]
        self.folder, self._options = logdir, options
        self.reactions = Reactions(options)
        self._source, self._if_unused = source, if_unused
        self._inspections: Inspections | None = None
        self._lockstep = any(backend.in_lockstep for backend in backends.values())
        self._drain: Drain | None = None
        self._thread = threading.get_ident()
        # A buffer is half full at `_flush_at` steps. The first step is drained at once, which
        # shows how many calls a step makes.
        self._steps, self._flush_at = 0, 1.0
        # There is nothing to report between drains, unless a probe is due.
        self._has_drained = False
        self._closing, self._closed = threading.Lock(), False
        self._attached = attached.pop_all()

    @property
    def has_started(self) -> bool:
        return self._drain is not None

    @property
    def has_recorded(self) -> bool:
        return any(recorder.has_recorded for recorder in self._recorders)

    def start(
        self,
        epoch: int = UNKNOWN,
        is_abandoned: Callable[[], bool] = lambda: False,
        on_abandoned: Callable[[], None] = lambda: None,
    ) -> None:
        """Call this just before the first step, once any checkpoint is restored."""
        self._thread = threading.get_ident()
        if self._options.numbered:
            self.folder = numbered_folder(self.folder, [r.backend for r in self._recorders])
        try:
            self.reactions.start(self._recorders, self.folder)
            for recorder in self._recorders:
                recorder.start(epoch)
        except Exception:
            self.close()
            raise
        self._drain = Drain(self._drain_all, is_abandoned, on_abandoned)

    def inspect_with(self, inspector: Inspector) -> None:
        """Turn on probes and replay, as far as the options ask for them."""
        self._inspections = Inspections(inspector, self._recorders, self._options, self._flush)

    def replay_others(self) -> None:
        """Before a step of a custom loop, which may change what another watcher has to replay."""
        if self._inspections:
            self._inspections.replay_others()

    @property
    def failed_batch(self) -> object:
        return self._inspections.failed_batch if self._inspections else None

    def after_steps(self, count: int) -> None:
        """Waits for the device only if a buffer is filling up, which timed drains make rare."""
        self._steps = steps = self._steps + count
        is_turn = self._lockstep and steps % STEPS_BETWEEN_TURNS < count
        if is_turn or steps >= self._flush_at:
            self._flush()
        has_news = self._has_drained or (self._inspections and steps > self._inspections.next_probe)
        if is_turn or (has_news and not self._lockstep):
            self._report()
        if self.reactions.are_on:
            self.stop_if_asked(count)

    def stop_if_asked(self, steps: int) -> None:
        """Call `reactions.stop`, if a finding asks for that by now, after `steps` more steps."""
        reactions = self.reactions
        if reactions.are_on and reactions.decides_to_stop(steps):
            self._flush()
            reactions.say_why(max(recorder.last_step for recorder in self._recorders))
        if reactions.stopped_by:
            reactions.stop()

    def add_metrics(self, logs: Mapping[Any, Any] | None, fetch: Fetch = as_floats) -> None:
        """A trainer's logs, as plain scalars at the last step so far. No tensor is waited for."""
        for recorder in self._recorders if self._drain and not self._closed else ():
            recorder.add_metrics(logs or {}, fetch)

    def flush(self) -> None:
        """Write all steps so far, give the warnings, and raise if a check holds the updates."""
        self._flush()
        self._report()
        if self._drain:
            self.stop_if_asked(0)

    def accept_counters(self) -> None:
        """The optimizers' counters may have moved since the last step, with no step to show."""
        self._flush()
        for recorder in self._recorders:
            recorder.accept_counter()

    def close(self, *, raising: bool = False, goes_on: bool = False) -> None:
        """This is safe from any thread, and twice. With `raising`, a check that tripped raises.

        If training `goes_on`, another session is to take over the `reactions`.
        """
        is_leaving = not (raising or isinstance(sys.exception(), Exception | None))
        try:
            self._close(raising)
        except KeyboardInterrupt:
            is_leaving = True
            raise
        finally:
            if not goes_on:
                is_ours = threading.get_ident() == self._thread
                self.reactions.close(waiting=is_ours and not is_leaving)
                self._give_warnings()

    def _close(self, raising: bool) -> None:
        if self._drain and not self._closed:
            try:
                self._inspect_last(raising)
            finally:
                self._drain.close()
                if self._inspections:
                    self._inspections.close()
        with self._closing:
            if self._closed:
                return
            self._closed = True
            with self._attached:
                error = self._take_error() if raising else None
        for recorder in self._recorders:
            recorder.alarms.farewell(recorder.folder())
        self._give_warnings()
        explained = self.has_recorded or any(r.warnings.topics for r in self._recorders)
        if not explained and (self._steps or any(r.counter_moved() for r in self._recorders)):
            warn(self._if_unused)
        if error:
            raise error

    def _flush(self) -> None:
        if self._drain:
            self._drain.flush()

    def _report(self) -> None:
        self._has_drained = False
        if tripped := any(recorder.alarms.tripped for recorder in self._recorders):
            self._flush()
        if self._inspections and self._steps:
            self._inspections.after_steps(self._steps)
        self._give_warnings()
        if tripped and (error := self._take_error()):
            raise error

    def _inspect_last(self, in_good_order: bool) -> None:
        """Only on the training thread, and never while the user waits for Ctrl-C to work."""
        ours = threading.get_ident() == self._thread
        if self._inspections and ours and not isinstance(sys.exception(), KeyboardInterrupt):
            self._flush()
            self._inspections.after_steps(self._steps, last=in_good_order)

    def _give_warnings(self) -> None:
        for recorder in self._recorders:
            recorder.warnings.give()
        self.reactions.warnings.give()

    def _take_error(self) -> NonFiniteGradientError | None:
        errors = (recorder.alarms.take_error(recorder.folder()) for recorder in self._recorders)
        return next(filter(None, errors), None)

    def _drain_all(self, idle: bool, closing: bool) -> None:
        """On the drain's thread. What fails for one optimizer costs no other its steps."""
        steps, patient = self._steps, self._source.describes_every_call
        infos: Sequence[list[StepInfo]] = [[] for _ in self._recorders]
        with self._recorders[0].warnings.trying_to(RECORD_STEPS):
            for recorder in self._recorders:
                recorder.alarms.held = recorder.backend.is_holding()
            infos = self._source.collect()
        for recorder, own in zip(self._recorders, infos, strict=True):
            with recorder.warnings.trying_to(RECORD_STEPS):
                written = recorder.drain(own, idle=idle, patient=patient, closing=closing)
                self.reactions.on_written(recorder, written)
        rooms = (r.backend.room() / r.calls_a_step for r in self._recorders)
        self._flush_at = steps + (min(rooms) / 2 if self.has_recorded else 1)
        self._has_drained = True
