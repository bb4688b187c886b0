"""Keeps the arguments of the first step that fails. The host learns of it too late to do so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.inspection.arguments import Batch, Given
from gradwatch.backends.jax.names import is_real, spelt
from gradwatch.backends.jax.step.branches import replaced_if
from gradwatch.chain.arrays import Array

# Of a larger argument, no copy is kept.
MOST_ELEMENTS = 1 << 25
# Any other state of the latch is the place in `Latch._kinds` of the call that it keeps.
_OPEN, _DISARMED = -1, -2


@dataclass
class Kind:
    """Calls of one step on arguments of the same types. `given` has those in place of leaves."""

    given: Given
    # By the place of each leaf that is kept: where in the pool it is.
    slots: Mapping[int, object]
    number: Array
    batch: Batch | None = None


class Latch:
    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._state: Array = np.int32(_DISARMED)
        self._kinds: dict[object, Kind] = {}
        # Batches of different shapes share the copy of the weights.
        self._pool: dict[object, Array] = {}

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
            slots = {p: (p, t.shape, t.dtype) for p, t in _fitting(given).items()}
            abstract = replace(given, leaves=[jax.typeof(leaf) for leaf in given.leaves])
            kind = Kind(abstract, slots, placed(np.int32(len(self._kinds))))
            self._kinds[key] = kind
        self._current, kept = kind, []
        # They leave the pool, so that a step that raises leaves no donated array in it.
        for place, slot in kind.slots.items():
            held = self._pool.pop(slot, None)
            kept.append(placed(_blank(given.leaves[place])) if held is None else held)
        return (placed(self._state), kind.number), kept

    def after(self, batch: Batch, state: Array | None, kept: Sequence[Array]) -> None:
        if state is not None:
            self._state, self._current.batch = state, batch
            self._pool.update(zip(self._current.slots.values(), kept, strict=True))

    def is_open(self) -> bool:
        return int(self._state) < 0

    def kept(self) -> tuple[Kind, dict[int, Array]] | None:
        """The call that failed, and by their places those of its leaves that were kept."""
        if self.is_open():
            return None
        kind = list(self._kinds.values())[int(self._state)]
        return kind, {place: self._pool[slot] for place, slot in kind.slots.items()}


def kept_if(
    failed: Array, latch: tuple[Array, Array], given: Given, kept: list[Array]
) -> tuple[Array, list[Array]]:
    """Inside the step: the latch's new state, and the copies."""
    state, number = latch
    due = failed & (state == _OPEN)
    if kept:
        leaves = [_strong(given.leaves[place]) for place in _fitting(given)]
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


def _fitting(given: Given) -> dict[int, Any]:
    """The needed leaves' types by their places, less those of arguments that are too large."""
    types: dict[int, Any] = {}
    needed = set(given.needed)
    for places in given.places():
        own = {place: jax.typeof(given.leaves[place]) for place in places if place in needed}
        types |= own if sum(t.size for t in own.values()) <= MOST_ELEMENTS else {}
    return types


def _blank(leaf: Array) -> Array:
    """From NumPy if that will do, since JAX would compile for each shape."""
    if isinstance(leaf, jax.Array) and (leaf.committed or not isinstance(leaf.dtype, np.dtype)):
        return _strong(jnp.zeros_like(leaf))
    return np.zeros(np.shape(leaf), jax.typeof(leaf).dtype)


def _strong(array: Array) -> Array:
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _placed_like(leaf: Array, copy: Array) -> Array:
    sharding = jax.typeof(leaf).sharding
    is_same = not sharding.mesh.explicit_axes or jax.typeof(copy).sharding == sharding
    return copy if is_same else jax.sharding.reshard(copy, sharding)
