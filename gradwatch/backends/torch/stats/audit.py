"""Which of a model's weights and buffers hold NaN or Inf."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from gradwatch.backends.torch.names import named_tensors
from gradwatch.backends.torch.stats import tensors
from gradwatch.events.manifest import Audit


def audit(step: int, parameters: Mapping[str, Tensor], model: Module | None) -> Audit:
    """Of a sharded model, this process's part: the drain's thread must make no collective call."""
    if model is not None:
        parameters = named_tensors(model) | named_tensors(model, buffers=True)
    damaged = {name: p for name, p in parameters.items() if _is_damaged(p)}
    trainable = tuple(name for name, p in damaged.items() if p.requires_grad)
    return Audit(step, trainable, tuple(name for name in damaged if name not in trainable))


def _is_damaged(tensor: Tensor) -> bool:
    """A buffer that holds -Inf, and nothing worse, is a mask."""
    if torch.nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
        return False
    values = tensors.elements(tensor.detach())
    if not values.numel() or values.dtype.itemsize < 2:
        return False
    low, high = values.aminmax()
    return not bool(high < torch.inf and (low > -torch.inf or not tensor.requires_grad))
