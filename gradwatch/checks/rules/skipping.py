"""The updates that `SkipSpikes` skipped."""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Evidence, Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.inputs import WholePhase
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import counted, joined_with_and, moment, percent, times
from gradwatch.events.block import Records

# Skips cost training if they are this many, and over this share of the updates.
MANY, COSTLY_SHARE = 25, 0.15
_LISTED = 5


@Check("skipped_spikes", WholePhase, order=30, is_event=True, recurs=True, is_brief=True)
def skipped_spikes(timeline: WholePhase) -> Iterator[Finding]:
    """One finding for all of a phase's skips."""
    skips = timeline.skips
    current = np.isin(skips["step"], timeline.steps[timeline.current])
    if not len(skips := skips[current]):
        return
    updates = int((timeline.current & ~timeline.had_outcome("accumulated")).sum())
    share, first = len(skips) / updates, skips[0]
    is_costly = len(skips) >= MANY and share > COSTLY_SHARE
    places = [(int(step), *timeline.epoch_and_batch(step)) for step in skips["step"][:_LISTED]]
    listed = [moment(*place) for place in places]
    listed += [f"{len(skips) - _LISTED:,} more"] * (len(skips) > _LISTED)
    message = (
        f"SkipSpikes skipped {len(skips):,} of {counted(updates, 'update')}: "
        f"{joined_with_and(listed)}.{_size(skips)}{_same_batches(timeline, skips)}"
    )
    evidence: Evidence = {"skipped_steps": len(skips), "share_of_steps": share}
    if np.isfinite(first["usual"]):
        evidence |= {"norm": first["norm"], "usual_norm": first["usual"]}
    yield timeline.finding(
        "warning" if is_costly else "info",
        timeline.largest_at(int(first["step"])),
        first["step"],
        message,
        _too_many(share) if is_costly else _advice(timeline, skips),
        evidence,
        last_step=int(skips["step"][-1]),
        stage=int(first["stage"]),
    )


def _size(skips: Records) -> str:
    norm, usual = skips[0]["norm"], skips[0]["usual"]
    if not np.isfinite(norm / usual):  # the steps before it are in another phase
        return ""
    return (
        f" The global norm{' of the first' * (len(skips) > 1)} was {figure(norm)}, "
        f"{times(norm / usual)} its usual {figure(usual)}."
    )


def _same_batches(timeline: Timeline, skips: Records) -> str:
    """Data that is not shuffled brings the same garbage in every epoch."""
    known = timeline.table["batch"][np.isin(timeline.steps, skips["step"])].dropna()
    batches = [str(batch) for batch in sorted(set(known))]
    if not 0 < len(batches) <= _LISTED < len(skips):
        return ""
    return f" All were at batch{'es' * (len(batches) > 1)} {joined_with_and(batches)}."


def _too_many(share: float) -> str:
    return (
        f"That is {percent(share)} of training. If those batches are garbage, mend the data. If "
        "not, lower the learning rate, or raise the factor of SkipSpikes."
    )


def _advice(timeline: Timeline, skips: Records) -> str:
    batches = "that step's batch" if len(skips) == 1 else "those steps' batches"
    if (skips["first_step"] < skips["step"]).any():
        batches += ", and in those that were accumulated before,"
    advice = (
        "The weights and the optimizer's state were left as they were. "
        f"Look in {batches} for garbage, outliers or wrong labels."
    )
    applied = timeline.steps[timeline.had_outcome("applied")]
    following = np.searchsorted(applied, skips["step"])
    streak = np.bincount(following)[: len(applied)]
    limit = timeline.phase.chain[skips[0]["stage"]].settings.get("max_consecutive")
    if len(full := np.flatnonzero(streak == limit)):
        advice += f" After {limit} skips in a row, step {applied[full[0]]:,} was let through."
    return advice
