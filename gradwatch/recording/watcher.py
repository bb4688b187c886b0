"""What `watch` returns: the `with` block around a custom loop. Each backend has a subclass."""

import abc
import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Self

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.chain.arrays import Array
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.backend import Backend
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session
from gradwatch.recording.step_info import StepInfo


class HeldSteps:
    """Holds a loop's tensors as they are, for the drain to `fetch` many at once."""

    describes_every_call = False

    def __init__(self, fetch: Callable[[list[Array]], list[float]]) -> None:
        self._fetch = fetch
        self._queue: deque[tuple[Array, Mapping[str, Array], float, int, int]] = deque()

    def add(
        self, calls: Array, values: Mapping[str, Array], epoch: int = UNKNOWN, batch: int = UNKNOWN
    ) -> None:
        """`calls` is how many calls of the optimizer have finished. It may be a tensor too."""
        self._queue.append((calls, values, time.time(), epoch, batch))

    def collect(self) -> Sequence[list[StepInfo]]:
        entries = [self._queue.popleft() for _ in range(len(self._queue))]
        counts = [entry[0] for entry in entries]
        if set(map(type, counts)) - {int}:
            counts = list(map(int, self._fetch(counts)))
        numbers = iter(self._fetch([value for entry in entries for value in entry[1].values()]))
        infos = []
        for calls, (_, values, wall_time, epoch, batch) in zip(counts, entries, strict=True):
            scalars = dict(zip(values, numbers, strict=False))
            loss = scalars.pop("loss", None)
            infos.append(StepInfo(calls, wall_time, loss, epoch, batch, scalars))
        return [infos]


class _Stop(BaseException):
    """Leaves a watcher's `with` block. It is no `Exception`, which a loop may catch and go on."""

    def __init__(self, watcher: "Watcher") -> None:
        super().__init__(
            "stop_on ended this loop, and no `with` block of the watcher was around it."
        )
        self.watcher = watcher


class Watcher(abc.ABC):
    # The warning for a block in which the loop took steps, and none was recorded.
    _if_unused: str

    def __init__(self, folder: Path, options: Options) -> None:
        self._folder, self._options = folder, options
        self._session: Session | None = None
        self._has_steps = False
        # The arguments of the first step that failed, as NumPy arrays, once it has been replayed.
        self.failed_batch: object = None
        # The finding for which `stop_on` left the block.
        self.stopped_by: Finding | None = None

    @abc.abstractmethod
    def _attach(self, stack: contextlib.ExitStack) -> Backend:
        """Hook the optimizer until `stack` closes."""

    @abc.abstractmethod
    def _note(self, scalars: Mapping[str, object]) -> None:
        """Add the step that has just ended to `_steps`, without waiting for the device."""

    @staticmethod
    @abc.abstractmethod
    def _fetch(values: list[Array]) -> list[float]:
        """Numbers and scalar tensors as floats, with few copies from the device."""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            backends, self._steps = {"": self._attach(stack)}, HeldSteps(self._fetch)
            session = Session(
                self._folder, backends, self._steps, self._options, stack, if_unused=self._if_unused
            )
            stack.callback(session.close)
            session.start()
            stack.pop_all()
        self._session, self.stopped_by, self._has_steps = session, None, False
        session.reactions.stop = self._stop
        return self

    def step(self, **scalars: object) -> None:
        """Call this after each step. `loss` goes with the step, and the rest are plain scalars.

        Tensors are not waited for. This is where `NonFiniteGradientError` is raised, and where
        `stop_on` leaves the block.
        """
        if self._session is None:
            raise RuntimeError(
                "Use the watcher in a block: `with gradwatch.watch(...) as watcher:`."
            )
        self._has_steps = True
        self._note({name: value for name, value in scalars.items() if value is not None})
        try:
            self._session.after_steps(1)
        finally:
            self.failed_batch = self._session.failed_batch

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        assert self._session is not None
        session, self._session = self._session, None
        try:
            session.close(raising=kind in (None, _Stop))
        finally:
            self.failed_batch = session.failed_batch
        return isinstance(error, _Stop) and error.watcher is self

    def _before_wrapped_step(self) -> None:
        """A loop that never calls `step` is stopped here, when it has taken the last results."""
        if self._session and not self._has_steps:
            self._session.stop_if_asked(1)

    def _stop(self) -> NoReturn:
        assert self._session is not None
        self.stopped_by = self._session.reactions.stopped_by
        raise _Stop(self)


def no_scalar(name: str, dtype: str, shape: Sequence[int], reduction: str) -> ValueError:
    return ValueError(
        f"watcher.step takes single numbers, but {name!r} is {dtype} of shape {tuple(shape)}. "
        f"Reduce it first, for example with {reduction}."
    )


def plain_scalar(name: str, value: object, reduction: str) -> float:
    """For a value of `watcher.step` that is no tensor."""
    if type(value) in (float, int):
        return float(value)  # type: ignore[arg-type]
    array = np.asarray(value)
    if array.dtype.kind in "OSUc" or array.size != 1:
        raise no_scalar(name, array.dtype.name, array.shape, reduction)
    return float(array.reshape(()))
