"""A global norm that is huge from the start, or that runs away."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.progress import LEARNED, RECOVERED, Progress
from gradwatch.checks.registry import Check
from gradwatch.checks.rules.clipping import clip_to_try, suggested_clip
from gradwatch.checks.timeline import MIN_STEPS, Curve
from gradwatch.checks.wording import layer_of, opening, since, times
from gradwatch.events.block import Floats

# A norm has run away if it reaches this size, and this many times its usual level while the loss
# is that many times its first. A healthy GAN's norm and loss both climb, but not so far.
MIN_PEAK = 50.0
GROWTH_WITH_HARM, LOSS_GROWTH = 30.0, 10.0
# The growth that suffices without that, and the growth that does even though the loss fell.
GROWTH = 100.0
GROWTH_WHILE_LEARNING = 1000.0
# A norm is huge above this, if it is also that many times the output layer's, or the loss. Large
# targets make all of these large together, and do no harm.
HUGE = 1e3
AMPLIFICATION = 1e3
# With nothing to compare it to.
HUGE_ALONE = 1e6
# A level is the median of this many points, so that a spike is none.
_SMOOTHING = 9


@Check(
    "exploding",
    SoundPhase,
    order=40,
    leads_to=("dead", "vanishing", "always_clipped", "loss_scale", "non_finite"),
    # The gradient of a loss with no floor grows with it, and no lower rate cures that.
    stands_back_for=("loss_spike",),
)
def exploding(timeline: SoundPhase) -> Iterator[Finding]:
    for curve in timeline.curves:
        if len(curve.norms) and (found := _huge(timeline, curve) or _runaway(timeline, curve)):
            yield found


def _huge(timeline: SoundPhase, curve: Curve) -> Finding | None:
    # The first norm is the only one that the learning rate has had no part in.
    norm = float(min(curve.norms[0], np.median(curve.norms[:_SMOOTHING])))
    if norm < HUGE:
        return None
    step, progress = int(curve.steps[0]), timeline.progress
    sizes = timeline.sizes_at(step)
    by_layer = [sizes[c][sizes[c] > 0] for c in timeline.layers.values() if sizes[c].any()]
    yardsticks = {"the loss": abs(progress.start)} if abs(progress.start) > 0 else {}
    # Once a model has reached large targets, it rightly amplifies.
    if len(by_layer) > 1 and step <= 1:
        yardsticks["the output layer's"] = float(by_layer[-1].min())
    name = min(yardsticks, key=yardsticks.__getitem__, default=None)
    if norm < (AMPLIFICATION * yardsticks[name] if name else HUGE_ALONE):
        return None
    variables, dialect = timeline.largest_at(step), timeline.dialect
    start = "the start" if timeline.unit == "step" else "the first logged point"
    compared = f", {times(norm / yardsticks[name])} {name}" if name else ""
    return timeline.finding(
        "warning",
        variables,
        step,
        f"The global norm is {figure(norm, 2)} from {start}{compared}.{_mostly(variables)}"
        + progress.sentence(),
        "The model amplifies its signal before it has learned anything. Use smaller initial "
        f"weights ({dialect.initialisers}, and orthogonal for a recurrent {dialect.weight}), scale "
        "the inputs to about 1, or add normalisation.",
        {"global_norm": norm, **progress.evidence()},
        stat=timeline.size_stat if variables else None,
        tag=curve.tag,
    )


def _runaway(timeline: SoundPhase, curve: Curve) -> Finding | None:
    (steps, norms, tag), progress = curve, timeline.progress
    levels = _levels(norms)
    rises = np.log(levels) - np.log(np.minimum.accumulate(levels))
    peak = int(np.argmax(np.where(levels >= MIN_PEAK, rises, 0)))
    valley = int(np.argmin(levels[: peak + 1]))
    # A converged model's norm swings widely at a low level, so what counts is the usual level.
    usual = float(max(np.median(norms[: valley + 1]), levels[valley]))
    if not _is_alarming(levels[peak], usual, levels[0], int(steps[peak]), progress):
        return None
    # It began when it left its usual level for good.
    onset = min(peak, int(np.flatnonzero(levels[: peak + 1] <= 2 * usual)[-1]) + 1)
    step, top = int(steps[onset]), int(steps[peak])
    calm = peak + np.flatnonzero(levels[peak:] < 2 * usual)
    if len(calm) and calm[0] - onset <= MIN_STEPS <= onset:
        return None  # a spike
    if _is_one_jolt(norms, peak):
        return None
    variables = timeline.largest_at(top)
    clip = suggested_clip(norms[:onset]) or usual
    how = clip_to_try(timeline, clip)
    evidence = {"usual_norm": usual, "peak_norm": levels[peak], "peak_step": top}
    when, until = timeline.when(step, variables, tag), f" by step {top:,}" * (top > step)
    return timeline.finding(
        "info" if len(calm) and progress.fell(RECOVERED) else "warning",
        variables,
        step,
        f"{opening(since(when) if until else when)}, the global norm grew from "
        f"{figure(usual, 2)} to {figure(levels[peak], 2)}{until}.{_mostly(variables)}"
        + progress.sentence(),
        _never_cleared(timeline, norms)
        + f"Lower the learning rate tenfold or warm it up{f', and try {how}' * bool(how)}.",
        {**evidence, "suggested_clip": clip, **progress.evidence()},
        last_step=int(steps[calm[0]]) if len(calm) else timeline.phase.last_step,
        stat=timeline.size_stat if variables else None,
        tag=tag,
    )


def _is_one_jolt(norms: Floats, peak: int) -> bool:
    """A bad batch strikes without warning, and momentum carries it over a few steps."""
    for row in range(max(MIN_STEPS, peak - _SMOOTHING), peak + 1):
        before, after = norms[row - MIN_STEPS : row].max(), norms[row + MIN_STEPS :][:MIN_STEPS]
        if norms[row] > GROWTH * before and len(after) and np.median(after) < 2 * before:
            return True
    return False


def _never_cleared(timeline: SoundPhase, norms: Floats) -> str:
    """Gradients that add up grow on every step from the first, slowly and with no noise."""
    growth = norms[1:MIN_STEPS] / norms[: MIN_STEPS - 1] if len(norms) >= MIN_STEPS else norms[:0]
    adds_up = len(growth) and (growth > 1).mean() > 0.75 and growth[-3:].max() < 1.5
    if not (adds_up and timeline.dialect.zero_grad):
        return ""
    return f"See that each step calls {timeline.dialect.zero_grad}. "


def _levels(norms: Floats) -> Floats:
    """A running median that narrows at both ends, as divergence may take only a few steps."""
    levels = pd.Series(norms).rolling(_SMOOTHING, center=True).median().to_numpy(copy=True)
    for row in np.flatnonzero(np.isnan(levels)):
        reach = min(row, len(norms) - 1 - row)
        levels[row] = np.median(norms[row - reach : row + reach + 1])
    # A jump on the last step alone is a spike, unless the run was over too soon to tell.
    if len(norms) > _SMOOTHING and levels[-2] < 2 * np.median(norms[-_SMOOTHING:]):
        levels[-1] = levels[-2]
    return levels


def _is_alarming(peak: float, usual: float, first: float, step: int, progress: Progress) -> bool:
    """The norm also grows as a model leaves a plateau, or reaches for large targets."""
    if peak < max(MIN_PEAK, GROWTH_WITH_HARM * usual):
        return False
    loss = max(progress.before(step + 1, 1), progress.before(step + 1))
    if loss > LOSS_GROWTH * abs(progress.start):
        return True
    growth = GROWTH_WHILE_LEARNING if progress.fell(LEARNED) else GROWTH
    return peak > growth * max(usual, first) and not peak < loss


def _mostly(variables: list[str]) -> str:
    return f" It is largest in {layer_of(variables[0])!r}." if variables else ""
