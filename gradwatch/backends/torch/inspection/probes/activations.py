"""Summarises a layer's output and its weights, on the device."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.nn import Module

from gradwatch.backends.torch.inspection.nests import local, to_numpy
from gradwatch.events.inspections import LayerOutput, Values
from gradwatch.recording.measuring.summaries import number, summarise

# The middle of each activation's range, and how far from that its slope is under 2% of its most.
_FLAT_BEYOND = {"tanh": (0.0, 0.99), "sigmoid": (0.5, 0.495), "hard_sigmoid": (0.5, 0.495)}
_RECURRENT = (torch.nn.RNNBase, torch.nn.RNNCellBase)
# Of a larger tensor, only the first rows are copied: on the device, and to the host.
_MOST_ON_DEVICE, _MOST_ON_HOST = 1 << 23, 1 << 20
_WEIGHT_SAMPLE = 1 << 16


def first_rows(tensor: torch.Tensor, most: int = _MOST_ON_HOST) -> torch.Tensor:
    """If one row is too large, as a long text's logits are, its first positions."""
    while tensor.ndim > 2 and tensor.numel() > most * len(tensor):
        tensor = tensor[0]
    size = tensor.numel()
    return tensor[: max(1, len(tensor) * most // size)] if size > most else tensor


def summary_of(array: Any) -> Values:
    if not isinstance(array, torch.Tensor):
        return summarise(array)
    tensor = local(array.detach())
    if tensor.layout != torch.strided or tensor.is_nested:
        return Values((), str(tensor.dtype).removeprefix("torch."))
    return summarise(to_numpy(first_rows(tensor)), tuple(tensor.shape))


def units_last(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    tensor = local(tensor.detach())
    return tensor.movedim(axis, -1) if tensor.ndim > 2 else tensor


def summarise_layer(
    path: str, kind: str, activation: str | None, values: torch.Tensor
) -> LayerOutput:
    """The rows of `values` are on its first axis, and the units on its last."""
    shape = tuple(values.shape)
    if not values.numel():
        return LayerOutput(path, kind, activation, True, shape=shape)
    values = values if values.ndim > 1 else values.reshape(-1, 1)
    others = list(range(values.ndim - 1))
    highest = torch.maximum(values.amax(others).abs(), values.amin(others).abs())
    if not math.isfinite(largest := float(highest.max())):
        return LayerOutput(path, kind, activation, False, shape=shape)
    sample = first_rows(values, _MOST_ON_DEVICE)
    sample = sample.to(torch.promote_types(sample.dtype, torch.float32))
    scaled = sample / (largest or 1.0)
    by_place, saturated = scaled.mean(0), scaled.new_zeros(1)
    if activation in _FLAT_BEYOND:
        middle, reach = _FLAT_BEYOND[activation]
        saturated = (sample - middle).abs_().flatten(0, -2).amin(0) > reach
    parts = [scaled.square(), by_place, (scaled - by_place).square_(), highest == 0, saturated]
    means = torch.stack([part.mean(dtype=scaled.dtype) for part in parts]).tolist()
    square, mean, varying, dead, flat = means
    return LayerOutput(
        path,
        kind,
        activation,
        True,
        rms=number(largest * math.sqrt(square)),
        max_abs=number(largest),
        mean=number(largest * mean),
        zero_fraction=number(1 - int(sample.count_nonzero()) / sample.numel()),
        dead_fraction=number(dead),
        saturated_fraction=number(flat),
        variation=number(math.sqrt(varying / square)) if square and len(sample) > 1 else None,
        shape=shape,
    )


def activation_within(module: Module) -> str | None:
    """A recurrent layer is one function of torch's."""
    return getattr(module, "nonlinearity", "tanh") if isinstance(module, _RECURRENT) else None


def own_weight(module: Module, mixing: Collection[torch.Tensor], units: int) -> dict[str, Any]:
    """`mixing` has the weights that went into a product. A table of positions has no fan-in."""
    own = [p for p in module.parameters(recurse=False) if p.is_floating_point() and p.numel()]
    if not own:
        return {}
    weight = max(own, key=lambda p: (p in mixing, p.ndim, p is own[0]))
    fan_in = 1
    is_recurrent = isinstance(module, _RECURRENT)
    if weight.ndim > 1 and (weight in mixing or is_recurrent):
        is_transposed = weight.shape[0] != units == weight.shape[1] and not is_recurrent
        fan_in = weight.numel() // weight.shape[is_transposed]
    found = {"trainable": any(p.requires_grad for p in own), "fan_in": fan_in}
    sample = local(weight.detach()).flatten()[:_WEIGHT_SAMPLE].float()
    if not sample.numel():
        return found
    deviation, mean = torch.std_mean(sample, correction=0)
    return found | {"weight_mean": number(float(mean)), "weight_std": number(float(deviation))}
