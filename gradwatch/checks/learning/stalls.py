"""A loss that stays at that of a constant guess, when no other check says why."""

import math
from collections.abc import Iterator

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import figure, listing
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.registry import Check

# A layer's output hardly depends on the example if less of it than this differs between rows.
COLLAPSED = 1e-2
_OPEN_QUESTIONS = (
    "See that inputs and labels still belong together after any shuffle, and that the model can "
    "fit one small batch. It may also just need more steps."
)


@Check("not_learning", SoundPhase, order=1000)
def not_learning(timeline: SoundPhase) -> Iterator[Finding]:
    """`ordering` drops this if anything else is a warning."""
    standing, progress = timeline.standing, timeline.progress
    if not standing.is_stalled:
        return
    known = not math.isnan(standing.guess)
    guess = f", and a constant guess gets {figure(standing.guess)}" if known else ""
    unknown = f"The cause is not known. {_ruled_out(timeline)} {_OPEN_QUESTIONS}"
    layers, clue, advice = next(_clues(timeline), ([], "", unknown))
    steps = timeline.steps[timeline.current]
    yield timeline.finding(
        "warning",
        timeline.variables_of(layers),
        timeline.phase.first_step,
        f"The model has not learned in steps {steps[0]:,} to {steps[-1]:,}: the loss went from "
        f"{figure(progress.start)} to {figure(progress.end)}{guess}. {clue}".strip(),
        advice,
        progress.evidence()
        | ({"constant_guess": standing.guess} if known else {})
        | ({} if clue else {"cause": "unknown"}),
        layers=layers,
    )


def _clues(timeline: SoundPhase) -> Iterator[tuple[list[str], str, str]]:
    """Layers, what was seen in them, and advice."""
    first, last = timeline.probes[0], timeline.probes[-1]
    if all(probe.inputs and all(v.distinct == 1 for v in probe.inputs) for probe in (first, last)):
        yield [], "Every input is the same number.", "Look at how the data is loaded and cast."
    weighted = [layer for layer in first.layers if (layer.fan_in or 0) > 1]
    frozen = [layer.layer for layer in weighted if not layer.trainable]
    if frozen and len(frozen) >= len(weighted) / 2:
        advice = "If their weights are random, load pretrained ones, or unfreeze them."
        yield frozen, f"Most layers are frozen: {listing(frozen)}.", advice
    for layer in first.layers:
        if layer.variation is not None and layer.variation < 1e-6 and layer.trainable is None:
            advice = "Look at what that layer does to one example, such as a norm over one feature."
            yield [layer.layer], f"{layer.layer!r} gives the same for every example.", advice


def _ruled_out(timeline: SoundPhase) -> str:
    last = timeline.probes[-1]
    cleared = ["data off scale", "dead or saturated units", "gradients that fade or explode"]
    if all(head.loss != "custom" for head in last.heads):
        cleared.insert(0, "a head that does not fit the loss")
    if len(timeline.updates.steps):
        cleared.append("updates of an extreme size")
    flat = [f for f in last.layers if f.variation is not None and f.variation < COLLAPSED]
    collapse = f"From {flat[0].layer!r} on, every example gives much the same. " if flat else ""
    return f"{collapse}There is no sign of {', of '.join(cleared[:-1])}, or of {cleared[-1]}."
