"""A float16 loss scaler that keeps skipping steps, or whose scale collapses."""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.failures.incidents import Incident
from gradwatch.checks.inputs import WholePhase
from gradwatch.checks.registry import Check
from gradwatch.checks.series import spans
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import counted, gradient_of, opening

# Each skip halves the scale, so this many in a row take a scaler's first scale far below 1.
PERSISTENT_SKIPS = 20
# Once it has found its scale, a scaler skips about one step in two thousand.
SKIPPED_SHARE = 0.15
MIN_SKIPS = 5
# Under this the scaler shrinks gradients, where its purpose is to enlarge them.
COLLAPSED_SCALE = 1.0


def persists(incident: Incident) -> bool:
    return incident.step_count >= PERSISTENT_SKIPS and not incident.recovered


def collapsed_from(timeline: Timeline) -> int | None:
    """The step from which the scale stays under 1, so that gradients round to zero."""
    scales = timeline.column("loss_scale")
    usable = np.flatnonzero(scales >= COLLAPSED_SCALE)
    has_collapsed = len(usable) and scales[-1] < COLLAPSED_SCALE
    return int(timeline.steps[usable[-1] + 1]) if has_collapsed else None


def is_no_overflow(finding: Finding) -> bool:
    """Whether a replay traced it to anything but values that grew too large."""
    origin = finding.origin
    return origin is not None and origin.where != "unknown" and not origin.overflowed


@Check(
    "loss_scale",
    WholePhase,
    order=20,
    # The scaler skips a step for any NaN, and has then only done its job.
    stands_back_for=("non_finite",),
    when=lambda failure, _: is_no_overflow(failure),
)
def loss_scale(timeline: WholePhase) -> Iterator[Finding]:
    overflows = [incident for incident in timeline.incidents if incident.outcome == "overflow"]
    if not overflows:
        return
    skipped, scales = timeline.had_outcome("overflow"), timeline.column("loss_scale")
    settled = spans(skipped)[0].stop if skipped[0] else 0
    later = skipped[settled:]
    stuck = persists(overflows[-1])
    frequent = later.sum() >= MIN_SKIPS and later.mean() > SKIPPED_SHARE
    if not (stuck or frequent or collapsed_from(timeline) is not None):
        return
    if stuck:
        lead = overflows[-1]
    elif frequent:
        lead = next(i for i in overflows if i.first_step >= timeline.steps[settled])
    else:
        lead = max(overflows, key=lambda incident: incident.step_count)
    # If the trouble itself was replaced, the finding is about the attempt as it went.
    if not lead.superseded:
        skipped, scales = skipped[timeline.current], scales[timeline.current]
    variables, count = list(lead.variables), int(skipped.sum())
    yield timeline.finding(
        "error" if stuck else "warning",
        variables,
        lead.first_step,
        f"The loss scaler skipped {count:,} of {counted(len(skipped), 'step')}"
        f"{', and no longer applies any' * stuck}. Its scale went from {figure(scales[0], 5)} to "
        f"{figure(scales[-1])}. {opening(timeline.when(lead.first_step))}, "
        f"{gradient_of(variables)} overflowed.",
        "No scale cures a NaN or an overflow in the forward pass. Scale inputs and targets to "
        f"about 1, {timeline.dialect.full_precision}, or use {timeline.dialect.bfloat16}.",
        {"skipped_steps": count, "first_scale": scales[0], "last_scale": scales[-1]},
        stat="norm",
    )
