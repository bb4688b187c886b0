"""Finds the objects that a step can change, by following the names in the user's code."""

import functools
import io
import sys
import threading
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch

from gradwatch.backends.torch import internals, shards
from gradwatch.backends.torch.inspection.sites import is_users

T = TypeVar("T")

_STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_BUILT_IN = {*sys.stdlib_module_names, "torch", "numpy"}
_CODE = (FunctionType, MethodType, OrderedDict)
_LOCK = type(threading.Lock())
# A longer container holds data, and no model or optimizer.
_LONGEST = 256


class Reach:
    def __init__(self, roots: list[object], owners: list[object]) -> None:
        """`owners` are libraries' objects whose attributes the step may change."""
        self._found: dict[int, object] = {}
        # All names in the code that was reached. Only attributes of these names are followed.
        self._names: set[str] = set()
        self._objects: list[object] = []
        # What holds the state of Python: objects' own dicts, and the variables that code names.
        self.namespaces: list[dict[str, Any]] = [vars(owner) for owner in owners]
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.cells: list[CellType] = []
        waiting = list(roots)
        while waiting:
            for thing in waiting:
                if id(thing) not in self._found:
                    self._found[id(thing)] = thing
                    waiting += self._parts(thing)
            waiting = [p for o in self._objects for p in self._named(o) if id(p) not in self._found]

    def all(self, kind: type[T] | tuple[type[T], ...]) -> list[T]:
        return [thing for thing in self._found.values() if isinstance(thing, kind)]

    @functools.cached_property
    def parameters(self) -> list[torch.Tensor]:
        """An optimizer may also train plain tensors."""
        groups = [group for o in self.all(torch.optim.Optimizer) for group in o.param_groups]
        trained = (tensor for group in groups for tensor in group["params"])
        return list(dict.fromkeys([*self.all(torch.nn.Parameter), *trained]))

    @property
    def is_compiled(self) -> bool:
        return any(internals.is_compiled(t) for t in self._found.values() if callable(t))

    @property
    def obstacle(self) -> str | None:
        """Why the step must not run twice."""
        if any(map(shards.is_sharded, self.parameters)):
            return "its weights are sharded, and a second pass would need the other processes"
        if any(len(module.device_ids) > 1 for module in self.all(torch.nn.DataParallel)):
            return "DataParallel runs it on other threads, where it could not be undone"
        if any(isinstance(t, Iterator) and not isinstance(t, io.IOBase) for t in self.all(object)):
            return "it reads from an iterator, which cannot be rewound. Pass it the batch instead"
        if any(lock.locked() for lock in self.all(_LOCK)):
            return "it holds a lock"
        if any(map(torch.nn.parameter.is_lazy, self.parameters)):
            return "it has a lazy module that has not run yet"
        return None

    def _parts(self, thing: Any) -> list[object]:
        if isinstance(thing, FunctionType):
            return self._of_function(thing)
        if isinstance(thing, MethodType):
            return [thing.__func__, thing.__self__]
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, tuple | list | dict):
            parts = thing.values() if isinstance(thing, dict) else thing
            return list(parts) if len(thing) <= _LONGEST else []
        if isinstance(thing, type | torch.Tensor):
            return []
        if isinstance(thing, ModuleType):
            file = vars(thing).get("__file__")
            if file and is_users(file):
                self._objects.append(thing)
            return []
        is_plain = isinstance(thing, SimpleNamespace | Namespace) or _is_users_class(type(thing))
        if (is_plain or isinstance(thing, _STATEFUL)) and hasattr(thing, "__dict__"):
            self.namespaces.append(vars(thing))
            self._objects.append(thing)
        if isinstance(thing, torch.nn.Module):
            # Its hooks are in ordered dicts, and a compiled method lies on the instance.
            code = [v for v in vars(thing).values() if isinstance(v, _CODE)]
            own = [*thing.children(), *thing.parameters(recurse=False)]
            return [*own, *code, getattr(type(thing), "forward", None)]
        if isinstance(thing, torch.optim.Optimizer):
            return [p for group in thing.param_groups for p in group["params"]]
        return [type(thing).__call__] if is_plain and callable(thing) else []

    def _of_function(self, function: FunctionType) -> list[object]:
        parts: list[object] = [vars(function).get("__wrapped__")]
        if not is_users(function.__code__.co_filename):
            return parts
        names = _names_in(function.__code__)
        self._names |= names
        self.globals += [
            (function.__globals__, name) for name in names & function.__globals__.keys()
        ]
        cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
        self.cells += cells
        parts += [function.__globals__.get(name) for name in names]
        return [*parts, function.__defaults__, *(cell.cell_contents for cell in cells)]

    def _named(self, thing: object) -> list[object]:
        """Its attributes and methods. No property is run."""
        spaces = [vars(thing), *(vars(c) for c in type(thing).__mro__ if _is_users_class(c))]
        return [space[name] for space in spaces for name in self._names & space.keys()]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users(file) if file else kind.__module__.partition(".")[0] not in _BUILT_IN


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
