"""NaN or Inf in plain scalars, whoever wrote them, and in the recorded loss."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gradwatch.causes.finding import Evidence, Finding, Severity
from gradwatch.chain.problems import listing
from gradwatch.checks.failures.incidents import replay_of
from gradwatch.checks.failures.non_finite import replayed
from gradwatch.checks.inputs import WholeRun
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import counted, moment, vague_moment
from gradwatch.runs.foreign.conventions import NO_LOSS
from gradwatch.runs.overview import failed_tags, tag_unit

_LOSS = re.compile("loss|cost", re.IGNORECASE)
# PyTorch gives NaN for the deviation of a single element.
_DEVIATION = re.compile(r"(^|[/_])std(dev)?($|[/_])")


def is_loss(tag: str) -> bool:
    return bool(_LOSS.search(tag)) and not NO_LOSS.search(tag)


@dataclass(frozen=True)
class _Failure:
    """The non-finite points of one series in one attempt."""

    # None for the loss that gradwatch recorded.
    tag: str | None
    attempt: int
    # What `first` and `last` count.
    unit: str
    first: int
    # In words, where the step before `first` was not logged.
    vaguely: str | None
    last: int
    count: int
    points: int
    recovered: bool
    superseded: bool

    @property
    def name(self) -> str:
        return self.tag or "loss"

    @property
    def is_loss(self) -> bool:
        return is_loss(self.name)

    @property
    def severity(self) -> Severity:
        if self.recovered:
            return "info"
        # A metric that never had a value, such as a mean over no episodes, has not broken down.
        return "warning" if self.count == self.points and not self.is_loss else "error"


@Check("non_finite", WholeRun, order=10)
def non_finite_scalars(whole: WholeRun) -> Iterator[Finding]:
    """A finding for each attempt and severity, on the failures that no gradient explains."""
    groups: dict[tuple[int, Severity], list[_Failure]] = {}
    for failure in _failures(whole):
        if not any(_explains(f, failure, whole.outline.ours) for f in whole.found_in_phases):
            groups.setdefault((failure.attempt, failure.severity), []).append(failure)
    for group in groups.values():
        group.sort(key=lambda failure: (failure.unit != "step", failure.first, not failure.is_loss))
        lead = group[0]
        replay = None if lead.tag else replay_of(whole.outline, lead.attempt, lead.first)
        yield replayed(_report(group, whole.timelines), replay)


def _failures(whole: WholeRun) -> Iterator[_Failure]:
    # By attempt: the steps whose own loss failed.
    lost: dict[int, list[int]] = {}
    for timeline in whole.timelines:
        table = timeline.table[timeline.table["has_loss"]]
        if timeline.outline.ours and not np.isfinite(table["loss"]).all():
            lost.setdefault(timeline.phase.attempt, []).extend(
                table["step"][~np.isfinite(table["loss"])]
            )
            yield _failure(None, table.rename(columns={"loss": "value"}), "step")
    if not (failed := failed_tags(run := whole.run)):
        return
    scalars = run.scalars(superseded=True)
    # Megatron-LM logs each scalar a second time, against the samples.
    failed -= {f"{tag} vs {unit}" for tag in failed for unit in ("samples", "tokens")}
    scalars = scalars[scalars["tag"].isin(failed)]
    for _, points in scalars.groupby(["tag", "attempt"], observed=True):
        tag = points["tag"].iloc[0]
        if tag_unit(run, tag) == "step":
            points = points[~_is_mean_of(points, lost.get(points["attempt"].iloc[0], []))]
        finite = np.isfinite(points["value"])
        if not finite.all() and (finite.any() or not _DEVIATION.search(tag)):
            restarted = points["step"] >= whole.outline.restarted_from(points["attempt"].iloc[0])
            points = points.assign(superseded=points["superseded"] & restarted)
            yield _failure(tag, points, tag_unit(run, tag))


def _is_mean_of(points: pd.DataFrame, lost: Sequence[int]) -> "pd.Series[bool]":
    """One step whose own loss failed spoils the next mean, which is then no second failure."""
    steps = points["step"].to_numpy()
    since_last = np.diff(np.searchsorted(sorted(lost), steps, "right"), prepend=0) > 0
    spans_steps = np.diff(steps, prepend=-1) > 1
    return ~points["value"].abs().lt(np.inf) & since_last & spans_steps


def _failure(tag: str | None, points: pd.DataFrame, unit: str) -> _Failure:
    finite = np.isfinite(points["value"].to_numpy(np.float64))
    bad = points[~finite]
    first = int(bad["step"].iloc[0])
    return _Failure(
        tag,
        attempt=int(bad["attempt"].iloc[0]),
        unit=unit,
        first=first,
        vaguely=vague_moment(first, points["step"].to_numpy(), unit) if tag else None,
        last=int(bad["step"].iloc[-1]),
        count=len(bad),
        points=len(points),
        recovered=bool(finite[-1]),
        superseded=bool(bad["superseded"].all()),
    )


def _explains(finding: Finding, failure: _Failure, ours: bool) -> bool:
    """Whether a failed gradient is the cause. Other writers number their attempts apart from us."""
    is_grave = finding.at_least("warning") or finding.origin is not None
    if finding.kind != "non_finite" or not (failure.recovered or is_grave):
        return False
    same_writer = failure.tag is None or not ours
    if same_writer and finding.attempt != failure.attempt:
        return False
    return failure.unit != "step" or finding.step <= failure.first


def _report(group: list[_Failure], timelines: Sequence[Timeline]) -> Finding:
    lead, names = group[0], list(dict.fromkeys(failure.name for failure in group))
    epoch, batch = _epoch_and_batch(lead, timelines)
    when = lead.vaguely or (None if lead.unit == "step" else f"at {lead.unit} {lead.first:,}")
    others = f" So did {listing(names[1:])}." if names[1:] else ""
    if lead.recovered:
        advice = "A mean over nothing gives this. If that is not the cause, look at those steps."
    elif lead.is_loss:
        advice = (
            "Look in the data for NaN, and in the loss for log(0) or a division by 0. If it grew "
            "first, lower the learning rate."
        )
    else:
        advice = f"Look at how {lead.name!r} is computed, for a division by 0 or an empty mean."
    evidence: Evidence = {"tag": lead.name, "failed_points": lead.count, "tags": len(names)}
    return Finding(
        "non_finite",
        lead.severity,
        [],
        lead.first,
        f"{lead.name!r} became NaN or Inf {when or f'at {moment(lead.first, epoch, batch)}'}, for "
        f"{lead.count:,} of {counted(lead.points, 'point')}, and "
        f"{'recovered' if lead.recovered else 'ends so'}.{others}",
        advice,
        evidence | {"step_unit": lead.unit} | ({"when": when} if when else {}),
        last_step=lead.last,
        epoch=epoch,
        batch=batch,
        attempt=lead.attempt,
        superseded=lead.superseded,
        tag=lead.tag,
    )


def _epoch_and_batch(
    failure: _Failure, timelines: Sequence[Timeline]
) -> tuple[int | None, int | None]:
    if failure.unit != "step":
        return failure.first if failure.unit == "epoch" else None, None
    own = (timeline for timeline in timelines if timeline.phase.attempt == failure.attempt)
    found = (timeline.epoch_and_batch(failure.first) for timeline in own)
    return next((place for place in found if place != (None, None)), (None, None))
