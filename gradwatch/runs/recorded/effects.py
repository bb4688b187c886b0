"""The `rules()` table: what each stage of the chain did to each variable."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from gradwatch.chain.plan import Stage
from gradwatch.chain.table import Effect, rules_table
from gradwatch.events.block import ABSENT, Floats, Outcome, Records
from gradwatch.runs.cache import remember
from gradwatch.runs.outline import Phase
from gradwatch.runs.recorded.blocks import BlockStretch
from gradwatch.runs.recorded.chains import by_chain, stages_lacking
from gradwatch.runs.recorded.skips import skips_in
from gradwatch.runs.source import Columns, Source

# Norms are stored as float32, so a smaller change may be only rounding.
TOLERANCE = 1e-6


def current_rules(source: Source) -> pd.DataFrame:
    """A set of rows for each chain that the current steps went through."""
    current = [phase for phase in source.outline.phases if not phase.superseded]
    tables = [rules_of(source, phases) for phases in by_chain(source, current) if phases[0].chain]
    if not tables:
        return rules_table(()).assign(attempt=0, phase=0)
    return pd.concat(tables, ignore_index=True)


def rules_of(source: Source, phases: Sequence[Phase], steps: range | None = None) -> pd.DataFrame:
    """The rows of phases that share a chain. Each variable's are those of its last phase."""
    effects = _effects(source, phases, steps)
    tables: list[pd.DataFrame] = []
    later: set[str] = set()
    for phase in reversed(phases):
        names = {variable.name for variable in phase.variables}
        if not tables or names - later:
            table = rules_table(phase.chain, effects)
            table = table.assign(attempt=phase.attempt, phase=phase.phase)
            tables.append(table[table["variable"].isin(names - later)] if tables else table)
        later |= names
    table = pd.concat(tables).sort_values("stage", kind="stable")
    # A pattern that matches in one of the phases is not unmatched.
    has_other_rows = table.duplicated(["stage", "pattern"], keep=False) & (len(tables) > 1)
    return table[~(has_other_rows & (table["status"] == "unmatched"))].reset_index(drop=True)


def _effects(
    source: Source, phases: Sequence[Phase], steps: range | None
) -> dict[tuple[int, str], Effect]:
    chain, columns = phases[-1].chain, Columns(source.outline.names)
    total = np.zeros((4, len(chain), len(columns.names)))
    for phase in phases:
        skips = skips_in(source, phase)
        for stretch, rows in source.select(steps, phase.superseded, phase.attempt, phase.phase):
            length = len(chain) - stages_lacking(stretch, chain)
            if (
                chain
                and isinstance(stretch, BlockStretch)
                and len(stretch.manifest.chain) == length
            ):
                key = stretch.key, "tally", len(chain), rows.tobytes()
                tally = remember(key, partial(_tally, stretch, rows, phase.chain))
                total += columns.of(stretch, _with_skips(tally, stretch, rows, skips), missing=0)
    effects = {}
    for stage, (column, name) in itertools.product(range(len(chain)), enumerate(columns.names)):
        seen, changed, factors, factor_sum = total[:, stage, column].tolist()
        mean_factor = factor_sum / factors if factors else math.nan
        effects[stage, name] = Effect(int(seen), int(changed), mean_factor)
    return effects


def _tally(stretch: BlockStretch, rows: Records, chain: Sequence[Stage]) -> Floats:
    """[4, stages, variables]: steps seen, steps changed, steps with a factor, and its sum."""
    tally = np.zeros((4, len(chain), len(stretch.variables)))
    wanted = slice(None) if rows.all() else rows
    outcomes = np.concatenate([entry.steps["outcome"] for entry in stretch.entries])[wanted]
    norms = stretch.along_chain()
    raw = [next(norms)] * (1 + stages_lacking(stretch, chain))
    for index, (before, after) in enumerate(itertools.pairwise(itertools.chain(raw, norms))):
        if chain[index].acts_on == "update":
            factors = _update_factors(chain[index], stretch.variables)
            applied = _measurable(before[wanted][outcomes == Outcome.APPLIED]).sum(axis=0)
            tally[:, index] = applied, applied * (factors != 1), applied, applied * factors
        elif after is before:
            tally[:, index] = _unchanged(before[wanted])
        else:
            tally[:, index] = _compare(before[wanted], after[wanted], outcomes)
    return tally


def _with_skips(tally: Floats, stretch: BlockStretch, rows: Records, skips: Records) -> Floats:
    """The norms do not show a skip. It counts as a change by a factor of 0."""
    stages = skips["stage"][np.isin(skips["step"], stretch.steps[rows])]
    if not len(stages):
        return tally
    seen, _, factors, factor_sum = tally
    counts = np.bincount(stages, minlength=len(seen))[:, None]
    changed = tally[1] + np.minimum(counts, seen)
    return np.array([seen, changed, factors, factor_sum - np.minimum(counts, factors)])


def _update_factors(stage: Stage, names: Sequence[str]) -> Floats:
    factors = {name: 0.0 for rule in stage.rules for name in rule.dropped} | stage.factors
    return np.array([factors.get(name, 1.0) for name in names])


def _measurable(norms: Floats) -> Records:
    """What a stage does to a NaN does not show, so such steps would only dilute its share."""
    measurable: Records = np.isfinite(norms) & (norms != ABSENT)
    return measurable


def _unchanged(norms: Floats) -> Floats:
    if norms.min(initial=1) > 0 and norms.max(initial=1) < np.inf:
        return np.outer([1.0, 0, 1, 1], np.full(norms.shape[1], len(norms)))
    usable = ((norms > 0) & (norms < np.inf)).sum(axis=0)
    return np.array([_measurable(norms).sum(axis=0), np.zeros_like(usable), usable, usable], float)


def _compare(before: Floats, after: Floats, outcomes: Records) -> Floats:
    """The usual variable, whose norms are all finite and above 0, takes a few passes."""
    if (outcomes == Outcome.ACCUMULATED).any():
        return _compare_odd(before, after, outcomes)
    with np.errstate(all="ignore"):
        factors = after / before
        factor_sum, steps = factors.sum(axis=0), np.full(before.shape[1], len(before))
        moved = (factors > 1 + TOLERANCE) | (factors < 1 - TOLERANCE)
        least = np.minimum(before.min(axis=0, initial=1), factors.min(axis=0, initial=1))
    tally = np.array([steps, moved.view(np.uint8).sum(axis=0, dtype=np.int32), steps, factor_sum])
    if len(odd := np.flatnonzero(~(least > 0) | ~np.isfinite(factor_sum))):
        tally[:, odd] = _compare_odd(before.take(odd, axis=1), after.take(odd, axis=1), outcomes)
    return tally


def _compare_odd(before: Floats, after: Floats, outcomes: Records) -> Floats:
    gone = after == ABSENT
    # On a step that only accumulates, a gradient that goes no further has not been dropped.
    seen = _measurable(before) & ~(gone & (outcomes == Outcome.ACCUMULATED)[:, None])
    after = np.where(gone, 0.0, after) if gone.any() else after
    finite_before, finite_after = np.isfinite(before), np.isfinite(after)
    usable = seen & finite_after & (before > 0)
    with np.errstate(all="ignore"):
        moved = np.abs(after - before) > TOLERANCE * before
        factor_sum = (after / before).sum(axis=0, where=usable)
    repaired = ~finite_before & finite_after & ~gone
    changed = seen & (gone | moved | ~finite_after) | repaired
    return np.array([seen.sum(axis=0), changed.sum(axis=0), usable.sum(axis=0), factor_sum])
