"""A parameter's one name, in patterns, files and charts."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradwatch.backends.torch import internals

T = TypeVar("T")

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def named_tensors(model: Module, *, buffers: bool = False) -> dict[str, Tensor]:
    """As `named_parameters`, less what wrappers add. A pattern then serves on any set-up."""
    return dict(_unwrapped(model, model.named_buffers() if buffers else model.named_parameters()))


def module_paths(model: Module) -> dict[Module, str | None]:
    """As `named_modules`, to agree with the parameters' names. The model's own path is None."""
    return {module: path or None for path, module in _unwrapped(model, model.named_modules())}


def _unwrapped(model: Module, named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    wrappers = {path for path, part in model.named_modules() if isinstance(part, _PARALLEL)}
    for name, thing in named:
        parts = name.split(".")
        own = [
            part
            for depth, part in enumerate(parts)
            if part not in internals.WRAPPER_NAMES and ".".join(parts[:depth]) not in wrappers
        ]
        yield ".".join(own), thing


def optimizer_names(optimizer: Optimizer, model: Module | None) -> dict[str, Tensor]:
    """The optimizer's parameters, in the model's order, and then any that the model lacks."""
    others = {}
    for number, group in enumerate(optimizer.param_groups):
        given = group.get("param_names", ())
        for place, parameter in enumerate(group["params"]):
            name = given[place] if place < len(given) else f"group{number}.param{place}"
            others[id(parameter)] = name, parameter
    in_model = {} if model is None else named_tensors(model)
    named = {name: p for name, p in in_model.items() if others.pop(id(p), None)}
    for name, parameter in others.values():
        candidates = (name if n == 1 else f"{name}#{n}" for n in range(1, len(named) + 2))
        named[next(free for free in candidates if free not in named)] = parameter
    return named
