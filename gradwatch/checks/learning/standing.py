"""How a phase ends, beside the best guess that ignores the inputs."""

import math
from dataclasses import dataclass

import numpy as np

from gradwatch.checks.learning.terms import loss_weight
from gradwatch.checks.progress import LEARNED, MOVED, Progress
from gradwatch.checks.timeline import Timeline
from gradwatch.events.inspections import Head, LayerOutput, Probe

# Shares of a constant guess's loss. Above the first, a model has learned next to nothing.
STALLED, POOR, WELL = 0.88, 0.7, 0.5
# Any model may need so many updates to get going.
MIN_UPDATES = 60
# A smaller batch says too little about a constant guess.
_MIN_TARGETS = 8


@dataclass(frozen=True)
class Standing:
    # The loss that would have been recorded for a constant guess, or NaN.
    guess: float
    # Whether the probes show one model that is fitted to targets, as a GAN's are not.
    is_supervised: bool
    is_stalled: bool
    # Whether it is known to have learned little, and to have learned well.
    is_poor: bool
    is_well: bool

    @classmethod
    def of(cls, timeline: Timeline, progress: Progress) -> "Standing":
        probes = [probe for probe in timeline.probes if probe.heads]
        heads = [head for probe in probes for head in probe.heads]
        supervised = bool(probes) and all(
            len({head.layer for head in probe.heads}) == len(probe.heads) for probe in probes
        )
        supervised = supervised and any(head.targets.distinct > 1 for head in heads)
        usable = [p for p in probes if len(p.heads) == 1 and _has_guess(p.heads[0])]
        guesses = [probe.heads[0].constant_guess or 0.0 for probe in usable]
        guess = (
            float(np.mean(guesses)) * loss_weight(timeline) if guesses and supervised else math.nan
        )
        end = float(np.mean(progress.last_tenth)) if progress.known else math.nan
        if math.isnan(guess):
            stalled = supervised and not progress.run_fell(MOVED) and _is_untrained(probes[-1])
            well = progress.run_fell(2 * LEARNED)
        else:
            stalled = end > 0.75 * guess and _is_no_better(usable[-1], probes[-1], end / guess)
            well = end < WELL * guess
        had_time = _had_time(timeline)
        poor = had_time and (stalled or end > POOR * guess)
        return cls(guess, supervised, stalled and had_time, poor, well)


def _has_guess(head: Head) -> bool:
    shape = head.targets.shape
    return bool(head.constant_guess) and math.prod(shape[:-1] or shape) >= _MIN_TARGETS


def _had_time(timeline: Timeline) -> bool:
    has_yet_to_start = timeline.is_warming_up and timeline.column("learning_rate")[-1] < 1e-4
    return timeline.had_outcome("applied").sum() >= MIN_UPDATES and not has_yet_to_start


def _is_no_better(usable: Probe, last: Probe, share: float) -> bool:
    """One batch's guess is noisy, so the model's own loss on that very batch must agree."""
    head = usable.heads[0]
    guess = head.constant_guess or 0.0
    if usable is last and head.value is not None and head.value < STALLED * guess:
        return False
    if head.loss.endswith("crossentropy"):
        return share > STALLED
    deviation = math.sqrt(guess) if head.loss == "mean_squared_error" else guess
    return share > 1.5 or _spread(last) < 0.4 * deviation


def _is_untrained(probe: Probe) -> bool:
    """A loss that never fell may also be that of a model which was trained before."""
    head = probe.heads[0]
    if head.loss.endswith("categorical_crossentropy") and head.value is not None:
        return head.value > STALLED * math.log(max(2, head.outputs.shape[-1]))
    output = _head_output(probe)
    return output is not None and output.variation is not None and output.variation < 0.05


def _spread(probe: Probe) -> float:
    """By how much the outputs differ from one example to the next."""
    output = _head_output(probe)
    if output is None or output.variation is None:
        return probe.heads[0].outputs.std or 0.0
    return (output.rms or 0.0) * output.variation


def _head_output(probe: Probe) -> LayerOutput | None:
    return next((layer for layer in probe.layers if layer.layer == probe.heads[0].layer), None)
