"""A chain in words and as a table: its steps, and its patterns that have no effect."""

from collections.abc import Iterator, Sequence

import pandas as pd

from gradwatch.chain.dialects import dialect_of
from gradwatch.chain.problems import listing
from gradwatch.checks.wording import step_span
from gradwatch.runs.fixes import Fixes
from gradwatch.runs.outline import Phase
from gradwatch.runs.reduce.chains import Chain


def steps_of(chain: Chain) -> str:
    """`steps 0 to 399`: those that its shares are taken over."""
    steps, unit = chain.steps, chain.outline.step_unit
    if not len(steps):
        return f"no {unit}s"
    first, last = int(steps[0]), int(steps[-1])
    words = step_span(first, last, unit)
    words += f" ({len(steps):,} recorded)" * (chain.outline.ours and len(steps) <= last - first)
    return words + f" of the superseded attempt {chain.phases[0].attempt}" * chain.superseded


def rules_table(chain: Chain, variables: Sequence[str]) -> pd.DataFrame:
    """Rows like those of `Run.rules`, each of which says what it was counted over."""
    rules = chain.rules()
    rules = rules[rules["variable"].isin(variables) | rules["variable"].isna()]
    first, last = (chain.steps[0], chain.steps[-1]) if len(chain.steps) else (None, None)
    return rules.assign(first_step=first, last_step=last, superseded=chain.superseded)


def idle_patterns(phase: Phase) -> Iterator[tuple[str, str]]:
    """For each pattern that has no effect: the kind of finding that it makes, and a sentence."""
    names = [variable.name for variable in phase.variables]
    fixes = Fixes(dialect_of(phase.versions).framework)
    for place, stage in enumerate(phase.chain):
        for rule in stage.rules:
            lead = f"Stage {place}, {stage.processor}."
            if not rule.matched:
                yield "unmatched_pattern", f"{lead} {fixes.no_match(rule.pattern, names)}"
            elif rule.wholly_shadowed and rule.factor is not None:
                taken = f"Earlier rows took all that {rule.pattern!r} matches"
                yield "shadowed_pattern", f"{lead} {taken}: {listing(rule.shadowed)}."
