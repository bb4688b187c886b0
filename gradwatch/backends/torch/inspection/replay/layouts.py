"""Follows the rows of the batch through a step, whichever axis they are on.

A layout belongs to a tensor's memory, so that it holds for every view of it. An op that mixes or
reorders the rows gives a result with no layout, and so with no rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradwatch.recording.faults import MOST_ROWS

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_REORDERING = ("index_select", "gather", "sort", "topk", "flip", "roll")


class Layout(NamedTuple):
    """The element at an offset in memory is of the row `first + offset // stride % count`."""

    stride: int
    count: int  # type: ignore[assignment]
    first: int


class Along(NamedTuple):
    """The place `i` on `axis` is of the row `first + i // inner % count`."""

    # None if the whole tensor is of one row.
    axis: int | None
    inner: int
    count: int  # type: ignore[assignment]
    first: int


def batch_axes(batch: Sequence[Any]) -> tuple[int, list[int | None]]:
    """The size of the batch, and each array's axis of rows. Time comes first in some inputs."""
    shapes = [tuple(array.shape) for array in batch]
    lead, *others = [shape for shape in shapes if shape] or [(0,)]
    firsts = [shape[0] for shape in others]
    is_second = len(lead) > 1 and lead[0] not in firsts and lead[1] in firsts
    size = lead[is_second]
    return size, [shape.index(size) if size in shape[:2] else None for shape in shapes]


def layout_of(tensor: torch.Tensor, axis: int) -> Layout | None:
    if not _is_plain(tensor) or not tensor.stride(axis):
        return None
    return Layout(tensor.stride(axis), tensor.shape[axis], 0)


def along(tensor: torch.Tensor, layout: Layout | None) -> Along | None:
    if layout is None or not _is_plain(tensor):
        return None
    stride, count, first = layout
    first += int(tensor.storage_offset()) // stride % count
    crossing = [
        (axis, size, step)
        for axis, (size, step) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
        if step * (size - 1) >= stride and step % (stride * count)
    ]
    if count == 1 or not crossing:
        return Along(None, 1, 1, first)
    axis, size, step = crossing[0]
    rows, rest = divmod(size * step, stride)
    if len(crossing) > 1 or stride % step or rest or (rows > count and rows % count):
        return None
    return Along(axis, stride // step, min(rows, count), first)


def rows_in(failed: torch.Tensor, where: Along | None) -> list[int]:
    """`failed` is a mask of the tensor's elements."""
    if where is None or where.axis is None:
        return [where.first] if where else []
    places = failed.movedim(where.axis, 0).reshape(failed.shape[where.axis], -1).any(1)
    rows = {where.first + i // where.inner % where.count for i in places.nonzero()[:, 0].tolist()}
    return sorted(rows)[:MOST_ROWS]


def passed_on(
    kind: str,
    arguments: Mapping[str, Any],
    inputs: Sequence[tuple[torch.Tensor, Along]],
    output: torch.Tensor,
) -> Layout | None:
    """The layout of an op's new output, from those of its inputs that have one."""
    if not inputs or not _is_plain(output):
        return None
    if all(where.axis is None for _, where in inputs):
        rows = {where.first for _, where in inputs}
        return Layout(1, 1, *rows) if len(rows) == 1 else None
    for tensor, where in inputs:
        if where.axis is None:
            continue
        for axis in _axes(kind, arguments, tensor, where.axis, output.ndim):
            fits = 0 <= axis < output.ndim and output.shape[axis] == tensor.shape[where.axis]
            if fits and output.stride(axis):
                return Layout(output.stride(axis) * where.inner, where.count, where.first)
    return None


def _axes(
    kind: str, arguments: Mapping[str, Any], tensor: torch.Tensor, axis: int, rank: int
) -> list[int]:
    """Where an input's axis may have gone, the most likely first."""
    given = arguments.get("dim", arguments.get("dims"))
    dims = [given] if isinstance(given, int) else list(given or ())
    dims = [dim % max(rank, tensor.ndim) for dim in dims]
    is_source = tensor is arguments.get("self")
    if kind in _PRODUCTS and not (is_source and "add" in kind):
        is_right = tensor is arguments.get("mat2", arguments.get("batch2"))
        return [] if axis == tensor.ndim - 1 - is_right else [axis]
    if kind == "index" and is_source:
        indices = arguments["indices"]
        return [] if axis < len(indices) and indices[axis] is not None else [axis]
    if kind in _REORDERING and is_source and axis in (dims or [tensor.ndim - 1]):
        return []
    if kind == "stack":
        return [axis + (axis >= (dims or [0])[0])]
    if dims and rank < tensor.ndim:
        return [] if axis in dims else [axis - sum(dim < axis for dim in dims)]
    from_the_end = axis + rank - tensor.ndim
    return [axis] if kind in ("embedding", "index") else [from_the_end, axis]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
