"""The recorded loss beside the head's own, which a step may multiply or add a penalty to."""

import math
from typing import NamedTuple

from gradwatch.checks.timeline import Timeline
from gradwatch.events.inspections import Head

# Two losses are alike within this factor. The last probe may come after its step's update.
ALIKE = 1.5


class Terms(NamedTuple):
    """The two losses on one probe."""

    recorded: float
    own: float
    rows: int

    @property
    def ratio(self) -> float:
        return self.recorded / self.own


def terms(timeline: Timeline) -> list[Terms]:
    """For each probe that has one head, and knows both."""
    probes = [probe for probe in timeline.probes if len(probe.heads) == 1]
    if not probes or _is_clipped(probes[0].heads[0]):
        return []
    losses = timeline.column("loss")
    found = [_terms(probe.heads[0], losses[timeline.row_of(probe.step)]) for probe in probes]
    found = [each for each in found if 0 < each.recorded < math.inf and each.own > 0]
    return [each for each in found if not _is_another_sum(each, found[0])]


def loss_weight(timeline: Timeline) -> float:
    """What turns the head's own loss into the recorded one, at the end of the phase."""
    ratios = [each.ratio for each in terms(timeline)]
    if not ratios or any(1 / ALIKE < ratio < ALIKE for ratio in (ratios[0], ratios[-1])):
        return 1.0
    return ratios[-1]


def _terms(head: Head, loss: float) -> Terms:
    return Terms(float(loss), head.value or 0, max(head.targets.shape[:1], default=1) or 1)


def _is_another_sum(later: Terms, first: Terms) -> bool:
    """A loss that is summed over the batch has another factor in a short one."""
    change = (later.ratio / later.rows) / (first.ratio / first.rows)
    return later.rows != first.rows and 1 / ALIKE < change < ALIKE


def _is_clipped(head: Head) -> bool:
    """Keras takes a cross-entropy from the logits, which go on where probabilities end."""
    low, high = head.outputs.low or 0, head.outputs.high or 1
    return head.from_logits is False and min(low, 1 - high) < 1e-6
