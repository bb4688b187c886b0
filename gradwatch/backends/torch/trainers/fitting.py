"""What the two trainers' callbacks share: one run of a trainer."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradwatch.backends.torch import support
from gradwatch.backends.torch.backend import TorchBackend, attached
from gradwatch.backends.torch.inspection.inspector import Inspector, inspected
from gradwatch.backends.torch.inspection.rerun.calls import Step
from gradwatch.backends.torch.rows import as_floats
from gradwatch.chain.advice import Chain
from gradwatch.recording.callback import Callback
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session
from gradwatch.recording.step_info import StepInfo
from gradwatch.recording.watcher import HeldSteps

_UNUSED = "Nothing was recorded: the trainer never called its optimizer."


class TrainerCallback(Callback):
    _fitting: "Fitting | None" = None

    def _begin(
        self, optimizers: Sequence[Optimizer], model: Module, scaler: object, global_step: int
    ) -> "Fitting":
        """The trainer's `global_step` counts the calls of all its optimizers."""
        self._finish()
        self._forget()
        options = self._options
        if options.initial_step is None and global_step and len(optimizers) == 1:
            options = replace(options, initial_step=global_step)
        self._fitting = Fitting(self._logdir, optimizers, model, scaler, self._chain, options)
        self._session = self._fitting.session
        for backend in self._fitting.backends:
            backend.updates = backend.updates or global_step // len(optimizers)
        return self._fitting

    def _finish(self, *, raising: bool = False) -> None:
        fitting, self._fitting = self._fitting, None
        try:
            if fitting and fitting.session.has_started:
                fitting.note()
        finally:
            self._close(raising=raising)


class Fitting:
    """With several optimizers, each has a run of its own: `optimizer_0`, `optimizer_1`, ..."""

    describes_every_call = True

    def __init__(
        self,
        folder: Path,
        optimizers: Sequence[Optimizer],
        model: Module,
        scaler: object,
        chain: Chain,
        options: Options,
    ) -> None:
        with contextlib.ExitStack() as stack:
            self.backends = [
                stack.enter_context(attached(optimizer, model, scaler, chain))
                for optimizer in optimizers
            ]
            # What the callback has to put back when training ends.
            self.undo = stack.enter_context(contextlib.ExitStack())
            self._steps = {backend: HeldSteps(as_floats) for backend in self.backends}
            self._noted = dict.fromkeys(self.backends, 0)
            self._losses: dict[TorchBackend, Tensor] = {}
            self._has_stepped = False
            self.session = Session(
                folder,
                {f"optimizer_{n}": backend for n, backend in enumerate(self.backends)},
                self,
                options,
                stack,
                if_unused=_UNUSED,
                subfolder=lambda name: name if len(optimizers) > 1 else "",
            )
        self.epoch = self.batch = 0
        self._options = options
        self._inspector: Inspector | None = None

    def describe(self, versions: Mapping[str, str]) -> None:
        for backend in self.backends:
            backend.versions |= versions

    def inspect(self, owner: object, name: str, step: Step) -> None:
        """Probe and replay `step`, which is the owner's method of that name."""
        self._inspector = inspector = inspected(self.session, self.backends, self._options)
        if inspector:
            self.undo.callback(inspector.close)
            self.undo.enter_context(
                replaced(owner, name, lambda _: lambda *a, **k: inspector.run(step, a, k))
            )

    def expect(self, *, more: bool, last: bool) -> None:
        """While `more` micro-batches are to come, their sum so far is not measured."""
        for backend in self.backends:
            backend.observer.expects_more = more
        if self._inspector:
            self._inspector.is_last = last

    def before_call(self, optimizer: Optimizer, loss: Tensor | None) -> None:
        """`loss` goes with the optimizer's next call. A closure's later losses do not."""
        self.note()
        for backend in self.backends:
            if loss is not None and backend.optimizer is support.inner(optimizer):
                self._losses.setdefault(backend, loss)

    def after_batch(self) -> None:
        """This is where `NonFiniteGradientError` is raised."""
        self.note()
        if self._has_stepped:
            self._has_stepped = False
            self.session.after_steps(1)
        if any(backend.is_holding() for backend in self.backends):
            self.session.flush()

    def collect(self) -> list[list[StepInfo]]:
        return [steps.collect()[0] for steps in self._steps.values()]

    def note(self) -> None:
        """The calls since the last time, each with its loss."""
        for backend in self.backends:
            backend.settle()
            if (calls := backend.calls()) != self._noted[backend]:
                self._noted[backend], self._has_stepped = calls, True
                loss = self._losses.pop(backend, None)
                values = {} if loss is None else {"loss": loss}
                self._steps[backend].add(calls, values, self.epoch, self.batch)
                if self._inspector:
                    self._inspector.note_loss(loss)


@contextlib.contextmanager
def replaced(
    owner: object, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """Wraps a method on the instance alone."""
    own, method = vars(owner).get(name), getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(wrap(method)))
    try:
        yield
    finally:
        delattr(owner, name)
        if own is not None:
            setattr(owner, name, own)
