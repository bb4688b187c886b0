"""Notices that `fit` has ended with an exception, of which Keras tells no callback.

Keras gives a callback no way to reach `fit` or the other callbacks, so this finds both on the
stack. If they are not found, as when a program drives the callbacks by hand, nothing is guarded:
steps still reach the disk, but an exception leaves the hook on until the callback is used again.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras

from gradwatch.backends.keras.aliases import Model
from gradwatch.backends.patches import Patches
from gradwatch.recording.frames import Running

_CALLBACK_EVENTS = (
    "on_epoch_begin",
    "on_epoch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_train_end",
)


class FitFrame:
    """The call that is running our `on_train_begin`, found on the stack."""

    def __init__(self) -> None:
        self._callbacks: keras.callbacks.CallbackList = None
        self._frame: FrameType | None = None
        frame: FrameType | None = sys._getframe()
        while frame:
            caller = (
                frame.f_locals.get("self") if frame.f_code.co_name == "on_train_begin" else None
            )
            if any(kind.__name__ == "CallbackList" for kind in type(caller).__mro__):
                self._callbacks, self._frame = caller, frame.f_back
                break
            frame = frame.f_back
        # False if the user drives the callbacks by hand, from a function that may return.
        self.in_fit = self._frame is not None and self._frame.f_code.co_name == "fit"
        self._running = Running(self._frame)

    def release(self) -> None:
        """The frame holds the training data, which must not live as long as the callback does."""
        self._callbacks = self._frame = None
        self._running.release()

    def has_ended(self) -> bool:
        return self.in_fit and self._running.has_ended()

    def is_caller(self, depth: int) -> bool:
        return sys._getframe(depth + 1) is self._frame

    def guard(self, patches: Patches, model: Model, on_error: Callable[[], None]) -> None:
        """Call `on_error` as an exception leaves a callback or validation on its way out of `fit`.

        With the train function, that covers all but microseconds. `has_ended` covers those.
        """
        if not self.in_fit:
            return
        targets = [(self._callbacks, event) for event in _CALLBACK_EVENTS]
        for target, name in [*targets, (model, "evaluate"), (model, "reset_metrics")]:
            patches.set(target, name, self._guarded(getattr(target, name), on_error))

    def _guarded(
        self, func: Callable[..., Any], on_error: Callable[[], None]
    ) -> Callable[..., Any]:
        @functools.wraps(func)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return func(*args, **kwargs)
            except BaseException:
                if self.is_caller(1):
                    on_error()
                raise

        return guarded

    def after_batch_begins(self, patches: Patches, action: Callable[[int], None]) -> None:
        """Run `action(batch)` once all callbacks have had their turn before a batch."""
        if self._callbacks is None:
            return
        begin = self._callbacks.on_train_batch_begin

        def on_train_batch_begin(batch: int, logs: object = None) -> None:
            begin(batch, logs)
            action(batch)

        patches.set(self._callbacks, "on_train_batch_begin", on_train_batch_begin)
