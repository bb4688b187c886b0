"""Totals and histograms of many tensors, in few ops.

Small tensors go to the host whole. Large ones are totalled on the device, and send a sample.
"""

import functools
import itertools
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

# How many elements the host works on at once, to stay within its cache.
_HOST_PIECE = 1 << 16


@dataclass(frozen=True)
class Small:
    names: list[str]
    elements: Tensor
    sizes: list[int]
    stats: Sequence[Stat]
    sampled: bool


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


def measure(
    values: Mapping[str, Tensor],
    stats: Sequence[Stat],
    scale: Tensor | None = None,
    *,
    sampled: bool = False,
    is_finite: bool = False,
) -> list[Bundle]:
    """Of `values` divided by `scale`, which may be known to be finite. Empty ones are left out."""
    small = [(name, tensor) for name, tensor in values.items() if _is_small(tensor)]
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


def fetch(
    measured: Sequence[Sequence[Bundle]], columns: Mapping[str, int], width: int, fill: float
) -> Floats:
    """For each result of `measure`, and each name: its totals, and then any histogram.

    All are of the same stats, so the small tensors of many steps are counted together.
    """
    found = np.full((len(measured), len(columns), width), fill, float)
    small: list[tuple[int, Small]] = []
    for step, bundles in enumerate(measured):
        for bundle in bundles:
            if isinstance(bundle, Small):
                small.append((step, bundle))
            else:
                found[step, [columns[name] for name in bundle.names]] = bundle.fetch()
    ends = itertools.accumulate(sum(bundle.sizes) for _, bundle in small)
    for places in tensors.grouped(end // _HOST_PIECE for end in ends):
        batch = [small[place] for place in places]
        cells = [(step, columns[name]) for step, bundle in batch for name in bundle.names]
        found[tuple(zip(*cells, strict=True))] = _counted([bundle for _, bundle in batch])
    return found


def _counted(bundles: Sequence[Small]) -> Floats:
    elements = np.concatenate([fetched(bundle.elements) for bundle in bundles])
    joined = samples.Joined(elements, [size for bundle in bundles for size in bundle.sizes])
    totals = [joined.totals(stat) for stat in bundles[0].stats]
    return np.column_stack([*totals, joined.histograms()] if bundles[0].sampled else totals)


def _is_small(tensor: Tensor) -> bool:
    return 0 < tensor.numel() <= HISTOGRAM_SAMPLE and tensors.is_plain(tensor)


def _alike(values: Mapping[str, Tensor]) -> Iterator[tuple[list[str], list[Tensor], shards.Groups]]:
    """Those of one size, to stack. A sharded one is alone: each process must do the same."""
    names = [name for name, tensor in values.items() if tensor.numel()]
    flat = [tensors.flat(tensors.elements(values[name])) for name in names]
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
