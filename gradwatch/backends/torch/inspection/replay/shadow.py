"""Keeps the weights of a step that fails on a GPU, with no word from the host.

The host learns of the failure a few steps late, when the update has long broken the weights.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.stats import tensors

# The room that the copy may take: so many bytes, or this share of training's own peak.
_ANYWAY, _SHARE = 1 << 26, 0.05
_FUSED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_affordable(weights: Sequence[Tensor]) -> bool:
    """Ask after a whole step, when the peak is known."""
    if len({w.device for w in weights}) != 1 or not weights[0].is_cuda:
        return False
    if not all(tensors.is_plain(w) and w.dtype in _FUSED for w in weights):
        return False
    size, device = sum(w.nbytes for w in weights), weights[0].device
    room = max(_ANYWAY, _SHARE * torch.cuda.max_memory_allocated(device))
    return bool(size <= min(room, torch.cuda.mem_get_info(device)[0] / 4))


class Shadow:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        # Only -0 leaves every number that is added to it as it is.
        self._copies = [torch.full_like(weight, -0.0) for weight in weights]
        self._groups = list(tensors.grouped(weight.dtype for weight in weights))
        self._is_empty = torch.ones((), dtype=torch.bool, device=weights[0].device)

    def fill_if(self, failure: Tensor) -> None:
        """Copy the weights the first time that `failure` is NaN or Inf. Else no weight is read."""
        is_sound = failure.isfinite()
        skip = (is_sound | ~self._is_empty).float()
        for places in self._groups:
            copies = [self._copies[place] for place in places]
            internals.add_each_unless(copies, [self._weights[p].data for p in places], skip)
        self._is_empty &= is_sound

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """In the block, the weights are the copies, if any were made. This waits for the device."""
        pairs = [] if self._is_empty else list(zip(self._weights, self._copies, strict=True))
        with contextlib.ExitStack() as stack:
            for weight, copy in pairs:
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = copy
            yield
