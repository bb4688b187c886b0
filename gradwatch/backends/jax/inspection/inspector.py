"""Probes and replays the steps that `watcher.jit` compiled: see `recording.inspections`."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.hook import Hook
from gradwatch.backends.jax.inspection.arguments import Batch, Given
from gradwatch.backends.jax.inspection.latch import MOST_ELEMENTS, Latch
from gradwatch.backends.jax.inspection.replay import replay
from gradwatch.backends.jax.names import is_real
from gradwatch.chain.arrays import Array
from gradwatch.events.block import Records
from gradwatch.events.inspections import Cut, Probe, Values
from gradwatch.recording.faults import unknown
from gradwatch.recording.inspections import Replayed
from gradwatch.recording.measuring.summaries import summarise

# A probe summarises as many rows as make up this many elements.
_MOST_PROBED = 1 << 20


class Inspector:
    def __init__(self, hook: Hook, replays: bool) -> None:
        self._hook, self.latch = hook, Latch(replays)
        self._latest: tuple[Batch, dict[int, Array]] | None = None
        # What the latest step returned, until the next begins.
        self.result: object = None

    def after(self, given: Given, batch: Batch, result: object) -> None:
        self.result = result
        self._latest = batch, {place: given.leaves[place] for place in batch.names}

    def arm(self, armed: bool) -> None:
        self.latch.arm(armed)

    def is_open(self) -> bool:
        return self.latch.is_open()

    def cuts(self) -> Sequence[tuple[object, Cut]]:
        return ()  # in JAX every variable has a gradient, if only of 0

    def probe(self, step: int) -> Probe | None:
        if self._latest is None:
            return None
        batch, arrays = self._latest
        donated = {
            p for p, array in arrays.items() if isinstance(array, jax.Array) and array.is_deleted()
        }
        values = {p: _summary(array) for p, array in arrays.items() if p not in donated}
        inputs = tuple(summary for place, summary in values.items() if place not in batch.targets)
        targets = tuple(summary for place, summary in values.items() if place in batch.targets)
        return Probe(step, inputs, targets, batch.entries)

    def replay(self) -> Replayed:
        kind, leaves = self.latch.kept() or (None, {})
        if kind is None or kind.batch is None:
            advice = "Call the optimizer in the step itself, outside any scan, cond or inner jit."
            return Replayed(unknown("the step that failed was not kept for a replay", advice))
        too_large = unknown(
            f"an argument of over {MOST_ELEMENTS >> 20} million numbers is not kept for a replay",
            "CheckGradient leaves the weights intact for one, if the step returns them.",
        )
        if not leaves.keys() >= kind.batch.names.keys():
            return Replayed(too_large)
        if not leaves.keys() >= set(kind.given.needed):
            leaves = _intact(kind.given, self.result) | leaves
        arrays = {name: _on_host(leaves[place]) for place, name in kind.batch.names.items()}
        origin = replay(self._hook, kind.given, kind.batch, leaves)
        # With zeros for the weights, only a fault of the batch is one of the real step.
        if not leaves.keys() >= set(kind.given.needed) and origin.where not in (
            "inputs",
            "targets",
        ):
            origin = too_large
        found = Replayed(origin, batch=_restored(kind.given, kind.batch, arrays))
        return replace(found, arrays={name.replace("/", "."): a for name, a in arrays.items()})


def _intact(given: Given, result: object) -> dict[int, Array]:
    """By their places: the leaves of each argument that the step returned, if all are finite."""
    found: dict[int, Array] = {}
    for structure, places in zip(given.structure.children(), given.places(), strict=True):
        shapes = [given.leaves[place].shape for place in places]

        def is_like(node: object, wanted: object = (structure, shapes)) -> bool:
            leaves, own = jax.tree.flatten(node)
            return (own, list(map(np.shape, leaves))) == wanted

        alike = [node for node in jax.tree.leaves(result, is_leaf=is_like) if is_like(node)]
        leaves = jax.tree.leaves(alike[:1])
        if leaves and all(not leaf.is_deleted() and _is_finite(leaf) for leaf in leaves):
            found |= zip(places, leaves, strict=True)
    return found


def _is_finite(array: Array) -> bool:
    return not is_real(array) or bool(jnp.isfinite(array).all())


def _on_host(array: Array) -> Records:
    """NumPy has no bfloat16 of its own, and so could neither summarise nor save it."""
    copy = np.array(array)
    return copy.astype(np.float32) if copy.dtype.kind == "V" else copy


def _summary(array: Array) -> Values:
    rows = max(2, _MOST_PROBED * len(array) // max(array.size, 1))
    first = _on_host(np.asarray(array)[:rows])
    return replace(summarise(first, tuple(array.shape)), dtype=array.dtype.name)


def _restored(given: Given, batch: Batch, arrays: dict[str, Records]) -> tuple[object, ...]:
    """The arguments that hold the batch, each in the structure that the step got."""
    parts = []
    for structure, places in zip(given.structure.children(), given.places(), strict=True):
        if any(place in batch.names for place in places):
            leaves = (arrays.get(batch.names.get(place, "")) for place in places)
            parts.append(jax.tree.unflatten(structure, leaves))
    return tuple(parts)
