"""The life cycle of recording. The callback and `watch` only attach backends, and feed this."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gradwatch.chain.problems import NonFiniteGradientError, warn
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.backend import Backend
from gradwatch.recording.drain import Drain
from gradwatch.recording.inspections import Inspections, Inspector
from gradwatch.recording.metrics import Fetch, as_floats, single_numbers
from gradwatch.recording.options import Options
from gradwatch.recording.reacting.reactions import Reactions
from gradwatch.recording.reacting.workers import STEPS_BETWEEN_TURNS
from gradwatch.recording.recorder import Recorder
from gradwatch.recording.step_info import StepSource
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
        self._steps = self._steps_drained = 0
        # The first step is drained at once, which shows how many calls a step makes.
        self._steps_that_fit = 1.0
        self._closing, self._closed = threading.Lock(), False
        self._attached = attached.pop_all()

    @property
    def has_started(self) -> bool:
        return self._drain is not None

    @property
    def has_recorded(self) -> bool:
        return any(recorder.recorded for recorder in self._recorders)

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
        except Exception:
            self.close()
            raise
        for recorder in self._recorders:
            recorder.start(epoch)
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
        self._steps += count
        together = self._lockstep and self._steps % STEPS_BETWEEN_TURNS < count
        if together or self._steps - self._steps_drained >= self._steps_that_fit:
            self._flush()
        if together or not self._lockstep:
            self._report()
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
            try:
                if values := single_numbers(logs or {}):
                    recorder.metrics.add(recorder.backend.calls(), values, fetch)
            except Exception as error:  # whatever the logs hold, training must go on
                recorder.warn_of_metrics(error)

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
        explained = self.has_recorded or any(recorder.has_warned for recorder in self._recorders)
        if not explained and (self._steps or any(r.counter_moved() for r in self._recorders)):
            warn(self._if_unused)
        if error:
            raise error

    def _flush(self) -> None:
        if self._drain:
            self._drain.flush()

    def _report(self) -> None:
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
        for messages in (*(r.warnings for r in self._recorders), self.reactions.warnings):
            while messages:
                warn(messages.popleft())

    def _take_error(self) -> NonFiniteGradientError | None:
        for recorder in self._recorders:
            if error := recorder.alarms.take_error(recorder.folder()):
                recorder.backend.release()
                return error
        return None

    def _drain_all(self, idle: bool, closing: bool) -> None:
        steps, patient = self._steps, self._source.describes_every_call
        try:
            for recorder in self._recorders:
                recorder.alarms.held = recorder.backend.is_holding()
            for recorder, infos in zip(self._recorders, self._source.collect(), strict=True):
                written = recorder.drain(infos, idle=idle, patient=patient, closing=closing)
                self.reactions.on_written(recorder, written)
        except Exception as error:  # whatever went wrong with observing, training must go on
            message = f"gradwatch could not record some steps, and training goes on: {error!r}"
            self._recorders[0].warn_once(message, "failure")
        self._steps_drained = steps
        if self.has_recorded:
            self._steps_that_fit = (
                min(r.backend.room() / r.calls_a_step for r in self._recorders) / 2
            )
