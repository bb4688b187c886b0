"""The watcher of a custom training loop."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.backends.torch import shards, support
from gradwatch.backends.torch.backend import TorchBackend, attached
from gradwatch.backends.torch.inspection.inspector import Inspector, inspected
from gradwatch.backends.torch.inspection.rerun.calls import Step
from gradwatch.backends.torch.pausing import is_paused
from gradwatch.backends.torch.rows import as_floats
from gradwatch.backends.torch.stats import tensors
from gradwatch.recording import watcher
from gradwatch.recording.options import Options

P = ParamSpec("P")
Result = TypeVar("Result")


class Watcher(watcher.Watcher):
    _if_unused = (
        "Nothing was recorded: this optimizer's step() was not called. Watch the optimizer that "
        "the loop uses, and with a GradScaler pass it as scaler=."
    )

    def __init__(
        self,
        folder: Path,
        optimizer: Optimizer,
        model: object,
        options: Options,
        scaler: object = None,
    ) -> None:
        super().__init__(folder, options)
        support.checked_model(model)
        support.checked_optimizer(optimizer)
        support.checked_scaler(scaler)
        self._optimizer, self._model, self._scaler = optimizer, model, scaler

    def _attach(self, stack: contextlib.ExitStack) -> TorchBackend:
        self._backend = stack.enter_context(attached(self._optimizer, self._model, self._scaler))
        self._inspector: Inspector | None = None
        # The optimizer's calls at the latest `step`, if there was one.
        self._calls: int | None = None
        return self._backend

    def wrap(self, train_step: Callable[P, Result]) -> Callable[P, Result]:
        """`train_step`, showing gradwatch its arguments. That turns on probes and replay."""
        if not callable(train_step):
            raise TypeError(f"watcher.wrap takes the function of one step, but got {train_step!r}.")
        inner = Step(train_step, uses=[self._scaler])

        @functools.wraps(train_step, updated=())
        def step(*args: P.args, **kwargs: P.kwargs) -> Result:
            if torch.compiler.is_compiling():
                _refuse_compiling()
            if self._session and not is_paused():
                self._before_wrapped_step()
                if self._inspector is None:
                    self._inspector = inspected(self._session, [self._backend], self._options)
            if self._session is None or self._inspector is None:
                return train_step(*args, **kwargs)
            result: Result = self._inspector.run(inner, args, kwargs)
            return result

        return step

    def step(self, **scalars: object) -> None:
        """Call this after each step. `loss` goes with the step, and the rest are plain scalars.

        Tensors are not waited for. This is where `NonFiniteGradientError` is raised.
        """
        if is_paused():  # the wrapped step calls this, and is being replayed
            return
        if self._session:
            self._backend.settle()
        if self._session and self._inspector:
            before, self._calls = self._calls or 0, self._backend.calls()
            if self._calls == before:  # probes count whole steps, and this is a micro-batch
                self._note({name: value for name, value in scalars.items() if value is not None})
                return
        super().step(**scalars)
        if self._session and self._backend.is_holding():
            try:
                self._session.flush()
            finally:
                self.failed_batch = self._session.failed_batch

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        self._backend.settle()
        if self._session and self._calls == 0:
            self._session.after_steps(1)  # so that it warns of an optimizer that is never called
        try:
            return super().__exit__(kind, error, traceback)
        finally:
            if self._inspector:
                self._inspector.close()

    def _note(self, scalars: Mapping[str, object]) -> None:
        values = {name: _held_scalar(name, value) for name, value in scalars.items()}
        self._steps.add(self._backend.calls(), values)
        if self._inspector:
            self._inspector.note_loss(values.get("loss"))

    _fetch = staticmethod(as_floats)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_compiling() -> None:
    """Raised within a trace, the error would only turn compiling off."""
    raise RuntimeError(
        "torch.compile was given a wrapped step. Do it the other way round: "
        "watcher.wrap(torch.compile(train_step))."
    )


def _held_scalar(name: str, value: Tensor) -> Tensor | float:
    """A float, or a scalar tensor that is not waited for, and that the loop cannot change."""
    if not isinstance(value, Tensor):
        return watcher.plain_scalar(name, value, ".mean()")
    if value.numel() != 1 or value.is_complex():
        raise watcher.no_scalar(name, str(value.dtype), value.shape, ".mean()")
    if type(value) is Tensor and tensors.is_on_host(value):
        return float(value.item())
    value = shards.local(value.detach())
    return (value.reshape(()) if value.ndim else value).clone()
