"""Incidents: unbroken stretches of steps on which a gradient held NaN or Inf."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradwatch.checks.series import spans
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import layer_of
from gradwatch.events.block import Records
from gradwatch.events.inspections import Replay
from gradwatch.runs.outline import RAW, Outline
from gradwatch.runs.reduce.streaming import chain_norms

# To trace an incident takes a read from disk, and one bad batch in each epoch makes thousands.
MAX_TRACED = 50
# A non-finite gradient that enters one of these is still so when it leaves.
_PASS_IT_ON = {
    "SkipSpikes",
    *("CheckGradient", "SummaryGradient", "PrintGradient", "FilterNoneGrad", "WeightDecay"),
    *("GlobalNormClip", "NormClip", "AverageNormClip", "global_clipnorm", "clipnorm"),
}


@dataclass(frozen=True)
class Incident:
    """All but `last_step`, `step_count`, `recovered` and the harm describe the first step."""

    first_step: int
    last_step: int
    step_count: int
    epoch: int | None
    batch: int | None
    attempt: int
    phase: int
    superseded: bool
    # Those that failed where the failure was first seen. The backward pass carries a NaN towards
    # the input, so the layer nearest the output is most to blame, and comes first.
    variables: tuple[str, ...]
    # The first layer on their output side with a finite gradient, or else on their input side.
    nearest_clean: str | None
    # The first tap that saw it.
    tap: str
    # Indices into the phase's chain. `made_by` is None if the raw gradient had failed already.
    made_by: int | None
    spread_by: int | None
    # How many variables had failed by the end of the chain.
    spread_to: int
    # As in `Run.steps`. This and `harmed` are None where another tool's log does not say.
    outcome: str | None
    loss_failed: bool
    # Whether finite steps followed.
    recovered: bool
    harmed: bool | None
    # The weights that then held NaN or Inf. Batch norm's statistics are among the non-trainable.
    harmed_trainable: tuple[str, ...]
    harmed_non_trainable: tuple[str, ...]
    # `Timeline.when` for `first_step`, and `Timeline.unit` for `step_count`.
    when: str
    unit: str
    replay: Replay | None = None


class Failures:
    """Where each of a phase's incidents lies. That is quick to find, unlike its course."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.failed, self.overflow = _failed_rows(timeline), timeline.had_outcome("overflow")
        others = _bridged(timeline, self.failed & ~self.overflow)
        # Rows of the timeline, in order.
        self.spans = sorted(others + spans(self.failed & self.overflow), key=lambda r: r.start)
        self._following = dict(itertools.pairwise(rows.start for rows in self.spans))

    def trace(self, rows: slice) -> Incident:
        return _trace(self.timeline, self.failed, rows, self._following.get(rows.start))

    def incidents(self) -> list[Incident]:
        """The first `MAX_TRACED` overflows, as many others, and any later ones that tell more."""
        chosen: list[slice] = []
        for is_overflow in (False, True):
            group = [rows for rows in self.spans if self.overflow[rows.start] == is_overflow]
            places = {*range(MAX_TRACED), *_telling(self.timeline, group)}
            chosen += [rows for place, rows in enumerate(group) if place in places]
        return [self.trace(rows) for rows in sorted(chosen, key=lambda rows: rows.start)]


def _telling(timeline: Timeline, group: list[slice]) -> Iterator[int]:
    """The last, the longest, the first that can have done each harm, and those before them."""
    if len(group) <= MAX_TRACED:
        return
    starts = np.array([rows.start for rows in group])
    lengths = np.array([rows.stop for rows in group]) - starts
    applied = timeline.had_outcome("applied")
    lost = (timeline.table["has_loss"].to_numpy() & ~np.isfinite(timeline.column("loss")))[starts]
    audits = timeline.outline.audits.get(timeline.phase.attempt, ())
    harms = [audit.step for audit in audits if audit.trainable or audit.non_trainable]
    audited = np.searchsorted(timeline.steps[starts], harms[:1], "right") - 1
    # An audit also covers the incidents since the audit before it.
    clean = max((audit.step for audit in audits if harms and audit.step < harms[0]), default=-1)
    for place in (
        len(group) - 1,
        lengths.argmax(),
        np.argmax([applied[rows].any() for rows in group]),
        np.argmax(lost & (timeline.steps[starts] > clean)),
        *np.flatnonzero(lost)[:1],
        *np.flatnonzero(lost)[-1:],
        *audited,
    ):
        yield from (int(place) - 1, int(place))


def _failed_rows(timeline: Timeline) -> Records:
    """The steps on which a gradient was non-finite anywhere along the chain."""
    failed: Records = ~timeline.table["finite"].to_numpy(bool)
    for position in _hiding_places(timeline):
        for chunk in timeline.chunks(at=position):
            steps = chunk.steps[chunk.non_finite.any(axis=1)]
            failed[np.searchsorted(timeline.steps, steps)] = True
    return failed


def _hiding_places(timeline: Timeline) -> Iterator[int]:
    """The positions after the raw one at which a failure may be seen for the last time."""
    chain = timeline.phase.chain
    # A check skips a step for what it saw, or else because it holds every update until it raises.
    skips = (timeline.had_outcome("skipped") & timeline.table["finite"].to_numpy(bool)).any()
    for position, stage in enumerate(chain):
        hides = stage.kind not in _PASS_IT_ON or (skips and stage.kind == "CheckGradient")
        if position and hides and stage.acts_on == "gradient":
            yield position
    applied = timeline.column("applied_norm")[timeline.had_outcome("applied")]
    if chain and not np.isfinite(applied).all():
        yield len(chain)


def _bridged(timeline: Timeline, failed: Records) -> list[slice]:
    """A NaN waits in the accumulator, so one incident reaches to the step that applies it."""
    waiting = timeline.had_outcome("accumulated")
    joined: list[slice] = []
    for rows in spans(failed):
        if joined and waiting[joined[-1].stop - 1 : rows.start].all():
            rows = slice(joined.pop().start, rows.stop)
        joined.append(rows)
    return joined


def _trace(timeline: Timeline, failed: Records, rows: slice, next_row: int | None) -> Incident:
    phase, first = timeline.phase, timeline.table.iloc[rows.start]
    step = int(first["step"])
    bad, measured = _along_chain(timeline, step)
    counts = bad.sum(axis=1)
    position = int(np.argmax(counts > 0))
    grew = np.flatnonzero(np.diff(counts[position:]) > 0) + position
    taps = [tap.name for tap in phase.taps if tap.position >= position] or timeline.outline.taps
    trainable, non_trainable = _harm(timeline, failed, rows, next_row)
    variables = tuple(timeline.output_first(bad[position]))
    return Incident(
        step,
        int(timeline.steps[rows.stop - 1]),
        int(failed[rows].sum()),
        *timeline.epoch_and_batch(step),
        attempt=phase.attempt,
        phase=phase.phase,
        superseded=bool(first["superseded"]),
        variables=variables,
        nearest_clean=_nearest_clean(timeline.names, bad[position], measured[position]),
        tap=taps[0] if taps else RAW,
        made_by=position - 1 if position else None,
        spread_by=int(grew[0]) if len(grew) else None,
        spread_to=int(counts.max()),
        outcome=first["outcome"] if timeline.outline.ours else None,
        loss_failed=_loss_failed(timeline, rows.start),
        recovered=bool(rows.stop < len(timeline.steps)),
        harmed=bool(trainable or non_trainable) if timeline.outline.ours else None,
        harmed_trainable=trainable,
        harmed_non_trainable=non_trainable,
        when=timeline.when(step, variables),
        unit=timeline.unit,
        replay=replay_of(timeline.outline, phase.attempt, step),
    )


def replay_of(outline: Outline, attempt: int, step: int) -> Replay | None:
    return next((r for r in outline.replays.get(attempt, ()) if r.step == step), None)


def _along_chain(timeline: Timeline, step: int) -> tuple[Records, Records]:
    """[positions, variables]: where the gradient had failed, and where there was one."""
    norms = chain_norms(timeline.run, timeline.phase, range(step, step + 1), timeline.size_stat)
    return np.asarray(norms.non_finite.any(axis=1)), np.asarray(norms.measured.any(axis=1))


def _nearest_clean(names: list[str], bad: Records, measured: Records) -> str | None:
    if not bad.any():
        return None
    source = np.flatnonzero(bad)[-1]
    failed = {layer_of(names[column]) for column in np.flatnonzero(bad)}
    outwards = [*range(source + 1, len(names)), *reversed(range(source))]
    layers = (layer_of(names[column]) for column in outwards if measured[column])
    return next((layer for layer in layers if layer not in failed), None)


def _harm(
    timeline: Timeline, failed: Records, rows: slice, next_row: int | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The trainable and the other weights that this incident left non-finite."""
    applied = timeline.steps[rows][(failed & timeline.had_outcome("applied"))[rows]]
    reached = _along_chain(timeline, int(applied[0]))[0][-1] if len(applied) else ()
    trainable = tuple(itertools.compress(timeline.names, reached))
    audits = timeline.outline.audits.get(timeline.phase.attempt, ())
    audit = next((a for a in audits if a.step >= timeline.steps[rows.start]), None)
    if audit is None:
        return trainable, ()
    if next_row is None or audit.step < timeline.steps[next_row]:
        return audit.trainable or trainable, audit.non_trainable
    # An audit covers several steps, so this one may show a later incident's harm. Only a failed
    # forward pass, which the loss shows, can damage weights that are not trained.
    return trainable, audit.non_trainable if _loss_failed(timeline, rows.start) else ()


def _loss_failed(timeline: Timeline, row: int) -> bool:
    step = timeline.table.iloc[row]
    return bool(step["has_loss"] and not np.isfinite(step["loss"]))
