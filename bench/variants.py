"""The ways of watching a model that are timed against each other."""

import atexit
import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.debug.lib import dumping_callback
from tensorflow.python.framework import op_callbacks

import gradwatch as gw
from bench.models import Workload
from bench.table import Clock, Spent

_WARM_UP = 3
# Low enough that random labels never drive a model into saturation, and its gradients to zero.
_RATE = 1e-5


class Stopwatch(keras.callbacks.Callback):
    """From the end of the warm-up to the end of the epoch, and so through the last write."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch == _WARM_UP - 1:
            self._clock = Clock()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.spent = self._clock.read()


class Trial:
    """A compiled model, to be trained a little at a time between its rivals' turns."""

    def __init__(self, workload: Workload, variant: str, xla: bool, root: Path) -> None:
        self.folder = tempfile.mkdtemp(dir=root)
        self.model, self._data = workload.model(), workload.data()
        self._mode = _MODES.get(variant, lambda folder: contextlib.nullcontext())
        self.callbacks = []
        if variant in ("callback", "chain"):
            self.callbacks = [gw.GradWatch(self.folder, processors=chain() * (variant == "chain"))]
        if variant in _INSPECTIONS:
            self.callbacks = [gw.GradWatch(self.folder, **_INSPECTIONS[variant])]
        if variant in _WRITERS:
            optimizer = by_hand(_WRITERS[variant], self.folder)
        else:
            optimizer = getattr(keras.optimizers, workload.optimizer)(
                _RATE, global_clipnorm=1 if variant == "own clip" else None
            )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.model.compile(optimizer, loss, jit_compile=xla)

    def first_step(self) -> Spent:
        """From `fit` to the end of its first step, which includes the first probe."""
        clock, spent = Clock(), []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: spent.append(clock.read())
        )
        self.fit(1, note)
        return spent[0]

    def time_a_step(self, steps: int) -> Spent:
        stopwatch = Stopwatch()
        self.fit(_WARM_UP + steps, stopwatch)
        return stopwatch.spent.per(steps)

    def fit(self, steps: int, *more: keras.callbacks.Callback) -> None:
        callbacks = [*self.callbacks, *more]
        with self._mode(self.folder):
            self.model.fit(
                self._data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
            )


def chain() -> list[gw.GradientProcessor]:
    scale = gw.ScaleGradient((".*/bias", 2), verbose=False)
    return [gw.CheckGradient(), scale, gw.GlobalNormClip(1), gw.SummaryGradient()]


def by_hand(write: Callable[[str, tf.Tensor, tf.Tensor], None], folder: str) -> keras.Optimizer:
    """Adam, with the logging that people write themselves."""
    writer = tf.summary.create_file_writer(folder)

    class Logging(keras.optimizers.Adam):
        def apply(self, grads: Any, trainable_variables: Any = None) -> None:
            step = tf.cast(self.iterations, tf.int64)
            with writer.as_default():
                for index, gradient in enumerate(grads):
                    write(f"gradient{index}", tf.convert_to_tensor(gradient), step)
            super().apply(grads, trainable_variables)

    return Logging(_RATE)


def write_norm(tag: str, gradient: tf.Tensor, step: tf.Tensor) -> None:
    tf.summary.scalar(tag, tf.norm(gradient), step)


def write_histogram(tag: str, gradient: tf.Tensor, step: tf.Tensor) -> None:
    tf.summary.histogram(tag, gradient, step)
    tf.summary.scalar(f"{tag}/rms", tf.sqrt(tf.reduce_mean(tf.square(gradient))), step)


@contextlib.contextmanager
def check_numerics(folder: str) -> Iterator[None]:
    """This and the debugger are on for the whole process, so only during their own turns."""
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def debugger(folder: str) -> Iterator[None]:
    tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH", circular_buffer_size=-1)
    # Disabling it the public way closes the writer that the traced step still needs.
    callback = dumping_callback._state.dumping_callback.callback
    op_callbacks.add_op_callback(callback)
    atexit.register(op_callbacks.add_op_callback, callback)  # TensorFlow removes it on exit
    yield
    op_callbacks.remove_op_callback(callback)


_INSPECTIONS: dict[str, dict[str, Any]] = {
    "norms only": {"probe_every": None, "replay": False},
    "always probing": {"probe_every": 1},
}
_WRITERS = {"scalar norms": write_norm, "histograms": write_histogram}
_MODES = {"check numerics": check_numerics, "debugger": debugger}
RIVALS = [*_WRITERS, *_MODES]
