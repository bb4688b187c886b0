"""What a detail step adds to the norms."""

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
from gradwatch.events.stats import GRADIENT_STATS, STATS, WEIGHT_STATS, Stat
from gradwatch.recording.measuring import samples

# A sparse gradient up to this size is simply made dense. A larger one's table is never copied.
_LARGE_TABLE = 1 << 16
# Of a model with more weights, the large tensors are not copied to measure their update: sampled.
_MOST_COPIED, _LARGE_WEIGHT, _PRIMES = 1 << 24, 1 << 18, (61, 67, 71)
_UPDATE_NORM = WEIGHT_STATS.index(STATS["update_norm"])


class GradientDetails:
    def __init__(self, grads: Gradients) -> None:
        is_finite = tensors.is_on_host(grads.row) and grads.is_finite
        values = {name: _as_counted(g) for name, g in grads.present.items()}
        self._bundles = bundles.measure(
            values, GRADIENT_STATS, grads.loss_scale, sampled=True, is_finite=is_finite
        )

    def fetch(self, columns: Mapping[str, int]) -> Floats:
        rows = np.zeros((len(columns), samples.GRADIENT_WIDTH))
        for bundle in self._bundles:
            rows[[columns[name] for name in bundle.names]] = bundle.fetch()
        return rows


class WeightDetails:
    """Make this before the update, and call `finish` after it."""

    def __init__(self, grads: Gradients) -> None:
        self._measured = {"weight": bundles.measure(grads.variables, _stats_of("weight"))}
        tables = {name for name, g in grads.present.items() if _is_large_table(g)}
        kept = {name: w for name, w in grads.variables.items() if name not in tables}
        self._strides = _strides(kept)
        # For each whose update is estimated: the share of its elements in the sample.
        self.shares = {n: len(self._part(n, kept[n])) / kept[n].numel() for n in self._strides}
        # One strided tensor in a list would make a GPU take them all one at a time.
        self._lists = [[name for name in kept if name not in self._strides], [*self._strides]]
        self._before = [
            internals.copies([self._part(n, kept[n]) for n in ns]) for ns in self._lists
        ]

    def finish(self, variables: Mapping[str, Tensor]) -> None:
        updates: dict[str, Tensor] = {}
        for names, before in zip(self._lists, self._before, strict=True):
            internals.subtract_each(before, [self._part(name, variables[name]) for name in names])
            updates |= zip(names, before, strict=True)
        self._before = []
        self._measured["update"] = bundles.measure(updates, _stats_of("update"))

    def _part(self, name: str, weight: Tensor) -> Tensor:
        if name not in self._strides:
            return weight
        in_memory = sorted(range(weight.ndim), key=weight.stride, reverse=True)
        return weight.permute(in_memory).reshape(-1)[:: self._strides[name]]

    def fetch(self, columns: Mapping[str, int]) -> Floats:
        rows = np.full((len(columns), len(WEIGHT_STATS)), ABSENT)
        for subject, measured in self._measured.items():
            stats = [WEIGHT_STATS.index(stat) for stat in _stats_of(subject)]
            for bundle in measured:
                rows[np.ix_([columns[name] for name in bundle.names], stats)] = bundle.fetch()
        for name, share in self.shares.items():
            rows[columns[name], _UPDATE_NORM] /= math.sqrt(share)
        return rows


class Summaries:
    """What `SummaryGradient` writes for stock TensorBoard."""

    def __init__(self, grads: Gradients, names: Sequence[str]) -> None:
        self._parts = {}
        for name in (name for name in names if name in grads.present and grads.size(name)):
            gradient, norm = _as_counted(grads.present[name]), grads.norms[name]
            own = totals.real(tensors.elements(gradient).reshape(-1))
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
    """For those whose update is estimated. A prime that divides no axis meets all columns alike."""
    sizes = {name: w.numel() for name, w in weights.items() if tensors.is_plain(w)}
    if sum(sizes.values()) <= _MOST_COPIED:
        return {}
    large = {name: size for name, size in sizes.items() if size > _LARGE_WEIGHT}
    return {name: next((p for p in _PRIMES if size % p), 1) for name, size in large.items()}


def _widened(ends: Tensor) -> Tensor:
    return torch.cat([ends[:, :2].amax(0), ends[:, 2:].sum(0)])


def _stats_of(subject: str) -> list[Stat]:
    return [stat for stat in WEIGHT_STATS if stat.of == subject]


def _is_large_table(gradient: Tensor) -> bool:
    return bool(gradient.is_sparse and gradient.numel() > _LARGE_TABLE)


def _as_counted(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse and not _is_large_table(gradient) else gradient
