"""What a detail step adds to the norms."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step.branches import if_due
from gradwatch.backends.jax.step.histograms import histograms, samples
from gradwatch.backends.jax.step.sources import (
    MOST_PACKED,
    Source,
    measurable,
    measuring,
    measuring_dtype,
)
from gradwatch.backends.jax.step.totals import quick_squares, totals, totals_by_row
from gradwatch.chain.arrays import Array
from gradwatch.events.block import ABSENT
from gradwatch.events.manifest import VariableInfo
from gradwatch.events.stats import GRADIENT_STATS, OF_UPDATES, OF_WEIGHTS

# A branch keeps all that it reads. So the large variables of a large model are measured in parts,
# as the backward pass goes, and their updates are estimated from a sample.
_LARGE_MODEL, _LEAST_IN_A_PART = 1 << 24, 1 << 21
UPDATE_SAMPLE = 1 << 14


class Tap(NamedTuple):
    """Gradients that are to be multiplied by `factor`, unless that is None."""

    arrays: Mapping[str, Array]
    factor: Array | None

    def source(self, names: Iterable[str]) -> Source:
        return Source([self.arrays[name] for name in names if name in self.arrays], self.factor)


class Change(NamedTuple):
    """One weight, on both sides of its update. With no `old`, `new` is the update."""

    old: Array | None
    new: Array


class Subjects(NamedTuple):
    """The variable that each row of the details is about."""

    # With its position in the chain.
    gradients: list[tuple[int, str]]
    weights: list[str]
    updates: list[str]


def large_ones(variables: Sequence[VariableInfo]) -> list[str]:
    if sum(variable.size for variable in variables) <= _LARGE_MODEL:
        return []
    return [variable.name for variable in variables if variable.size > MOST_PACKED]


def details(
    due: Array,
    failed: Array,
    variables: Sequence[VariableInfo],
    taps: Mapping[int, Tap],
    changes: Mapping[str, Change],
) -> tuple[Subjects, Array]:
    """One vector: the gradients' totals and their histograms, the weights' totals, the updates'.

    The totals of what was not measured are ABSENT.
    """
    sizes, large = {v.name: v.size for v in variables if v.size}, large_ones(variables)
    rest = sorted(sizes.keys() - set(large), key=lambda name: (sizes[name], name))
    parts = [*_parts(large, sizes), rest]
    updated = [name for name in (*rest, *large) if name in changes]
    subjects = Subjects(
        [(at, n) for names in parts for at in taps for n in names if n in taps[at].arrays],
        [name for name in updated if changes[name].old is not None],
        updated,
    )

    def updates(names: Sequence[str]) -> Source:
        chosen = [changes[name] for name in names if name in changes]
        old = [change.old for change in chosen if change.old is not None]
        return Source([change.new for change in chosen], less=old or None)

    gradients = [[tap.source(names) for tap in taps.values()] for names in parts]
    return subjects, _measured(due, failed, gradients, updates(rest), updates(large))


def _parts(names: Sequence[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    part: list[str] = []
    for name in names:
        part.append(name)
        if name == names[-1] or sum(sizes[member] for member in part) >= _LEAST_IN_A_PART:
            yield part
            part = []


@measuring
def _measured(
    due: Array, failed: Array, parts: Sequence[Sequence[Source]], exact: Source, sampled: Source
) -> Array:
    dtype = measuring_dtype(jax.tree.leaves([parts, exact, sampled]))
    done = [tap for taps in parts[:-1] for tap in _of_a_part(due, failed, taps, dtype)]
    large_weights, large_updates = _of_large_weights(due, failed, sampled, dtype)

    def measure() -> Array:
        found, elements = zip(*done, *_of_gradients(parts[-1], dtype), strict=True)
        tables = [*found, histograms(jnp.concatenate(elements))]
        tables += [totals(OF_WEIGHTS, Source(exact.less or []), dtype), large_weights]
        tables += [totals(OF_UPDATES, exact, dtype), large_updates]
        return jnp.concatenate([table.ravel() for table in tables])

    return if_due(due | failed, measure, ABSENT)


def _of_gradients(taps: Sequence[Source], dtype: Any) -> list[tuple[Array, Array]]:
    """For each tap: the totals of its gradients, and their samples."""
    return [(totals(GRADIENT_STATS, tap, dtype), samples(tap, dtype)) for tap in taps]


@functools.partial(jax.jit, static_argnums=3)
def _of_a_part(due: Array, failed: Array, taps: Sequence[Source], dtype: Any) -> Any:
    if len(taps) == 1 and taps[0].arrays:
        # No stage waits for all gradients, so neither may this. The norms have these sums already.
        failed = ~jnp.isfinite(sum(quick_squares(measurable(g, dtype)) for g in taps[0].arrays))
    return if_due(due | failed, lambda: _of_gradients(taps, dtype), ABSENT)


def _of_large_weights(due: Array, failed: Array, updates: Source, dtype: Any) -> list[Array]:
    """The totals of the weights, and those of a sample of each update."""
    if not updates.arrays:
        return [np.zeros(0, dtype)] * 2
    # The update overwrites the old weights before it is known whether the step has failed.
    old, new = Source(updates.less or []), Source(updates.arrays)
    weights = if_due(due, lambda: totals(OF_WEIGHTS, old, dtype), ABSENT)
    before = jax.lax.optimization_barrier(samples(old, dtype, UPDATE_SAMPLE)) if old.arrays else 0
    # A sample could miss a NaN.
    sums = if_due(failed, lambda: jnp.stack([measurable(w, dtype).sum() for w in new.arrays]), 0)

    def measure() -> Array:
        found = totals_by_row(OF_UPDATES, samples(new, dtype, UPDATE_SAMPLE) - before)
        return found + jnp.where(jnp.isfinite(sums), 0, jnp.abs(sums))[:, None]

    return [weights, if_due(due | failed, measure, ABSENT)]
