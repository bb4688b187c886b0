"""Faults in the chain as it was declared: patterns with no effect, and chains that changed."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from gradwatch.causes.finding import Finding
from gradwatch.chain.differences import chain_differences
from gradwatch.chain.plan import Rule, Stage
from gradwatch.chain.problems import listing
from gradwatch.chain.users_stages import attached, begins_with_a_guess
from gradwatch.checks.inputs import WholeRun
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import counted
from gradwatch.runs.fixes import Fixes

_ATTACH_AGAIN = (
    "A chain is not saved with the model or passed on to a new optimizer. If you meant to keep "
    "it, {}."
)
_COMPARE_WITH_CARE = (
    "If you meant that, only bear it in mind when you compare steps from before and after. If "
    "not, go back to the earlier chain."
)


@Check("unmatched_pattern", WholeRun, order=20, other_kinds=("shadowed_pattern",))
def idle_patterns(whole: WholeRun) -> Iterator[Finding]:
    working = {
        (stage.kind, rule.pattern)
        for timeline in whole.timelines
        for stage in timeline.phase.chain
        for rule in stage.rules
        if rule.hits and not timeline.superseded
    }
    fixes = Fixes(whole.outline.dialect.framework)
    for timeline in whole.timelines:
        for index, stage in enumerate(timeline.phase.chain):
            for rule in stage.rules:
                if found := _idle(timeline, index, stage, rule, fixes):
                    # A pattern for layers that are frozen in one phase has its use in another.
                    waits = not rule.matched and (stage.kind, rule.pattern) in working
                    yield replace(found, severity="info") if waits else found


def _idle(timeline: Timeline, index: int, stage: Stage, rule: Rule, fixes: Fixes) -> Finding | None:
    subject, step = f"{stage.processor} pattern {rule.pattern!r}", timeline.phase.first_step
    if not rule.matched:
        return timeline.finding(
            "warning",
            [],
            step,
            f"{subject} matches none of {counted(len(timeline.names), 'variable')}.",
            fixes.suggest(rule.pattern, timeline.names) or "Correct the pattern, or remove it.",
            {"pattern": rule.pattern, "variables": len(timeline.names)},
            stage=index,
        )
    if rule.wholly_shadowed and (rule.pattern != ".*" or rule.factor is not None):
        takers = [r.pattern for r in stage.rules if set(r.hits + r.dropped) & set(rule.shadowed)]
        taker = listing(takers) if takers else "an earlier stage"
        return timeline.finding(
            "warning",
            list(rule.shadowed),
            step,
            f"{subject} has no effect: {taker} took all that it matches, {listing(rule.shadowed)}.",
            f"The first match wins: put it before {taker}, or remove it.",
            {"pattern": rule.pattern, "matches": len(rule.shadowed)},
            kind="shadowed_pattern",
            stage=index,
        )
    return None


@Check("chain_changed", WholeRun, order=30, is_event=True)
def chain_changed(whole: WholeRun) -> Iterator[Finding]:
    for before, after in itertools.pairwise(whole.timelines):
        old, new = before.phase, after.phase
        guessed = begins_with_a_guess(old.chain) or begins_with_a_guess(new.chain)
        chains = (attached(old.chain), attached(new.chain)) if guessed else (old.chain, new.chain)
        if not (changes := chain_differences(*chains)):
            continue
        restarted = old.attempt != new.attempt
        if restarted and any(overlap.later == new.attempt for overlap in after.outline.overlaps):
            continue
        # To start afresh, or to give a new phase more or other stages, is a choice.
        lost = bool({s.kind for s in attached(old.chain)} - {s.kind for s in new.chain})
        by_accident = new.first_step > whole.timelines[0].phase.first_step if restarted else lost
        kept = {str(stage) for stage in old.chain} & {str(stage) for stage in new.chain}
        touched = [n for s in (*old.chain, *new.chain) if str(s) not in kept for n in s.hits]
        resumed = "Training resumed" if by_accident else "Training began anew"
        yield after.finding(
            "warning" if by_accident else "info",
            list(dict.fromkeys(touched)),
            new.first_step,
            f"{resumed if restarted else 'A new phase began'} at step "
            f"{new.first_step:,} with another chain: {'; '.join(changes)}.",
            _ATTACH_AGAIN.format(after.dialect.attach_again) if lost else _COMPARE_WITH_CARE,
            {"stages_before": len(old.chain), "stages_after": len(new.chain)},
        )
