"""Everything that is attached to a model for the length of one `fit`, or until a new `compile`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

from gradwatch.backends.keras.aliases import Logs
from gradwatch.backends.keras.batches import BatchNotes, FitSteps
from gradwatch.backends.keras.fit_frame import FitFrame
from gradwatch.backends.keras_optimizers import optimizers_in
from gradwatch.backends.patches import Patches
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model
from gradwatch.backends.tensorflow.backend import attached
from gradwatch.backends.tensorflow.inspection.inspector import Inspector, can_inspect
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.optimizers import support
from gradwatch.backends.tensorflow.step.state import Settings
from gradwatch.chain.processors import GradientProcessor
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session

_UNUSED = (
    "GradWatch recorded nothing. It sees only the model's own train_step, calling an optimizer "
    "that is an attribute of the model. For other loops, use gradwatch.watch."
)
# A ring holds two calls of the train function, even if each batch calls an optimizer this often.
_CALLS_PER_BATCH = 8
_CACHE = "_gradwatch"


@dataclass(frozen=True)
class _Compiled:
    """Our train function, kept on Keras's own so that a second `fit` need not trace again."""

    key: object
    function: Callable[[tf.data.Iterator], Logs]
    notes: BatchNotes


class Fitting:
    def __init__(
        self,
        model: Model,
        logdir: Path,
        chain: tuple[GradientProcessor, ...],
        options: Options,
        frame: FitFrame,
        finish: Callable[[], None],
    ) -> None:
        """`finish` is called if `fit` turns out to have ended, and must close the session."""
        if current_graph() is not None:
            raise NotImplementedError(
                "GradWatch needs eager execution around fit, and it is turned off. "
                "In graph mode, use gradwatch.watch(logdir, optimizer, session=session)."
            )
        self.model, self.epoch, self._frame, self._finish = model, UNKNOWN, frame, finish
        self._probing = bool(options.probe_every)
        self._optimizers = optimizers_in(model, support.adapter_class)
        if not self._optimizers:
            raise ValueError("GradWatch found no optimizer on the model: compile it with one.")
        self._batches_per_call = internals.steps_per_execution(model)
        settings = Settings(least_room=2 * _CALLS_PER_BATCH * self._batches_per_call)
        with contextlib.ExitStack() as stack:
            self._backends = {
                name: stack.enter_context(attached(optimizer, model, "fit", settings, chain))
                for name, optimizer in self._optimizers.items()
            }
            patches = stack.enter_context(self._patching())
            self._compiled = self._compile(patches, settings.least_room, options)
            self._inspector = self._compiled.notes.inspector
            if self._inspector:
                stack.callback(self._inspector.end)
                for backend in self._backends.values() if options.replay else ():
                    backend.keep_failures(self._inspector.latch)
            self._steps = FitSteps(self._compiled.notes, self._batches_per_call)
            self._train = self._train_function
            patches.set(model, "train_function", self._train)
            self.session = Session(
                logdir,
                self._backends,
                self._steps,
                options,
                stack,
                if_unused=_UNUSED,
                subfolder=self._subfolder,
            )

    @property
    def is_current(self) -> bool:
        """False once a callback has compiled the model again."""
        return self.model.train_function is self._train

    def begin_epoch(self, epoch: int, batch: int = 0) -> None:
        self.epoch = epoch
        self._steps.begin_epoch(epoch, batch)

    def _subfolder(self, name: str) -> str:
        """`compile` gives a model with optimizers of its own a default one too, often unused."""
        working = {
            n for n, backend in self._backends.items() if n != "optimizer" or backend.hook.state
        }
        return "" if working <= {name} else name

    @contextlib.contextmanager
    def _patching(self) -> Iterator[Patches]:
        with Patches() as patches:
            yield patches
            recompiled = not self.is_current
        if recompiled:  # undoing the patches has brought back the function from before that
            self.model.make_train_function(force=True)

    def _compile(self, patches: Patches, least_room: int, options: Options) -> _Compiled:
        model = self.model
        model.make_train_function()
        plain = model.train_function
        optimizers = list(self._optimizers.values())
        inspects = bool(options.replay or options.probe_every) and can_inspect(optimizers)
        key = (
            [(b.hook, b.hook.chain_key) for b in self._backends.values()],
            least_room,
            inspects,
            options.replay,
        )
        kept: _Compiled | None = vars(plain).get(_CACHE)
        reusable = kept if kept and kept.key == key else None
        inspector = Inspector(model, optimizers, in_fit=True) if inspects and not reusable else None
        xla = bool(model.jit_compile) and not model.run_eagerly
        notes = reusable.notes if reusable else BatchNotes(self._optimizers, least_room, inspector)
        notes.listener.listen(patches, model, self._optimizers)
        patches.set(model, "train_step", notes.wrap(model.train_step, xla=xla))
        if reusable:
            return reusable
        for name in ("train_function", "train_tf_function"):
            if hasattr(model, name):
                patches.set(model, name, None)
        with Patches() as meanwhile:
            if inspector:  # it compiles the step with XLA itself
                meanwhile.set(model, internals.JIT_COMPILE, False)
            if inspector and xla and self._batches_per_call == 1:
                # A graph around XLA would run it on another thread, for a millisecond more.
                meanwhile.set(model, internals.RUN_EAGERLY, True)
            model.make_train_function()
        vars(plain)[_CACHE] = compiled = _Compiled(key, model.train_function, notes)
        return compiled

    def _train_function(self, iterator: tf.data.Iterator) -> Logs:
        if not self._frame.is_caller(1) and self._frame.has_ended():
            self._finish()
            self.session.close()  # waits, if the drain's thread got there first
            return self.model.train_function(iterator)
        try:
            # Only now has every callback had its chance to restore a checkpoint.
            if not self.session.has_started:
                self.session.start(self.epoch, self._frame.has_ended, self._finish)
                if self._inspector:
                    self._inspector.begin(probing=self._probing)
                    self.session.inspect_with(self._inspector)
            logs = self._compiled.function(iterator)
            self._steps.after_call()
            self.session.after_steps(self._batches_per_call)
        except (StopIteration, tf.errors.OutOfRangeError):
            # The data ran out, and `fit` goes on. Keras 3.8 and older count that as an update.
            self.session.accept_counters()
            raise
        except BaseException:
            if self._frame.is_caller(1) and self._frame.in_fit:
                self._finish()
            raise
        return logs
