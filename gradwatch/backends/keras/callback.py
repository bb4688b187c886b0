"""`GradWatch`, the Keras callback."""

import functools
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import keras

from gradwatch.backends.keras.aliases import Logs
from gradwatch.backends.keras.fit_frame import FitFrame
from gradwatch.backends.patches import Patches
from gradwatch.chain.problems import OPEN_BARS
from gradwatch.recording.callback import Callback
from gradwatch.recording.options import Options


class GradWatch(Callback, keras.callbacks.Callback):  # type: ignore[misc]
    """Records every variable's gradient, on every step of `fit`, to the folder `logdir`.

    `processors` are attached for the length of each `fit`. The first step and every
    `detail_every`-th get more stats and a histogram. `initial_step` numbers the first step, where
    the optimizer's own counter cannot. `verbose=False` silences all that it prints.

    The first step, every `probe_every`-th and the last are probed: the data and each layer's output
    are summarised. With `replay`, a step that fails is run again to find the op at fault, and its
    batch is kept as `failed_batch`; `save_batch` also writes that beside the run. If `numbered`,
    each fresh optimizer records to the next free numbered subfolder. Probes and replay need Keras's
    TensorFlow backend.

    `on_finding` is called with each warning or error as it arises, on another thread. `stop_on` is
    "warning" or "error": the first such finding ends `fit` in good order, and is kept as
    `stopped_by`. `log_to` is "wandb", "mlflow" or a `function(metrics, step)`, which is sent the
    global norm, a few more numbers and the findings.
    """

    _frame: FitFrame
    _patches: Patches
    _fitting: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        for earlier in list(_RUNNING):
            if earlier is self or earlier._frame.has_ended():
                earlier._finish()
        self._frame, self._patches = FitFrame(), Patches()
        self._forget()
        self._attach(self._logdir, self._options)
        _RUNNING.add(self)
        if (getattr(self, "params", None) or {}).get("verbose") in (1, "auto"):
            OPEN_BARS.add(id(self))
        self._frame.after_batch_begins(self._patches, self._follow_compile)
        self._frame.guard(self._patches, self.model, self._finish)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._fitting:
            self._fitting.begin_epoch(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._fitting:
            self._fitting.session.add_metrics(logs)
            self._fitting.session.flush()

    def on_train_end(self, logs: Logs = None) -> None:
        OPEN_BARS.discard(id(self))
        self._finish(raising=True)

    def _check_framework(self) -> None:
        _framework()

    def _attach(self, folder: Path, options: Options) -> None:
        arguments = self.model, folder, self._chain, options, self._frame, self._finish
        self._fitting = _framework().Fitting(*arguments)
        self._session = session = self._fitting.session
        session.reactions.stop = functools.partial(setattr, self.model, "stop_training", True)

    def _follow_compile(self, batch: int) -> None:
        """A callback may unfreeze layers and compile again in the middle of `fit`."""
        if self._fitting and not self._fitting.is_current:
            epoch, session, self._fitting = self._fitting.epoch, self._fitting.session, None
            numbered = self._options.numbered and not session.has_started
            try:
                self._close(goes_on=True)
                self._attach(session.folder, replace(self._options, numbered=numbered))
            except BaseException:
                session.close()
                raise
            self._fitting.session.reactions = session.reactions
            self._fitting.begin_epoch(epoch, batch)

    def _finish(self, *, raising: bool = False) -> None:
        _RUNNING.discard(self)
        self._patches.close()
        self._fitting = None
        try:
            self._close(raising=raising)
        finally:
            OPEN_BARS.discard(id(self))
            self._frame.release()

    # `tf_keras` asks these of every callback.
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


def _framework() -> Any:
    """The module whose `Fitting` serves the backend that Keras is set to."""
    if keras.backend.backend() == "tensorflow":
        return import_module("gradwatch.backends.keras.fitting")
    return import_module("gradwatch.backends.keras.others.hook").framework()


# A `fit` that fails before its first batch leaves its callback here, for the next one to finish.
_RUNNING: set[GradWatch] = set()
