"""How long a warning must stand before it is told, while more steps may yet clear it."""

import math
from typing import NamedTuple

from gradwatch.causes.finding import Finding
from gradwatch.checks.failures.scalars import is_loss
from gradwatch.checks.learning.losses import RECORD, RUNAWAY_UP
from gradwatch.checks.learning.standing import Standing
from gradwatch.checks.learning.units import NEARLY_ALL
from gradwatch.checks.progress import LEARNED, Progress
from gradwatch.checks.timeline import MIN_POINTS, MIN_STEPS, Timeline


class Wait(NamedTuple):
    """Both must have passed since the finding's onset, by the run's own steps and clock."""

    steps: float
    seconds: float = 0


AT_ONCE, BRIEF, A_WHILE = Wait(0), Wait(3 * MIN_STEPS), Wait(200)
# A healthy run may start slowly. Only a long run has much to lose by this wait.
LONG = Wait(2000, 300)
TO_THE_END = Wait(math.inf)

_BY_KIND = {
    **dict.fromkeys(("unmatched_pattern", "shadowed_pattern", "clip_exceeded"), AT_ONCE),
    "scale_cancelled": BRIEF,
    "skipped_spikes": A_WHILE,
    # A fault of the record is no reason to stop training.
    **dict.fromkeys(("missing_steps", "overlapping_writers", "damaged_file"), TO_THE_END),
}


def wait_for(finding: Finding, now: Timeline, progress: Progress) -> Wait:
    """`now` and `progress` are of the phase that is training. What has no rule waits long."""
    evidence = finding.evidence
    loss, untrained = progress.before(now.phase.last_step + 1), abs(progress.untrained)
    has_blown_up = loss > RUNAWAY_UP * untrained
    match finding.kind:
        case kind if kind in _BY_KIND:
            return _BY_KIND[kind]
        case _ if evidence.get("set_up") == "proven":
            return AT_ONCE
        case "non_finite":
            return _for_a_failure(finding, now)
        case "loss_scale" if finding.at_least("error"):
            return AT_ONCE
        case "no_gradient" if finding.origin or finding.at_least("error"):
            return AT_ONCE
        case "no_gradient" | "dead" if not progress.fell(LEARNED):
            return A_WHILE
        case "dead_units" | "saturated" if float(evidence.get("share", 0)) >= NEARLY_ALL:
            return LONG if progress.fell(LEARNED) else A_WHILE
        case "exploding" if "set_up" not in evidence:
            is_plain = has_blown_up or not progress.known or "global_norm" in evidence
            return BRIEF if is_plain else A_WHILE
        case "update_ratio" | "loss_spike" if has_blown_up:
            return BRIEF
        case "update_ratio" if evidence.get("updates") == "too large" and loss > RECORD * untrained:
            return A_WHILE
        case "loss_spike" if loss < -untrained:
            return BRIEF
        case "spike" | "loss_spike" if _is_a_true_jump(finding, now, progress):
            # The steps after it show whether it came down, and what it did.
            is_over = now.phase.last_step - (finding.last_step or 0) >= 2 * MIN_STEPS
            return AT_ONCE if is_over else A_WHILE
    return TO_THE_END if now.is_warming_up else LONG


def _for_a_failure(finding: Finding, now: Timeline) -> Wait:
    evidence = finding.evidence
    if tag := evidence.get("tag"):  # a metric may be a mean over nothing, for now
        return AT_ONCE if is_loss(str(tag)) else TO_THE_END
    if now.outline.ours:
        return BRIEF if evidence.get("outcome") == "overflow" else AT_ONCE
    # Another tool's loss scaler overflows now and then, under a finite loss.
    losses = now.table["loss"][now.table["has_loss"]]
    count = evidence.get("failed_steps") or evidence["failed_points"]
    persists = finding.at_least("error") and int(count) >= MIN_POINTS
    return AT_ONCE if persists or not all(map(math.isfinite, losses[-1:])) else TO_THE_END


def _is_a_true_jump(finding: Finding, now: Timeline, progress: Progress) -> bool:
    """A setback at the start may be made good, and the losses of a GAN swing by nature."""
    if finding.kind == "spike":
        return True
    if "jumps" not in finding.evidence:
        return False
    if now.probes:
        return Standing.of(now, progress).is_supervised
    return float(finding.evidence["peak_loss"]) > RECORD * progress.untrained
