"""A `DTensor`, as FSDP2 makes: this process's part of it, and totals over all the parts."""

import datetime
import functools
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwatch.backends.torch import internals
from gradwatch.recording.backend import Store

# The process groups that a tensor is split over. None for a plain one.
Groups = tuple[object, ...]


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        whole = sys.modules["torch.distributed.tensor"].Replicate()
        tensor = tensor.redistribute(
            placements=[whole if p.is_partial() else p for p in tensor.placements]
        )
    return tensor.to_local()


def groups_of(tensor: Tensor) -> Groups:
    return _groups(tensor.device_mesh, tensor.placements) if is_sharded(tensor) else ()


@functools.lru_cache(64)
def _groups(mesh: Tensor, placements: Sequence[Tensor]) -> Groups:
    split = (not (p.is_replicate() or p.is_partial()) for p in placements)
    return tuple(mesh.get_group(axis) for axis, is_split in enumerate(split) if is_split)


def combined(values: Tensor, groups: Groups, combine: Callable[[Tensor], Tensor]) -> Tensor:
    """`combine` gets every process's `values` along a new first axis. All must call this."""
    for group in groups:
        parts = [torch.empty_like(values) for _ in range(torch.distributed.get_world_size(group))]
        torch.distributed.all_gather(parts, values.contiguous(), group)
        values = combine(torch.stack(parts))
    return values


def has_peers() -> bool:
    distributed = torch.distributed
    is_on = distributed.is_available() and distributed.is_initialized()
    return bool(is_on and distributed.get_world_size() > 1)


def is_chief() -> bool:
    return not (has_peers() and torch.distributed.get_rank())


def store() -> Store | None:
    if not has_peers():
        return None
    shared = internals.store_of_the_group()

    def get(key: str, seconds: float) -> str:
        shared.wait([key], datetime.timedelta(seconds=seconds))
        return str(shared.get(key).decode())

    return Store(shared.set, get)
