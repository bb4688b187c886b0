"""The watcher of a custom training loop."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Model, Optimizer
from gradwatch.backends.tensorflow.backend import TensorFlowBackend, attached
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.inspection.inspector import Inspector, can_inspect
from gradwatch.backends.tensorflow.inspection.wrapping import INNER, Wrapped
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.optimizers import support
from gradwatch.backends.tensorflow.stale import retrace
from gradwatch.backends.tensorflow.step.state import Settings
from gradwatch.recording import watcher
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session

P = ParamSpec("P")
Result = TypeVar("Result")


class Watcher(watcher.Watcher):
    _if_unused = (
        "Nothing was recorded: this optimizer was not called, or was called by a step built before "
        "gradwatch was attached. In graph mode, call apply_grad_processors(optimizer, []) before "
        "minimize."
    )

    def __init__(
        self,
        folder: Path,
        optimizer: Optimizer,
        model: Model,
        options: Options,
        session: tf.compat.v1.Session = None,
    ) -> None:
        super().__init__(folder, options)
        self._optimizer, self._model, self._settings = optimizer, model, Settings(session=session)
        self._inspector: Inspector | None = None
        support.make_adapter(optimizer)
        hook = Hook.find(optimizer)
        built_in_graph = hook and hook.state and hook.state.memory.graph is not None
        if session is None and (current_graph() is not None or built_in_graph):
            raise ValueError("In graph mode, watch needs the session: pass session=session.")

    def _attach(self, stack: contextlib.ExitStack) -> TensorFlowBackend:
        if self._settings.session is not None:
            stack.enter_context(self._settings.session.graph.as_default())
        backend = stack.enter_context(
            attached(self._optimizer, self._model, "loop", self._settings)
        )
        if not (backend.hook.state and backend.hook.state.buffers):
            retrace(self._model)  # for `train_on_batch`
        self._backend = backend
        stack.callback(self._end_inspecting)
        return backend

    def _end_inspecting(self) -> None:
        inspector, self._inspector = self._inspector, None
        if inspector:
            inspector.end()

    def wrap(self, train_step: Callable[P, Result]) -> Callable[P, Result]:
        """`train_step`, showing gradwatch its arguments. That turns on probes and replay."""
        if not callable(train_step):
            raise TypeError(f"watcher.wrap takes the function of one step, but got {train_step!r}.")
        wrapped = Wrapped(train_step)

        @functools.wraps(train_step, updated=())
        def step(*args: P.args, **kwargs: P.kwargs) -> Result:
            if tf.inside_function():
                raise RuntimeError("Wrap the tf.function, and not the other way round.")
            self._before_wrapped_step()
            if self._session is None or not (inspector := self._inspect(self._session)):
                return train_step(*args, **kwargs)
            self._session.replay_others()
            result: Result = wrapped.run(inspector, args, kwargs)
            return result

        setattr(step, INNER, wrapped.inner)
        return step

    def _inspect(self, session: Session) -> Inspector | None:
        options, hook = self._options, self._backend.hook
        wanted = options.replay or options.probe_every
        if self._inspector is None and wanted and can_inspect([self._optimizer]):
            if not isinstance(hook.inspector, Inspector):
                hook.inspector = Inspector(hook.model, [self._optimizer], in_fit=False)
            self._inspector = hook.inspector
            self._inspector.begin(probing=bool(options.probe_every))
            if options.replay:
                self._backend.keep_failures(self._inspector.latch)
            session.inspect_with(self._inspector)
        return self._inspector

    def _note(self, scalars: Mapping[str, object]) -> None:
        if tf.inside_function():
            raise RuntimeError(
                "watcher.step runs on the host: call it after the tf.function, not inside it."
            )
        values = {name: _scalar(name, value) for name, value in scalars.items()}
        state = self._backend.hook.state
        if state is None or state.memory.graph is not None:
            calls = self._backend.calls()
        else:
            calls = tf.raw_ops.ReadVariableOp(resource=state.calls.handle, dtype=tf.float64)
        self._steps.add(calls, values)
        if self._inspector and self._options.replay and "loss" in values:
            self._inspector.latch.close_if(~tf.math.is_finite(tf.cast(values["loss"], tf.float64)))

    @staticmethod
    def _fetch(values: list[tf.Tensor | float]) -> list[float]:
        places: dict[tf.DType, list[int]] = {}
        for place, value in enumerate(values):
            if not isinstance(value, float | int):
                places.setdefault(value.dtype, []).append(place)
        for group in places.values():
            fetched = tf.raw_ops.Pack(values=[values[place] for place in group]).numpy()
            for place, number in zip(group, fetched.astype(np.float64).tolist(), strict=True):
                values[place] = number
        return list(map(float, values))


def _scalar(name: str, value: tf.Tensor) -> tf.Tensor | float:
    """A float, or a scalar tensor that is not waited for."""
    if isinstance(value, tf.distribute.DistributedValues) and not isinstance(value, tf.Variable):
        raise TypeError(
            f"watcher.step got a value of {name!r} for each replica. "
            "Combine them first, with strategy.reduce."
        )
    if tf.is_symbolic_tensor(value):
        raise TypeError(
            f"watcher.step got {name!r} as a node of a graph. Pass what session.run returned."
        )
    if not tf.is_tensor(value):
        return watcher.plain_scalar(name, value, "tf.reduce_mean")
    value = tf.convert_to_tensor(value)
    if value.dtype == tf.string or any(length != 1 for length in value.shape):
        raise watcher.no_scalar(name, value.dtype.name, value.shape, "tf.reduce_mean")
    return tf.reshape(value, []) if value.shape.rank else value
