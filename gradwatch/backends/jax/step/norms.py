"""Norms that are NaN or Inf only if an element is, though they are not float64."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step.sources import Source, measuring, measuring_dtype
from gradwatch.backends.jax.step.totals import in_range, totals
from gradwatch.chain.arrays import Array
from gradwatch.events.block import ABSENT
from gradwatch.events.stats import STATS

_NORM = replace(STATS["norm"], total="norm")
# Packing is a copy, and this is on every step.
_MOST_PACKED = 1 << 12


class Norms(NamedTuple):
    """Each norm is `root * 2 ** shift`."""

    roots: Array
    shifts: Array

    @classmethod
    def absent(cls, size: int, dtype: Any) -> "Norms":
        return cls(np.full(size, ABSENT, dtype), np.zeros(size, np.int32))

    def take(self, places: Sequence[int]) -> "Norms":
        if list(places) == list(range(len(self.roots))):
            return self
        return Norms(*(part[np.array(places, np.int32)] for part in self))

    def put(self, places: Sequence[int], new: "Norms") -> "Norms":
        if list(places) == list(range(len(self.roots))):
            return new
        index = np.array(places, np.int32)
        parts = zip(self, new, strict=True)
        return Norms(*(jnp.asarray(a).at[index].set(jnp.asarray(b, a.dtype)) for a, b in parts))

    def times(self, factors: Array) -> "Norms":
        return Norms(jnp.where(self.roots == ABSENT, ABSENT, self.roots * factors), self.shifts)

    def joint(self) -> "Norms":
        """The norm of them all."""
        top = jnp.max(self.shifts)
        roots = self.roots * two_to(self.shifts - top, self.roots.dtype)
        unit = jnp.where(jnp.max(roots) > 0, jnp.max(roots), 1)
        return Norms(unit * jnp.sqrt(jnp.sum(jnp.square(roots / unit))), top)

    def factors_to(self, limits: Array) -> Array:
        """What brings each down to its limit. NaN for one that is not finite: 0 would hide it."""
        factors = jnp.minimum(limits / self.roots * two_to(-self.shifts, self.roots.dtype), 1)
        return jnp.where(jnp.isfinite(self.roots), factors, jnp.nan)


def two_to(exponents: Array, dtype: Any) -> Array:
    """Exact, since it is made of bits. It is 0 below the range of `dtype`."""
    info = np.finfo(dtype)
    biased = jnp.maximum(exponents + (info.maxexp - 1), 0).astype(f"int{info.bits}")
    return jax.lax.bitcast_convert_type(biased << info.nmant, dtype)


@measuring
def norms(arrays: Sequence[Array]) -> Norms:
    columns = totals([_NORM], Source(arrays), measuring_dtype(arrays), _MOST_PACKED)
    squares, shifts = in_range(jnp, columns, np.array([array.size for array in arrays]))
    return Norms(jnp.sqrt(squares), shifts)
