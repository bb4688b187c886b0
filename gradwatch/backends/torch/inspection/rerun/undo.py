"""Sees each op of a second run: saves what it overwrites, and refuses what cannot be undone."""

import time
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.nests import tensors_in
from gradwatch.backends.torch.inspection.rerun.state import Saved, restore
from gradwatch.recording.faults import SECONDS

# Wrappers announce their forward pass to the profiler, before they change anything.
_PARALLEL = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDP")
# Batch norm writes these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")


class Stop(BaseException):
    """Ends a second run. The step's own `except Exception` lets it through."""


class Refusal(Stop):
    """Its text says why the step cannot go on."""


class UndoLog(internals.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.monotonic() + SECONDS
        # The memory that this run has made.
        self._fresh = WeakIdKeyDictionary()
        self._saved: Saved = []
        self._leaves: set[int] = set()

    def set_aside(self, leaf: torch.Tensor) -> None:
        """The second run begins with no gradient there."""
        if id(leaf) not in self._leaves and leaf.is_leaf:
            self._leaves.add(id(leaf))
            self._saved.append((lambda grad: setattr(leaf, "grad", grad), leaf.grad))
            self._saved.append((lambda data: setattr(leaf, "data", data), leaf.data))
            self._saved.append((leaf.requires_grad_, leaf.requires_grad))
            leaf.grad = None

    def remember(self, saved: Saved) -> None:
        self._saved += saved

    def undo(self) -> None:
        restore(self._saved[::-1])
        self._saved.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._check(op, args)
        with internals.unobserved_functions():
            inputs, written = tensors_in((args, kwargs)), written_by(op, args, kwargs)
            for tensor in inputs:
                if tensor.requires_grad and memory_of(tensor) not in self._fresh:
                    self.set_aside(tensor)
            for tensor in written:
                if memory_of(tensor) not in self._fresh:
                    self._saved.append((tensor.data.copy_, tensor.data.clone()))
            if isinstance(generator := kwargs.get("generator"), torch.Generator):
                self._saved.append((generator.set_state, generator.get_state()))
            result = self.run(op, args, kwargs)
            given = {id(memory_of(tensor)) for tensor in inputs}
            for memory in map(memory_of, tensors_in(result)):
                if id(memory) not in given:
                    self._fresh[memory] = True
        return result

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def _check(self, op: Any, args: Any) -> None:
        is_wrapper = op.namespace == "profiler" and str(args[0]).startswith(_PARALLEL)
        if is_wrapper or "c10d" in op.namespace:
            raise Refusal("it would need the other processes")
        if time.monotonic() > self._deadline:
            raise Refusal(f"it takes more than {SECONDS:.0f} seconds")


def memory_of(tensor: torch.Tensor) -> object:
    """What a tensor shares with its views."""
    values = internals.stored_values(tensor)
    return values.untyped_storage() if values.layout == torch.strided else tensor


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in internals.arguments_of(op))
    return dict(zip(names, args, strict=False), **kwargs)


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if torch.Tag.inplace_view in op.tags:
        return []
    names = [
        argument.name
        for argument in internals.arguments_of(op)
        if argument.name in _STATISTICS or (argument.alias_info and argument.alias_info.is_write)
    ]
    return tensors_in([*map(by_name(op, args, kwargs).get, names)]) if names else []
