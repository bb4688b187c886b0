"""The watcher of a training loop in JAX."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradwatch.backends.jax import attaching, internals
from gradwatch.backends.jax.backend import JaxBackend
from gradwatch.backends.jax.compiling import Compiled, Recording
from gradwatch.backends.jax.inspection.inspector import Inspector
from gradwatch.chain.arrays import Array
from gradwatch.recording import watcher
from gradwatch.recording.options import Options

_copy = jax.jit(jnp.copy)  # which takes the host far less time than `jnp.copy` itself


class Watcher(watcher.Watcher):
    _if_unused = (
        "Nothing was recorded: this optimizer was not called, or only by a step that was compiled "
        "before the `with` block. Use watcher.jit(train_step) in place of jax.jit(train_step), and "
        "train with the very optimizer that is watched."
    )

    def __init__(self, folder: Path, optimizer: Any, model: object, options: Options) -> None:
        super().__init__(folder, options)
        self._optimizer = attaching.transformation(optimizer)
        attaching.check_watchable(self._optimizer)
        self._recording: Recording | None = None

    def _attach(self, stack: contextlib.ExitStack) -> JaxBackend:
        hook = stack.enter_context(attaching.hook_of(self._optimizer))
        if hook.backend:
            raise RuntimeError(
                "This optimizer is already being watched. If it serves two models, give each its "
                "own, since gradwatch could not tell their steps apart."
            )
        # One optimizer serves any number of trainings, so only a `with` block can be a trial.
        identity = type(hook)(hook.inner, ()) if self._options.numbered else hook
        versions = {"optax": optax.__version__}
        backend = hook.backend = JaxBackend(identity, hook.chain, hook.links.info(), versions)
        backend.counter = self._options.initial_step
        self._recording = Recording(hook, backend)
        stack.callback(self._detach)
        return backend

    def _detach(self) -> None:
        assert self._recording is not None
        self._recording.hook.backend = None
        self._recording = None

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        try:
            if self._recording and self._recording.hook.calls_back:
                jax.effects_barrier()
        finally:
            stopped = super().__exit__(kind, error, traceback)
        return stopped

    def jit(self, train_step: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """`jax.jit(train_step, **options)`, or `nnx.jit` if the step takes NNX modules.

        The step then records with no call to the host, and has probes and replay.
        """
        if train_step is None:
            return functools.partial(self.jit, **options)
        if not callable(train_step):
            raise TypeError(f"watcher.jit takes the function of one step, but got {train_step!r}.")
        if isinstance(train_step, Compiled) or hasattr(train_step, "lower"):
            raise TypeError(
                "This step is compiled already. Give watcher.jit the plain function, with the "
                "options that jax.jit had."
            )
        return Compiled(train_step, options, self._current)

    def wrap(self, train_step: object) -> NoReturn:
        raise TypeError("In JAX, use watcher.jit(train_step) in place of jax.jit(train_step).")

    def _current(self) -> Recording | None:
        if not self._has_steps and internals.is_eager():
            self._before_wrapped_step()
        recording, options = self._recording, self._options
        wanted = options.replay or options.probe_every
        if recording and self._session and wanted and recording.inspector is None:
            recording.inspector = Inspector(recording.hook, options.replay)
            self._session.inspect_with(recording.inspector)
        return recording

    def _note(self, scalars: Mapping[str, object]) -> None:
        assert self._recording is not None
        if not internals.is_eager():
            raise RuntimeError(
                "watcher.step runs on the host: call it after the compiled step, not inside it."
            )
        copies = self._recording.copies
        values = {name: _scalar(name, value, copies) for name, value in scalars.items()}
        if self._recording.hook.calls_back:
            jax.effects_barrier()  # only then are the calls counted
        self._steps.add(self._recording.backend.calls(), values)

    @staticmethod
    def _fetch(values: list[Array]) -> list[float]:
        return [float(np.asarray(value).item()) for value in values]


def _scalar(name: str, value: Array, copies: Sequence[tuple[Array, Array]]) -> Array:
    """A float, or an array of one number that is not waited for."""
    for original, copy in copies:
        if original is value:
            return copy
    if not isinstance(value, jax.Array):
        return watcher.plain_scalar(name, value, "jnp.mean")
    if value.size != 1:
        raise watcher.no_scalar(name, value.dtype.name, value.shape, "jnp.mean")
    return _copy(value)  # it may be part of a state that the next step is given to donate
