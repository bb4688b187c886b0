"""One call of the training step, with all that it takes to make it again."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.nests import mapped, to_numpy
from gradwatch.backends.torch.inspection.rerun.randomness import (
    Generator,
    drawn_from,
    generators_of_torch,
    other_generators,
    states_of,
)
from gradwatch.backends.torch.inspection.rerun.reach import Reach
from gradwatch.backends.torch.inspection.rerun.state import (
    Carried,
    Saved,
    Snapshot,
    Switches,
    restore,
)
from gradwatch.backends.torch.inspection.rerun.undo import UndoLog
from gradwatch.backends.torch.inspection.sites import run_step

# The first call may set things up, so the second shows what every call changes.
STUDIED_CALLS = 2
# Until then it is not known whether the step overwrites its batch.
_MOST_COPIED_IN_CASE = 1 << 26


@dataclass(eq=False)
class Step:
    """A function that takes a batch and computes its loss. It may also train on it."""

    function: Callable[..., Any]
    # For a trainer: the place of the batch among the arguments. Otherwise all are the batch.
    batch: int | None = None
    # The code and the objects that the function uses, as far as it is a library's.
    uses: Sequence[object] = ()
    # Libraries' objects whose attributes it changes.
    changes: Sequence[object] = ()
    # Around a second run: keeps the trainer from logging it.
    quietly: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def __post_init__(self) -> None:
        self.calls = 0
        # Whether it or the loader was seen to change a batch in place.
        self.overwrites = False
        self.devices: list[str] = []
        self._generators: list[Generator] = []
        # Those outside torch are slow to save, so only those that the step uses are.
        self._drawn: list[Generator] = []
        self._carried, self._switches = Carried(), Switches()
        self._study: tuple[Snapshot, Callable[[], list[Generator]]] | None = None

    def study(self, reach: Reach) -> None:
        """Before a call: that call shows what must be saved before each later one."""
        kinds = {"cpu", *(parameter.device.type for parameter in reach.parameters)}
        self.devices = [kind for kind in kinds if torch.amp.is_autocast_available(kind)]
        self._generators, self._drawn = generators_of_torch(reach), other_generators(reach)
        self._study = Snapshot(reach), drawn_from(self._drawn)
        self._switches = Switches(reach.all(torch.nn.Module), reach.parameters)

    def end_study(self) -> None:
        if self._study:
            (snapshot, drawn), self._study = self._study, None
            self._carried, self._drawn = snapshot.carried(), drawn()

    def save(self) -> Saved:
        return [
            *states_of(self._generators + self._drawn),
            *self._carried.save(),
            *self._switches.save(),
        ]


class Call:
    def __init__(self, step: Step, args: Any, kwargs: Any, after: int) -> None:
        """It comes `after` so many updates. The step may take the batch's containers apart."""
        self.step, self.after, self._state = step, after, step.save()
        # Each tensor that it was given, with its version then, and whether it has a copy.
        self._given: list[tuple[torch.Tensor, int, bool]] = []
        self.args = tuple(mapped(self._kept, argument) for argument in args)
        self.kwargs = mapped(self._kept, kwargs) if kwargs else {}
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in step.devices
        }

    def _kept(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        is_early = self.step.calls < STUDIED_CALLS and array.numel() <= _MOST_COPIED_IN_CASE
        is_copied = self.step.overwrites or is_early
        self._given.append((array, internals.version(array), is_copied))
        return _copy(array) if is_copied else array

    @property
    def was_overwritten(self) -> bool:
        return any(internals.version(tensor) != then for tensor, then, _ in self._given)

    @property
    def is_intact(self) -> bool:
        return all(is_copied or internals.version(t) == then for t, then, is_copied in self._given)

    @property
    def batch(self) -> Any:
        return self._batch_in(self.args, self.kwargs)

    def _batch_in(self, args: Any, kwargs: Any) -> Any:
        if self.step.batch is not None:
            return [*args, *kwargs.values()][self.step.batch]
        return (args, kwargs) if kwargs else args[0] if len(args) == 1 else args

    def in_numpy(self) -> Any:
        return mapped(to_numpy, self.batch)

    def repeat(self, undo_log: UndoLog, on_batch: Callable[[Any], object] = id) -> Any:
        """Only within `undone`. `on_batch` is shown the copy of the batch that the step gets."""
        with contextlib.ExitStack() as stack:
            with internals.unobserved():
                args, kwargs = mapped(_copy, (self.args, self.kwargs))
                undo_log.remember(self.step.save())
                restore(self._state)
            on_batch(self._batch_in(args, kwargs))
            stack.enter_context(self.step.quietly())
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            return run_step(self.step.function, args, kwargs)


def _copy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy()
    return array.detach().clone().requires_grad_(array.requires_grad)
