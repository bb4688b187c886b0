"""Reduces arrays to the totals that stats ask for, truly at any scale.

A sum or a norm has three columns: of the elements scaled down, as they are, and scaled up. One of
them is in range, and `in_range` picks it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step import branches
from gradwatch.backends.jax.step.sources import MOST_PACKED, Pack, Source, in_order, split
from gradwatch.chain.arrays import Array, Math
from gradwatch.events.block import Floats
from gradwatch.events.stats import Stat

# What underflows must be no more than the inverse of this share of a sum.
_MARGIN = 2.0**20
_SCALED = ("sum", "norm")


def totals(stats: Sequence[Stat], source: Source, dtype: Any, most: int = MOST_PACKED) -> Array:
    """A row for each array, with `width(stats)` columns."""
    if not source.arrays:
        return np.zeros((0, width(stats)), dtype)
    packs, alone = split(source, dtype, most)
    places, tables = [pack.places for pack in packs], [_of_a_pack(stats, pack) for pack in packs]
    if alone:
        places.append(list(alone))
        tables.append(_reduced(stats, list(alone.values()), None))
    return in_order(places, tables)


def totals_by_row(stats: Sequence[Stat], matrix: Array) -> Array:
    return _reduced(stats, [matrix], 1)


def in_range(xp: Math, columns: Array, sizes: Array) -> tuple[Array, Array]:
    """Of a stat's three columns: the total of the elements over `2 ** shift`, and the shift."""
    down, plain, up = columns[:, 0], columns[:, 1], columns[:, 2]
    too_large, too_small = xp.isinf(plain), plain < _least(sizes, columns.dtype)
    shifts = (too_large.astype(np.int32) - too_small.astype(np.int32)) * _shift(columns.dtype)
    return xp.where(too_large, down, xp.where(too_small, up, plain)), shifts


def quick_squares(array: Array) -> Array:
    """Their sum, which may overflow or underflow."""
    return jnp.sum(array * array)


def width(stats: Sequence[Stat]) -> int:
    return sum(3 if stat.total in _SCALED else 1 for stat in stats)


def true_totals(stats: Sequence[Stat], rows: Array, sizes: Floats) -> Floats:
    """On the host: a column for each stat, in float64."""
    found = np.empty((len(rows), len(stats)))
    for index, stat in enumerate(stats):
        columns = rows[:, width(stats[:index]) :]
        if stat.total in _SCALED:
            total, shifts = in_range(np, columns, sizes)
            total = total.astype(np.float64)
            found[:, index] = np.ldexp(np.sqrt(total) if stat.total == "norm" else total, shifts)
        else:  # beyond 2 ** 24, float32 may round a count up
            found[:, index] = np.minimum(
                columns[:, 0], np.inf if stat.total == "largest" else sizes
            )
    return found


def _least(sizes: Array, dtype: Any) -> Array:
    """A smaller sum of so many elements may have lost too much to underflow."""
    return np.asarray(sizes * _MARGIN * float(np.finfo(dtype).tiny), dtype)


def _shift(dtype: Any) -> int:
    return int(np.finfo(dtype).maxexp * 5 // 8)


def _of_a_pack(stats: Sequence[Stat], pack: Pack) -> Array:
    starts, ends = pack.first_rows[:-1, None], pack.first_rows[1:, None]
    rows = starts + np.arange((ends - starts).max())
    own = totals_by_row(stats, pack.matrix).at[np.minimum(rows, ends - 1)]
    own = jnp.where((rows < ends)[..., None], own.get(mode="promise_in_bounds"), 0)
    is_largest = np.array([s.total == "largest" for s in stats for _ in range(width([s]))])
    return jnp.where(is_largest, own.max(1), own.sum(1)) if is_largest.any() else own.sum(1)


def _reduced(stats: Sequence[Stat], arrays: Sequence[Array], axis: int | None) -> Array:
    """A CPU would take many sums of floats one element at a time, so each gets its own pass."""
    dtype = arrays[0].dtype
    is_apart = branches.on_cpu() and dtype == np.float32
    found = {s.name: _in_float64(s, axis, arrays) for s in stats if is_apart and s.total in _SCALED}
    if rest := tuple(stat for stat in stats if stat.name not in found):
        found |= _together(rest, axis, arrays)
    columns = [
        column.view(dtype) if stat.total == "largest" else column.astype(dtype)
        for stat in stats
        for column in found[stat.name]
    ]
    # Unlike a stack, this is one kernel with all that makes the columns.
    shape = len(columns[0]), len(columns)
    spread = [jax.lax.broadcast_in_dim(column, shape, [0]) for column in columns]
    return jax.lax.select_n(jax.lax.broadcasted_iota(np.int32, shape, 1), *spread)


def _together(stats: Sequence[Stat], axis: int | None, arrays: Sequence[Array]) -> Any:
    each = [_in_one_pass(stats, array, (axis,) if axis else range(array.ndim)) for array in arrays]
    return jax.tree.map(lambda *parts: jnp.hstack(parts), *each)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _in_one_pass(stats: Sequence[Stat], array: Array, axes: Sequence[int]) -> Any:
    dtype, whole = array.dtype, np.dtype(f"int{8 * array.dtype.itemsize}")
    # Were they constants, XLA would square the elements first and scale them after.
    down, up = jax.lax.optimization_barrier(
        [dtype.type(2.0 ** (sign * _shift(dtype))) for sign in (-1, 1)]
    )

    def terms(stat: Stat) -> list[Array]:
        if stat.total == "norm":
            return [x * x for x in (array * down, array, array * up)]
        if stat.total == "largest":  # magnitudes are in the order of their bits, and NaN is last
            return [array.view(whole) & np.iinfo(whole).max]
        each = stat.each(jnp, array)
        return [each * down, each, each * up] if stat.total == "sum" else [each.astype(np.uint32)]

    def combined(left: Any, right: Any) -> Any:
        ways = {s.name: jax.lax.max if s.total == "largest" else jax.lax.add for s in stats}
        return {name: list(map(way, left[name], right[name])) for name, way in ways.items()}

    operands = {stat.name: terms(stat) for stat in stats}
    zeros = jax.tree.map(lambda operand: operand.dtype.type(0), operands)
    return jax.lax.reduce(operands, zeros, combined, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_float64(stat: Stat, axis: int | None, arrays: Sequence[Array]) -> list[Array]:
    power = 2 if stat.total == "norm" else 1

    def terms(array: Array) -> Array:
        if stat.of == "weight" and power == 1:  # XLA would store a conversion with two readers
            return stat.each(jnp, array).astype(np.float64)
        wide = array.astype(np.float64)
        return wide * wide if power == 2 else stat.each(jnp, wide)

    def total(array: Array) -> Array:
        if stat.of or axis or array.size <= MOST_PACKED:
            return jnp.sum(terms(array), axis)
        # A large gradient's norm is taken on every step, and float32 is quicker where it will do.
        quick = quick_squares(array)
        will_do = (quick >= _least(array.size, quick.dtype)) & jnp.isfinite(quick)
        return jax.lax.cond(will_do, lambda: quick.astype(np.float64), lambda: terms(array).sum())

    with jax.enable_x64():
        sums = jnp.hstack([total(array) for array in arrays])
        units = (math.ldexp(1, sign * power * _shift(np.float32)) for sign in (-1, 0, 1))
        return [(sums * unit).astype(np.float32) for unit in units]


@_in_float64.defjvp  # type: ignore[untyped-decorator]
def _derivative(stat: Stat, axis: int | None, arrays: Array, tangents: Array) -> Any:
    """JAX would take it outside the block in which float64 exists."""
    return jax.jvp(lambda each: _together((stat,), axis, each)[stat.name], arrays, tangents)
