"""Totals and histograms of many tensors, in few ops.

Small tensors go to the host whole. Large ones are totalled on the device, and send a sample.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradwatch.backends.torch import internals, shards
from gradwatch.backends.torch.stats import tensors
from gradwatch.backends.torch.stats.tensors import fetched
from gradwatch.backends.torch.stats.totals import combine, real, totals
from gradwatch.events.block import HISTOGRAM_SAMPLE, Floats
from gradwatch.events.stats import Stat
from gradwatch.recording.measuring import samples


@dataclass(frozen=True)
class Small:
    names: list[str]
    elements: Tensor
    sizes: list[int]
    stats: Sequence[Stat]
    sampled: bool

    def fetch(self) -> Floats:
        """For each tensor its totals, and then any histogram."""
        joined = samples.Joined(fetched(self.elements), self.sizes)
        totals = [joined.totals(stat) for stat in self.stats]
        return np.column_stack([*totals, joined.histograms()] if self.sampled else totals)


@dataclass(frozen=True)
class Large:
    names: list[str]
    totals: Tensor  # [tensors, stats]
    sample: Tensor | None  # [tensors, elements]

    def fetch(self) -> Floats:
        if self.sample is None:
            return fetched(self.totals)
        return np.hstack([fetched(self.totals), samples.histograms(fetched(self.sample))])


Bundle = Small | Large


def table(bundles: Sequence[Bundle], places: Mapping[str, int], width: int, fill: float) -> Floats:
    """What they measured, with a row for each name in `places`. This waits for the device."""
    rows = np.full((len(places), width), fill, float)
    for bundle in bundles:
        rows[[places[name] for name in bundle.names]] = bundle.fetch()
    return rows


def measure(
    values: Mapping[str, Tensor],
    stats: Sequence[Stat],
    scale: Tensor | None = None,
    *,
    sampled: bool = False,
    is_finite: bool = False,
) -> list[Bundle]:
    """Of `values` divided by `scale`, which may be known to be finite. Empty ones are left out."""
    small = [(n, t) for n, t in values.items() if 0 < t.numel() <= HISTOGRAM_SAMPLE]
    small = [(name, tensor) for name, tensor in small if tensors.is_plain(tensor)]
    bundles: list[Bundle] = []
    for places in tensors.grouped((tensor.dtype, tensor.device) for _, tensor in small):
        names, parts = [small[p][0] for p in places], [small[p][1] for p in places]
        joined, sizes = real(internals.joined(parts), scale), [part.numel() for part in parts]
        bundles.append(Small(names, joined, sizes, stats, sampled))
    done, of_shards = dict(small), functools.partial(combine, stats)
    for names, flat, groups in _alike({n: t for n, t in values.items() if n not in done}):
        flat = flat if flat[0].numel() else [flat[0].new_zeros(1)]
        found = shards.combined(totals(flat, stats, scale, is_finite=is_finite), groups, of_shards)
        chosen = real(torch.stack(list(map(sample, flat))), scale) if sampled else None
        bundles.append(Large(names, found, chosen))
    return bundles


def _alike(values: Mapping[str, Tensor]) -> Iterator[tuple[list[str], list[Tensor], shards.Groups]]:
    """Those of one size, to stack. A sharded one is alone: each process must do the same."""
    names = [name for name, tensor in values.items() if tensor.numel()]
    flat = [tensors.elements(values[name]).reshape(-1) for name in names]
    groups = [shards.groups_of(values[name]) for name in names]
    keys = (
        name if split or not own.numel() else (own.numel(), own.dtype, own.device)
        for name, own, split in zip(names, flat, groups, strict=True)
    )
    for places in tensors.grouped(keys):
        first = flat[places[0]]
        most = max(1, tensors.piece_size(first.device) // max(1, first.numel()))
        for start in range(0, len(places), most):
            chosen = places[start : start + most]
            yield [names[p] for p in chosen], [flat[p] for p in chosen], groups[chosen[0]]


def sample(vector: Tensor) -> Tensor:
    if len(vector) <= HISTOGRAM_SAMPLE:
        return vector.clone()
    return vector.index_select(0, _spread(len(vector), vector.device))


@functools.lru_cache(256)
def _spread(size: int, device: torch.device) -> Tensor:
    return torch.from_numpy(samples.spread(size)).to(device, non_blocking=True)
