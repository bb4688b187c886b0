"""Keeps the arguments of the first step that fails. The host learns of it too late to do so."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.inspection.arguments import Batch, Given
from gradwatch.backends.jax.names import is_real, spelt
from gradwatch.backends.jax.step.branches import replaced_if
from gradwatch.backends.jax.step.sources import MOST_PACKED_OFTEN
from gradwatch.chain.arrays import Array

# Of a larger argument, no copy is kept.
MOST_ELEMENTS = 1 << 25
# Any other state of the latch is the place in `Latch._kinds` of the call that it keeps.
_OPEN, _DISARMED = -1, -2
# The leaves whose copies share one array: the place, the shape and the dtype of each.
_Slot = tuple[tuple[int, tuple[int, ...], Any], ...]


@dataclass
class Kind:
    """Calls of one step on arguments of the same types. `given` has those in place of leaves."""

    given: Given
    slots: Sequence[_Slot]
    number: Array
    batch: Batch | None = None


class Latch:
    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._state: Array = np.int32(_DISARMED)
        self._kinds: dict[object, Kind] = {}
        # Batches of different shapes share the copy of the weights.
        self._pool: dict[_Slot, Array] = {}

    def arm(self, armed: bool) -> None:
        self._state = np.int32(_OPEN if armed else _DISARMED)

    def before(
        self, given: Given, placed: Callable[[Array], Array]
    ) -> tuple[tuple[Array, Array] | None, list[Array]]:
        """What `kept_if` needs. The step is given the list to donate."""
        if not self._is_wanted:
            return None, []
        # This is on every step, and `jax.typeof` takes several times as long.
        needed = map(given.leaves.__getitem__, given.needed)
        types = tuple([(getattr(a, "shape", ()), getattr(a, "dtype", type(a))) for a in needed])
        key = given.arguments, given.structure, tuple(given.static.items()), types
        if (kind := self._kinds.get(key)) is None:
            abstract = replace(given, leaves=[jax.typeof(leaf) for leaf in given.leaves])
            kind = Kind(abstract, _slots(given), placed(np.int32(len(self._kinds))))
            self._kinds[key] = kind
        self._current, kept = kind, []
        # They leave the pool, so that a step that raises leaves no donated array in it.
        for slot in kind.slots:
            held = self._pool.pop(slot, None)
            kept.append(placed(_blank(given, slot)) if held is None else held)
        return (placed(self._state), kind.number), kept

    def after(self, batch: Batch, state: Array | None, kept: Sequence[Array]) -> None:
        if state is not None:
            self._state, self._current.batch = state, batch
            self._pool.update(zip(self._current.slots, kept, strict=True))

    def is_open(self) -> bool:
        return int(self._state) < 0

    def kept(self) -> tuple[Kind, dict[int, Array]] | None:
        """The call that failed, and by their places those of its leaves that were kept."""
        if self.is_open():
            return None
        kind = list(self._kinds.values())[int(self._state)]
        return kind, dict(pair for slot in kind.slots for pair in _unpacked(slot, self._pool[slot]))


def kept_if(
    failed: Array, latch: tuple[Array, Array], given: Given, kept: list[Array]
) -> tuple[Array, list[Array]]:
    """Inside the step: the latch's new state, and the copies."""
    state, number = latch
    due = failed & (state == _OPEN)
    if kept:
        leaves = [_packed(given, slot) for slot in _slots(given)]
        kept = [_placed_like(leaf, copy) for leaf, copy in zip(leaves, kept, strict=True)]
        kept = replaced_if(due, leaves, kept)
    return jnp.where(due, number, state), kept


def loss_failed(result: Any) -> Array:
    """The loss is what the step returns under that name, or else its first bare number."""
    scalars = [
        (path, leaf)
        for path, leaf in jax.tree.leaves_with_path(result)
        if isinstance(leaf, jax.Array) and not leaf.ndim and is_real(leaf)
    ]
    named = (leaf for path, leaf in scalars if spelt(path).endswith("loss"))
    bare = (leaf for path, leaf in scalars if not any(c.isalpha() for c in spelt(path)))
    return ~jnp.isfinite(next(named, next(bare, 0.0)))


def _slots(given: Given) -> list[_Slot]:
    """For the needed leaves, less those of arguments that are too large.

    Each array costs the host time on every step, so an argument's small ones share a slot. Not so
    with several devices, where that would bring sharded ones together.
    """
    slots: dict[object, _Slot] = {}
    needed, packs = set(given.needed), jax.device_count() == 1
    for places in given.places():
        types = {place: jax.typeof(given.leaves[place]) for place in places if place in needed}
        if sum(t.size for t in types.values()) > MOST_ELEMENTS:
            continue
        for place, t in types.items():
            key = (
                (places, t.dtype) if packs and is_real(t) and t.size <= MOST_PACKED_OFTEN else place
            )
            slots[key] = (*slots.get(key, ()), (place, t.shape, t.dtype))
    return list(slots.values())


def _packed(given: Given, slot: _Slot) -> Array:
    leaves = [_strong(given.leaves[place]) for place, _, _ in slot]
    return jnp.concatenate(leaves, axis=None) if leaves[1:] else leaves[0]


def _unpacked(slot: _Slot, copy: Array) -> Iterator[tuple[int, Array]]:
    ends = np.cumsum([math.prod(shape) for _, shape, _ in slot])
    parts = np.split(np.array(copy), ends[:-1]) if slot[1:] else [copy]
    for (place, shape, _), part in zip(slot, parts, strict=True):
        yield place, part.reshape(shape)


def _blank(given: Given, slot: _Slot) -> Array:
    """From NumPy if that will do, since JAX would compile for each shape."""
    place, shape, dtype = slot[0]
    if slot[1:]:
        return np.zeros(sum(math.prod(shape) for _, shape, _ in slot), dtype)
    leaf = given.leaves[place]
    if isinstance(leaf, jax.Array) and (leaf.committed or not isinstance(dtype, np.dtype)):
        return _strong(jnp.zeros_like(leaf))
    return np.zeros(shape, dtype)


def _strong(array: Array) -> Array:
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _placed_like(leaf: Array, copy: Array) -> Array:
    sharding = jax.typeof(leaf).sharding
    is_same = not sharding.mesh.explicit_axes or jax.typeof(copy).sharding == sharding
    return copy if is_same else jax.sharding.reshard(copy, sharding)
