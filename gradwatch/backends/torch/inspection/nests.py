"""The tensors in a batch, or in the arguments of an op, however they are nested."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gradwatch.backends.torch import internals, shards
from gradwatch.events.block import Records

# A longer list is no part of a batch's structure, and a deeper one may hold itself.
_LONGEST, _DEEPEST = 1024, 8
_ARRAYS = (torch.Tensor, np.ndarray)


def mapped(change: Callable[[Any], Any], nest: Any, depth: int = _DEEPEST) -> Any:
    """A copy of the containers, with `change` applied to arrays and to tensors but parameters."""
    if isinstance(nest, _ARRAYS):
        return nest if isinstance(nest, torch.nn.Parameter) else change(nest)
    if not depth or (isinstance(nest, tuple | list | dict) and len(nest) > _LONGEST):
        return nest
    if type(nest) in (tuple, list) or (isinstance(nest, tuple) and hasattr(nest, "_make")):
        make = getattr(nest, "_make", type(nest))
        return make([mapped(change, part, depth - 1) for part in nest])
    if isinstance(nest, dict | UserDict):
        new = copy.copy(nest)
        for key, part in nest.items():
            new[key] = mapped(change, part, depth - 1)
        return new
    if dataclasses.is_dataclass(nest) and not callable(nest) and hasattr(nest, "__dict__"):
        record = copy.copy(nest)
        vars(record).update(mapped(change, vars(nest), depth - 1))
        return record
    return nest


def arrays_in(nest: Any) -> list[Any]:
    """All that `mapped` would change."""
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    mapped(note, nest)
    return found


def tensors_in(nest: Any) -> list[torch.Tensor]:
    """For the arguments and results of ops and modules. Parameters count."""
    if isinstance(nest, torch.Tensor):
        return [nest]
    if isinstance(nest, tuple | list | Mapping):
        parts = nest.values() if isinstance(nest, Mapping) else nest
        return [tensor for part in parts for tensor in tensors_in(part)]
    return []


def loss_in(result: Any) -> torch.Tensor | None:
    """The loss among what a step returns."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    scalars = (t for t in tensors_in(result) if t.numel() == 1 and t.is_floating_point())
    return next(scalars, None)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, this process's shard: to ask the whole for anything is a collective."""
    return tensor.to_local() if shards.is_sharded(tensor) else tensor


def to_numpy(array: Any) -> Records:
    """A copy, in float32 if NumPy lacks its dtype."""
    if isinstance(array, np.ndarray):
        return array.copy()
    with internals.unobserved():
        tensor = local(array).detach()
        tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()
        return np.array(tensor.numpy(force=True))
