"""What a detail step adds to the norms."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradwatch.backends.torch import internals, shards
from gradwatch.backends.torch.stats import bundles, tensors, totals
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.stats.tensors import fetched
from gradwatch.events.block import ABSENT, Floats
from gradwatch.events.stats import GRADIENT_STATS, OF_UPDATES, OF_WEIGHTS, WEIGHT_STATS
from gradwatch.recording.measuring import samples

# A sparse gradient up to this size is simply made dense. A larger one's table is never copied.
_LARGE_TABLE = 1 << 16
# In a model with more weights than are worth a copy, each large tensor's update is sampled.
_MOST_COPIED, _LARGE_WEIGHT = 1 << 24, 1 << 18
# A sample aims at this size, with a stride between these two.
_SAMPLE, _LEAST_STRIDE, _MOST_STRIDE = 1 << 14, 61, 251
_ORDER = [[*OF_WEIGHTS, *OF_UPDATES].index(stat) for stat in WEIGHT_STATS]
_POWERS = np.array([stat.sample_power for stat in OF_UPDATES])


class GradientDetails:
    def __init__(self, grads: Gradients) -> None:
        is_finite = tensors.is_on_host(grads.row) and grads.is_finite
        values = {name: _as_counted(g) for name, g in grads.present.items()}
        self._bundles = bundles.measure(
            values, GRADIENT_STATS, grads.loss_scale, sampled=True, is_finite=is_finite
        )

    @staticmethod
    def fetch(details: Sequence["GradientDetails"], columns: Mapping[str, int]) -> Floats:
        """[details, variables, columns], as in `Rows.gradients`."""
        return bundles.fetch([one._bundles for one in details], columns, samples.GRADIENT_WIDTH, 0)


class WeightDetails:
    """Make this before the update, and call `finish` after it."""

    def __init__(self, grads: Gradients) -> None:
        tables = {name for name, g in grads.present.items() if _is_large_table(g)}
        kept = {name: w for name, w in grads.variables.items() if name not in tables}
        self._strides = _strides(kept)
        # One strided tensor in a list would make a GPU take them all one at a time.
        self._lists = [[name for name in kept if name not in self._strides], [*self._strides]]
        self._before = [
            internals.copies([self._part(n, kept[n]) for n in names]) for names in self._lists
        ]
        sampled = zip(self._strides, self._before[1], strict=True)
        # For each weight that is sampled: the share of its elements in the sample.
        self.shares = {name: len(sample) / kept[name].numel() for name, sample in sampled}
        self._weights = bundles.measure(grads.variables, OF_WEIGHTS)
        self._updates: list[bundles.Bundle] = []

    def finish(self, variables: Mapping[str, Tensor]) -> None:
        updates: dict[str, Tensor] = {}
        for names, before in zip(self._lists, self._before, strict=True):
            internals.subtract_each(before, [self._part(name, variables[name]) for name in names])
            updates |= zip(names, before, strict=True)
        self._before = []
        self._updates = bundles.measure(updates, OF_UPDATES)

    def _part(self, name: str, weight: Tensor) -> Tensor:
        return tensors.flat(weight)[:: self._strides[name]] if name in self._strides else weight

    @staticmethod
    def fetch(details: Sequence["WeightDetails"], columns: Mapping[str, int]) -> Floats:
        """As `Rows.weights`."""
        weights = bundles.fetch([d._weights for d in details], columns, len(OF_WEIGHTS), ABSENT)
        updates = bundles.fetch([d._updates for d in details], columns, len(OF_UPDATES), ABSENT)
        for table, one in zip(updates, details, strict=True):
            for name, share in one.shares.items():
                row = table[columns[name]]
                row[:] = np.where(row == ABSENT, row, row / share**_POWERS)
        found: Floats = np.concatenate([weights, updates], -1)[..., _ORDER]
        return found


class Summaries:
    """What `SummaryGradient` writes for stock TensorBoard."""

    def __init__(self, grads: Gradients, names: Sequence[str]) -> None:
        self._parts = {}
        for name in (name for name in names if name in grads.present and grads.size(name)):
            gradient, norm = _as_counted(grads.present[name]), grads.norms[name]
            own = totals.real(tensors.flat(tensors.elements(gradient)))
            own = own if own.numel() else own.new_zeros(1)
            ends = torch.stack([-own.amin(), own.amax(), own.sum()]).to(norm)
            ends = shards.combined(ends, shards.groups_of(gradient), _widened)
            self._parts[name] = torch.cat([ends, norm[None]]), bundles.sample(own)

    def fetch(self) -> dict[str, Floats]:
        found = {}
        for name, (ends, sample) in self._parts.items():
            minus_low, high, total, norm = fetched(ends)
            counts = samples.buckets(fetched(sample), -minus_low, high)
            found[name] = np.array([-minus_low, high, total, norm, *counts])
        return found


def _strides(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """For each weight that is sampled, the distance between the sample's elements."""
    sizes = {name: w.numel() for name, w in weights.items() if tensors.is_plain(w)}
    if sum(sizes.values()) <= _MOST_COPIED:
        return {}
    return {name: _stride(size) for name, size in sizes.items() if size > _LARGE_WEIGHT}


def _stride(size: int) -> int:
    """One that shares no factor with any axis meets all columns alike."""
    least = min(max(size // _SAMPLE, _LEAST_STRIDE), _MOST_STRIDE)
    return next(stride for stride in itertools.count(least) if math.gcd(stride, size) == 1)


def _widened(ends: Tensor) -> Tensor:
    return torch.cat([ends[:, :2].amax(0), ends[:, 2:].sum(0)])


def _is_large_table(gradient: Tensor) -> bool:
    return bool(gradient.is_sparse and gradient.numel() > _LARGE_TABLE)


def _as_counted(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse and not _is_large_table(gradient) else gradient
