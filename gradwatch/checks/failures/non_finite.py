"""NaN or Inf in a gradient."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradwatch.causes import origins
from gradwatch.causes.finding import Evidence, Finding, Severity
from gradwatch.chain.problems import listing
from gradwatch.chain.users_stages import is_users_own, spelt
from gradwatch.chain.wrappers import USER_CODE
from gradwatch.checks.failures.incidents import Incident
from gradwatch.checks.failures.loss_scale import PERSISTENT_SKIPS, collapsed_from, persists
from gradwatch.checks.inputs import WholePhase
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import batches, counted, gradient_of, layer_of, opening
from gradwatch.events.inspections import Replay


@Check("non_finite", WholePhase, order=10, leads_to=("loss_scale",), is_event=True, recurs=True)
def non_finite(timeline: WholePhase) -> Iterator[Finding]:
    """A finding for the first incident, and another if a later one was the first to do harm."""
    found = [incident for incident in timeline.incidents if not _is_routine(incident)]
    if not found:
        return
    harmful = next((incident for incident in found if _is_harmful(incident, found[0])), None)
    if harmful is not found[0]:
        yield _report(timeline, found[: found.index(harmful)] if harmful else found)
    if harmful:
        yield _report(timeline, found[found.index(harmful) :])


def _is_routine(incident: Incident) -> bool:
    """A loss scaler finds its scale by overflowing. That cannot make the loss itself fail."""
    unusual = incident.loss_failed or incident.harmed or persists(incident)
    return incident.outcome == "overflow" and not unusual


def _is_harmful(incident: Incident, first: Incident) -> bool:
    """A run may also just end on one of the many steps that its scaler skips."""
    is_one_more = incident is not first and incident.outcome == first.outcome == "overflow"
    is_held = incident.outcome == "skipped" or is_one_more
    return bool(incident.harmed) or not (incident.recovered or is_held)


def _report(timeline: WholePhase, group: list[Incident]) -> Finding:
    first, last = group[0], group[-1]
    within = (timeline.steps >= first.first_step) & (timeline.steps <= last.last_step)
    failed = timeline.failures.failed & within
    replaced = failed & timeline.table["superseded"].to_numpy() & (not first.superseded)
    current = failed & ~replaced
    if replaced.any():
        end = int(timeline.steps[current][-1])
        last = replace(last, last_step=end, recovered=last.recovered or last.superseded)
    count = int(current.sum())
    evidence: Evidence = {"failed_steps": count, "failed_first": len(first.variables)}
    if first.nearest_clean:
        evidence["nearest_clean_layer"] = first.nearest_clean
    if first.outcome:
        evidence["outcome"] = first.outcome
    if harmed := first.harmed_trainable + first.harmed_non_trainable:
        evidence["harmed_weights"] = ", ".join(harmed)
    tag = _failed_tag(timeline, first)
    sentences = [*_onset(timeline, first, tag), *_aftermath(timeline, first, last, count)]
    if replaced.any():
        sentences.append(f"A restart replaced {int(replaced.sum()):,} more that failed.")
    if first.outcome == "overflow" and (step := collapsed_from(timeline)) is not None:
        sentences.append(f"From step {step:,} the loss scale is under 1, so gradients round to 0.")
    way_out = list(_how_to_go_on(timeline, first))
    finding = timeline.finding(
        _severity(timeline, first, last),
        list(first.variables),
        first.first_step,
        " ".join(sentences),
        " ".join([*_where_to_look(timeline, first), *way_out]),
        evidence,
        last_step=last.last_step,
        superseded=first.superseded,
        stat=timeline.size_stat if first.variables else None,
        tap=first.tap,
        tag=tag,
        stage=first.spread_by if first.made_by is None else first.made_by,
    )
    return replayed(finding, first.replay, " ".join(way_out))


def replayed(finding: Finding, replay: Replay | None, more_advice: str = "") -> Finding:
    """With what the replay of its first step found."""
    if replay is None:
        return finding
    origin = replay.origin
    finding = replace(finding, origin=origin)
    if replay.other_run is not None:
        message = f"The NaN of the run {replay.other_run!r}, at its step {replay.other_step:,}, "
        return replace(
            finding,
            severity="info",
            message=f"{message}reached this model too. {finding.message}",
            advice="Cure it there.",
        )
    if origin.where == "unknown":
        return replace(
            finding,
            message=f"{finding.message} Its origin is unknown: {origin.cause}.",
            advice=f"{origin.advice} {finding.advice}".strip(),
        )
    source: Evidence = {"source": origin.source} if origin.source else {}
    return replace(
        finding,
        message=f"{origins.sentence(origin, replay.step)} {finding.message}",
        advice=f"{origin.advice} {more_advice}".strip(),
        evidence=finding.evidence | source,
        layers=[origin.layer] if origin.layer else [],
    )


def _severity(timeline: Timeline, first: Incident, last: Incident) -> Severity:
    if first.outcome is None and last.recovered:
        return "info"
    if first.outcome is None:
        return "warning" if _may_be_overflow(timeline, first) else "error"
    held = first.outcome == "overflow" and last.recovered and not first.harmed
    return "warning" if held else "error"


def _may_be_overflow(timeline: Timeline, incident: Incident) -> bool:
    """Other tools do not log their loss scaler. It overflows at first, under a finite loss."""
    losses = timeline.column("loss")[timeline.table["has_loss"].to_numpy(bool)]
    early = incident.last_step < PERSISTENT_SKIPS and incident.first_step <= 1
    return early and len(losses) > 0 and bool(np.isfinite(losses).all())


def _failed_tag(timeline: Timeline, incident: Incident) -> str | None:
    """Which of another tool's global norms failed, if no variable is known to have."""
    for tag in () if incident.variables else timeline.outline.global_norm_tags:
        points = timeline.points_of(tag)
        if not np.isfinite(points["value"][points["step"] == incident.first_step]).all():
            return tag
    return None


def _onset(timeline: Timeline, incident: Incident, tag: str | None) -> Iterator[str]:
    chain = timeline.phase.chain
    when = opening(timeline.when(incident.first_step, incident.variables, tag))
    subject = f"the global norm {tag!r}" if tag else gradient_of(list(incident.variables))
    if incident.made_by is not None:
        yield f"{when}, {spelt(chain[incident.made_by])} made {subject} NaN or Inf."
    else:
        yield f"{when}, {subject} became NaN or Inf{', as did the loss' * incident.loss_failed}."
    if incident.nearest_clean and not incident.replay:
        yield f"The nearest clean layer is {incident.nearest_clean!r}."
    if incident.spread_by is not None:
        stage = spelt(chain[incident.spread_by]).replace(USER_CODE, opening(USER_CODE))
        yield f"{stage} spread it to {counted(incident.spread_to, 'variable')}."


def _aftermath(timeline: Timeline, first: Incident, last: Incident, count: int) -> Iterator[str]:
    unit = timeline.unit
    if first.harmed_trainable:
        yield f"It reached the weights of {listing(first.harmed_trainable)}."
    elif first.outcome in ("skipped", "overflow"):
        is_checked = any(stage.kind == "CheckGradient" for stage in timeline.phase.chain)
        skipper = "CheckGradient" if is_checked else "The optimizer"
        guard = skipper if first.outcome == "skipped" else "The loss scaler"
        yield f"{guard} kept it out of the trainable weights."
    if first.harmed_non_trainable:
        yield f"The forward pass left NaN or Inf in {listing(first.harmed_non_trainable)}."
    if count > 1:
        ending = f"the last at step {last.last_step:,}" if last.recovered else "up to the last one"
        yield f"{counted(count, unit)} failed, {ending}."
    elif last.recovered:
        yield f"Later {unit}s were finite."


def _where_to_look(timeline: Timeline, incident: Incident) -> Iterator[str]:
    maker = None if incident.made_by is None else timeline.phase.chain[incident.made_by].processor
    if maker is not None:
        yield f"The raw gradient was finite: look in {maker} for a division by zero or an overflow."
    elif incident.nearest_clean and not incident.loss_failed:
        yield (
            f"Look at {layer_of(incident.variables[0])!r} and what follows it for an operation "
            "whose derivative can be infinite, such as sqrt, log, a norm or a division at 0."
        )
    elif timeline.outline.ours and _has_finite_loss(timeline, incident):
        yield (
            "The loss was finite, so look in the backward pass: sqrt, a norm or a fractional power "
            "at 0, or a where or a mask that hides a NaN from the loss but not from its gradient."
        )
    elif incident.outcome is None and (incident.recovered or _may_be_overflow(timeline, incident)):
        yield "With a float16 loss scaler this is routine. Without one, look at those batches."
    else:
        yield (
            f"Look in {batches(incident.when)} for NaN, Inf or labels out of range, and in the "
            "model and the loss for log(0), exp of a large number or a division by 0."
        )
    is_loop = timeline.outline.ours and incident.epoch is None and timeline.dialect.wrap_step
    if is_loop and not (timeline.probes or incident.replay or incident.made_by is not None):
        yield f"To learn the op, line and row, {timeline.dialect.wrap_step}."


def _has_finite_loss(timeline: Timeline, incident: Incident) -> bool:
    return bool(np.isfinite(timeline.column("loss")[timeline.row_of(incident.first_step)]))


def _how_to_go_on(timeline: Timeline, incident: Incident) -> Iterator[str]:
    if incident.harmed_non_trainable:
        yield "Inference uses the damaged weights: restore them from an earlier checkpoint."
    if incident.harmed_trainable:
        # Any later, and a clip may have hidden the failure or spread it.
        place = "first in the chain"
        maker = None if incident.made_by is None else timeline.phase.chain[incident.made_by]
        if maker and not is_users_own(maker):
            place = f"right after {maker.processor}"
        yield f"CheckGradient() {place} keeps such a step out of the weights."
