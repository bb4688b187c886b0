"""The totals that stats ask for, of large tensors, in few passes over their memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.stats import tensors
from gradwatch.events.stats import Stat

# Totals of the elements' magnitudes, as the order of a norm.
_ORDERS = {"sum": 1, "largest": math.inf}
# These come out the same in any precision, and at any loss scale.
_COUNTS = ("count", "rare_count")


def totals(
    vectors: Sequence[Tensor], stats: Sequence[Stat], scale: Tensor | None, *, is_finite: bool
) -> Tensor:
    """[vectors, stats], of vectors of one size divided by `scale`.

    If they are known to be finite, the pass that counts NaN and Inf is spared.
    """
    first = vectors[0]
    wide, found = tensors.widest(first.device), {}
    has_quick_norms = not tensors.is_on_host(first) and wide == torch.float64
    for stat in stats:
        if stat.total == "norm":
            found[stat] = real(tensors.norms(vectors), scale)
        elif stat.total == "rare_count" and is_finite:
            found[stat] = first.new_zeros(len(vectors), dtype=wide)
        elif stat.total in _ORDERS and stat.each is Stat.each and has_quick_norms:
            norms = internals.each_norm(vectors, _ORDERS[stat.total])
            found[stat] = real(torch.stack(norms), scale)
    if others := [stat for stat in stats if stat not in found]:
        found |= _piece_by_piece(vectors, others, scale)
    return torch.stack([found[stat] for stat in stats], 1)


def combine(stats: Sequence[Stat], parts: Tensor) -> Tensor:
    """The totals of whole tensors, from those of their parts on the first axis."""
    return torch.stack(list(map(_combine, stats, parts.unbind(-1))), -1)


def real(tensor: Tensor, scale: Tensor | None = None) -> Tensor:
    tensor = tensor.float() if tensor.dtype.itemsize < 4 else tensor
    return tensor if scale is None else tensor / scale.to(tensor.device)


def _piece_by_piece(
    vectors: Sequence[Tensor], stats: Sequence[Stat], scale: Tensor | None
) -> dict[Stat, Tensor]:
    """All stats of one piece, while a CPU has it in its cache."""
    matrix = torch.stack(vectors) if len(vectors) > 1 else vectors[0][None]
    parts, scratch = defaultdict(list), _Scratch()
    only_counts = all(stat.total in _COUNTS for stat in stats)
    for piece in matrix.split(tensors.piece_size(matrix.device), 1):
        piece = piece if only_counts else real(piece, scale)
        for each, alike in itertools.groupby(stats, lambda stat: stat.each):
            values = each(scratch.cleared(), piece)
            for stat in alike:
                parts[stat].append(_of_rows(stat, values))
    wide = tensors.widest(matrix.device)
    return {stat: _combine(stat, torch.stack(part).to(wide)) for stat, part in parts.items()}


def _of_rows(stat: Stat, values: Tensor) -> Tensor:
    """A sum in float64 takes a copy, so a CPU first tries without."""
    if stat.total != "sum":
        return values.amax(1) if stat.total == "largest" else values.sum(1, dtype=torch.float32)
    if tensors.is_on_host(values) and tensors.are_finite(sums := values.sum(1)):
        return sums
    return values.sum(1, dtype=tensors.widest(values.device))


def _combine(stat: Stat, parts: Tensor) -> Tensor:
    if stat.total == "norm":
        return tensors.joint_norm(parts)
    return parts.amax(0) if stat.total == "largest" else parts.sum(0)


class _Scratch:
    """`Math` that uses the same memory again. Comparisons give floats, which sum much faster."""

    clip, sign, sqrt, where = torch.clip, torch.sign, torch.sqrt, torch.where

    def __init__(self) -> None:
        self._buffers: dict[object, Tensor] = {}
        self._used = 0

    def cleared(self) -> "_Scratch":
        """Its results so far may be overwritten."""
        self._used = 0
        return self

    def abs(self, values: Tensor) -> Tensor:
        return torch.abs(values, out=self._like(values))

    def not_equal(self, values: Tensor, other: Tensor | float) -> Tensor:
        return torch.ne(values, other, out=self._like(values))

    def isnan(self, values: Tensor) -> Tensor:
        return self.not_equal(values, values)

    def isinf(self, values: Tensor) -> Tensor:
        return self.abs(values).eq_(math.inf)

    def _like(self, values: Tensor) -> Tensor:
        self._used += 1
        if (key := (self._used, values.shape, values.dtype)) not in self._buffers:
            self._buffers[key] = torch.empty_like(values)
        return self._buffers[key]
