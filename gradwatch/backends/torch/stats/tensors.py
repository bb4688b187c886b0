"""Norms of any tensor, which are NaN or Inf only if an element is."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from gradwatch.backends.torch import internals, shards
from gradwatch.events.block import Floats

# The square of any of these fits in float64.
_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (Tensor, torch.nn.Parameter)
_WITHOUT_FLOAT64 = {"mps", "xla"}
# A CPU converts a tensor to float64 before it sums, which is quick only within the cache.
_CPU_PIECE = 1 << 18
# Up to here, float32 counts exactly.
_DEVICE_PIECE = 1 << 24
# From this size on, a CPU sums squares in float32 first, in rows too short to lose a digit.
_LARGE, _ROW = 1 << 15, 1 << 10
# Below this, the squares that underflow in float32 could matter.
_LEAST_RMS = 1e-15


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read with no wait for a device."""
    return bool(tensor.is_cpu)


def are_finite(values: Tensor) -> bool:
    """Of a vector. This waits for the device."""
    return all(map(math.isfinite, values.tolist()))


def piece_size(device: torch.device) -> int:
    """How many elements to work on at once."""
    return _CPU_PIECE if device.type == "cpu" else _DEVICE_PIECE


def elements(tensor: Tensor) -> Tensor:
    """Real, dense and this process's own. A sparse tensor gives each row that it lists once."""
    tensor = shards.local(tensor)
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.abs() if tensor.is_complex() else tensor


def flat(tensor: Tensor) -> Tensor:
    """Its elements in the order of their memory, so that `channels_last` takes no copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def fetched(tensor: Tensor) -> Floats:
    """For the drain, which alone may wait for the device."""
    values: Floats = tensor.cpu().double().numpy()
    return values


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_complex()


def grouped(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    """The places of equal keys."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places.values()


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """A vector, on the device of the first."""
    if len({(type(t), t.layout, t.dtype, t.device) for t in tensors}) == 1 and is_plain(tensors[0]):
        return _alike(tensors)
    own = [elements(tensor) for tensor in tensors]
    found: dict[int, Tensor] = {}
    groups = [shards.groups_of(tensor) for tensor in tensors]
    for places in grouped((t.dtype, t.device, g) for t, g in zip(own, groups, strict=True)):
        values = _alike([own[place] for place in places])
        values = shards.combined(values, groups[places[0]], joint_norm)
        found.update(zip(places, values.to(own[0].device, widest(own[0].device)), strict=True))
    return torch.stack([found[place] for place in range(len(own))]) if own else torch.empty(0)


def joint_norm(values: Tensor) -> Tensor:
    """Along the first axis, for values whose squares may not fit."""
    largest = values.abs().amax(0)
    unit = torch.where(largest.isfinite() & (largest > 0), largest, 1)
    return (values / unit).square().sum(0).sqrt() * unit


def _alike(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    if first.dtype not in _NARROW or widest(first.device) != torch.float64:
        return torch.stack([_in_pieces(tensor, _scaled_norms) for tensor in tensors])
    if not is_on_host(first) or max(map(Tensor.numel, tensors)) < _LARGE:
        return torch.stack(internals.each_norm(tensors))
    if first.dtype != torch.float32:
        return torch.stack([_in_pieces(tensor, internals.each_norm) for tensor in tensors])
    return _on_host(tensors)


def _on_host(tensors: Sequence[Tensor]) -> Tensor:
    """A large one takes a pass in float32, and one in float64 only if that is out of range."""
    parts = [_row_norms(tensor) if tensor.numel() >= _LARGE else tensor for tensor in tensors]
    found = torch.stack(internals.each_norm(parts))
    for place, (tensor, norm) in enumerate(zip(tensors, found.tolist(), strict=True)):
        size = tensor.numel()
        if size >= _LARGE and not _LEAST_RMS * math.sqrt(size) < norm < math.inf:
            found[place] = _in_pieces(tensor, internals.each_norm)
    return found


def _row_norms(tensor: Tensor) -> Tensor:
    """A short vector with the same norm."""
    vector = flat(tensor)
    if rest := vector.numel() % _ROW:
        return torch.cat([vector[:rest], _row_norms(vector[rest:])])
    return torch.linalg.vector_norm(vector.view(-1, _ROW), dim=1)


def _in_pieces(tensor: Tensor, measure: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Tensor:
    if not tensor.numel():
        return tensor.new_zeros((), dtype=widest(tensor.device))
    found = measure(flat(tensor).split(piece_size(tensor.device)))
    return joint_norm(torch.stack(found)) if len(found) > 1 else found[0]


def _scaled_norms(pieces: Sequence[Tensor]) -> list[Tensor]:
    return [joint_norm(piece.to(widest(piece.device))) for piece in pieces]
