"""The arrays that are measured.

Small ones are packed together, since XLA compiles a kernel for each array, and a GPU launches it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.chain.arrays import Array
from gradwatch.events.block import Records

# A pack is a matrix of this width, in which each array begins a row and ends with zeros.
ROW = 256
MOST_PACKED = 1 << 16


class Source(NamedTuple):
    """`arrays`, each less its partner in `less` or times `factor`, where those are not None."""

    arrays: Sequence[Array]
    factor: Array | None = None
    less: Sequence[Array] | None = None


@dataclass(frozen=True)
class Pack:
    places: Sequence[int]
    sizes: Records
    matrix: Array

    @property
    def first_rows(self) -> Records:
        """Of each array, and then the number of rows."""
        return np.append(0, np.maximum(-(-self.sizes // ROW), 1).cumsum())

    def with_zeros_again(self) -> "Pack":
        ends = np.repeat(self.first_rows[:-1] * ROW + self.sizes, np.diff(self.first_rows))
        used = (ends - np.arange(len(ends)) * ROW).astype(np.int32)[:, None]
        is_own = jax.lax.broadcasted_iota(np.int32, self.matrix.shape, 1) < used
        return replace(self, matrix=jnp.where(is_own, self.matrix, 0))


def split(source: Source, dtype: Any, most: int) -> tuple[list[Pack], dict[int, Array]]:
    """The elements of arrays of up to `most` in packs, and those of the others by their places."""
    arrays, less = source.arrays, source.less

    def elements(new: Array, old: Array | None) -> Array:
        if old is not None:
            wide = jnp.promote_types(new.dtype, np.float32)
            new = new.astype(wide) - old.astype(wide)
        return measurable(new if source.factor is None else times(new, source.factor), dtype)

    alone: dict[int, Array] = {}
    by_dtype: dict[object, list[int]] = {}
    for place, array in enumerate(arrays):
        if array.size > most:
            alone[place] = elements(array, less[place] if less else None)
        else:
            by_dtype.setdefault((array.dtype, less and less[place].dtype), []).append(place)
    packs = []
    for places in by_dtype.values():
        sizes = np.array([arrays[place].size for place in places])
        new, old = (_packed([side[p] for p in places]) if side else None for side in (arrays, less))
        pack = Pack(places, sizes, elements(new, old))
        # A factor may have made NaN of the padding.
        packs.append(pack if source.factor is None else pack.with_zeros_again())
    return packs, alone


def in_order(places: Sequence[Sequence[int]], tables: Sequence[Array]) -> Array:
    """The rows of all `tables`, by their places."""
    order, rows = np.argsort([place for some in places for place in some]), jnp.concatenate(tables)
    return rows.at[order].get(mode="promise_in_bounds") if (np.diff(order) < 0).any() else rows


def _packed(arrays: Sequence[Array]) -> Array:
    parts = []
    for array in arrays:
        padding = np.zeros(-array.size % ROW if array.size else ROW, array.dtype)
        parts += [jax.lax.reshape(array, [array.size]), padding]
    return jax.lax.concatenate([part for part in parts if part.size], 0).reshape(-1, ROW)


def times(array: Array, factor: Array) -> Array:
    """In float32 at least, since a half-precision factor could be 0 or Inf."""
    wide = jnp.promote_types(array.dtype, np.float32)
    return (jnp.asarray(array, wide) * factor).astype(array.dtype)


def measuring(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of arrays, which may be sharded in any way, to one with small results."""

    @functools.wraps(function)
    def on_any_mesh(*arguments: Any) -> Any:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*arguments)
        everywhere = jax.NamedSharding(mesh, jax.P())
        free = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=everywhere)
        return free(*arguments)

    compiled: Callable[..., Any] = jax.jit(on_any_mesh)
    return compiled


def measuring_dtype(arrays: Sequence[Array]) -> Any:
    """float32, unless one of them has more digits."""
    is_wide = any(array.dtype in (np.float64, np.complex128) for array in arrays)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)


def measurable(array: Array, dtype: Any) -> Array:
    return (jnp.abs(array) if jnp.iscomplexobj(array) else array).astype(dtype)
