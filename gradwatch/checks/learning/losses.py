"""A loss that jumps or runs away, whatever the gradient did."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.gradients.spikes import WINDOW
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.progress import LEARNED
from gradwatch.checks.rates import Rates
from gradwatch.checks.registry import Check
from gradwatch.checks.series import after_gaps, spans
from gradwatch.checks.timeline import MIN_STEPS
from gradwatch.checks.wording import batches, counted, opening, since

# A jump is this many times the median before it, and this many deviations above it on a log scale.
JUMP, DEVIATIONS, STARK = 1.6, 7.0, 20.0
# It is also this many times the highest ordinary loss there, and this share of the untrained one.
RECORD, RISE = 1.3, 0.25
# It has run away if it ends this many times above its start, or that many below 0.
RUNAWAY_UP, RUNAWAY_DOWN = 3.0, 20.0
# A loss of any nature that had fallen, and ends this many times above its start.
WRECKED = 10.0


@Check(
    "loss_spike",
    SoundPhase,
    order=65,
    follows=("update_ratio", "exploding", "spike"),
    leads_to=("dead", "vanishing", "non_finite"),
    is_event=True,
    recurs=True,
    is_brief=True,
)
def loss_spike(timeline: SoundPhase) -> Iterator[Finding]:
    if len(timeline.progress.losses) > MIN_STEPS and (
        found := _runaway(timeline) or _setback(timeline) or _jump(timeline)
    ):
        yield found


@Check("loss_spike", SoundPhase, order=35)
def bottomless(timeline: SoundPhase) -> Iterator[Finding]:
    """A likelihood goes below 0 too, but it levels off."""
    progress = timeline.progress
    losses, scale = progress.losses, max(abs(progress.untrained), abs(progress.start), 1)
    if len(losses) > MIN_STEPS and progress.end < -RUNAWAY_DOWN * scale:
        middle = progress.before(int(progress.steps[len(losses) // 2]))
        if progress.end < 1.5 * middle:
            advice = (
                "A loss with no floor can be lowered for ever. Look for a wrong sign, or for "
                "targets outside the range that it takes."
            )
            yield _away(timeline, int(np.argmax(losses < -scale)), "falls without bound", advice)


def _runaway(timeline: SoundPhase) -> Finding | None:
    progress = timeline.progress
    scale = max(abs(progress.untrained), abs(progress.start))
    if not (progress.end > RUNAWAY_UP * scale and timeline.standing.is_supervised):
        return None
    row = int(np.flatnonzero(progress.losses <= max(scale, progress.losses[0]))[-1])
    advice = "Lower the learning rate, and look for a wrong sign in the loss or the update."
    return _away(timeline, row, "has run away", advice)


def _setback(timeline: SoundPhase) -> Finding | None:
    """It comes too early to be a jump, which needs steps before it."""
    progress, tag = timeline.progress, timeline.outline.loss_tag
    if not (progress.is_set_back and timeline.standing.is_supervised):
        return None
    row = int(np.argmax(progress.losses[:MIN_STEPS]))
    first, peak, step = progress.losses[0], float(progress.losses[row]), int(progress.steps[row])
    return timeline.finding(
        "warning",
        [],
        step,
        f"The first updates undid what the model knew: the loss went from {figure(first)} to "
        f"{figure(peak)} {timeline.when(step, tag=tag)}, and is still at {figure(progress.end)}.",
        f"{Rates.of(timeline).lowered()}, or warm it up.",
        {"peak_loss": peak} | progress.evidence(),
        tag=tag,
    )


def _away(timeline: SoundPhase, row: int, what: str, advice: str) -> Finding:
    progress, tag = timeline.progress, timeline.outline.loss_tag
    step = int(progress.steps[row])
    message = (
        f"{opening(since(timeline.when(step, tag=tag)))}, the loss {what}.{progress.sentence()}"
    )
    return timeline.finding("warning", [], step, message, advice, progress.evidence(), tag=tag)


def _jump(timeline: SoundPhase) -> Finding | None:
    progress = timeline.progress
    steps, losses = progress.steps, progress.losses
    if losses.min() < 0:
        return None
    logs = pd.Series(np.log(np.maximum(losses, 1e-12)))
    level = np.exp(logs.shift().rolling(2 * MIN_STEPS, min_periods=MIN_STEPS).median().to_numpy())
    # From one step to the next, since the loss also drifts as it falls.
    moves = logs.diff().abs().shift()
    # It may have lain flat for long, and only lately begun to move.
    noise = np.maximum(
        *(moves.rolling(n, min_periods=MIN_STEPS - 1).median().to_numpy() for n in (WINDOW, 20))
    )
    high = losses > level * np.maximum(JUMP, np.exp(np.minimum(50, DEVIATIONS * noise)))
    high &= (losses - level > RISE * abs(progress.untrained)) & ~after_gaps(steps, 2 * MIN_STEPS)
    ordinary = pd.Series(np.where(high, 0, losses)).rolling(2 * MIN_STEPS, min_periods=1).max()
    jumps = [r for r in spans(high) if losses[r].max() > RECORD * ordinary[r.start]]
    jumps = [r for r in jumps if r.stop > r.start + 1 or not timeline.ends_epoch(steps[r.start])]
    if not jumps:
        return None
    worse = (r for r in jumps if losses[r].max() > RECORD * progress.untrained)
    rows = next(worse, jumps[0])
    step, peak, usual = int(steps[rows.start]), float(losses[rows].max()), float(level[rows.start])
    after = progress.after(int(steps[rows.stop - 1]), 2 * MIN_STEPS)
    lasts = after > JUMP * usual or rows.stop - rows.start > MIN_STEPS
    when = timeline.when(step, tag=timeline.outline.loss_tag)
    count = timeline.count_current(steps[jump.start] for jump in jumps)
    sentences = [
        f"{opening(when)}, the loss jumped from {figure(usual)} to {figure(peak)}",
        f", and stayed near {figure(after)}." if after > JUMP * usual else ".",
        f" There were {counted(count, 'such jump')}." * (count > 1),
    ]
    advice = f"Look in {batches(when)} for garbage, outliers or wrong labels."
    if lasts or rows.stop > rows.start + 2:
        advice = (
            "Look at what changed there in the data or in the learning rate. If nothing did, "
            "lower the rate."
        )
    # A brisk run stumbles now and then, but not to worse than an untrained model.
    is_grave = (
        lasts
        or peak > RECORD * progress.untrained
        or peak / usual > np.exp(min(50, STARK * noise[rows.start]))
    )
    # The losses of a GAN, and of reinforcement learning, swing by nature.
    had_learned = usual < (1 - LEARNED) * progress.untrained
    is_wrecked = progress.before(int(steps[-1]) + 1, MIN_STEPS) > WRECKED * progress.untrained
    is_steady = timeline.standing.is_supervised or (
        had_learned and (progress.run_fell(LEARNED) or is_wrecked)
    )
    return timeline.finding(
        "warning" if is_grave and is_steady else "info",
        [],
        step,
        "".join(sentences),
        advice,
        {"peak_loss": peak, "usual_loss": usual, "jumps": len(jumps)},
        last_step=int(steps[jumps[-1].stop - 1]),
        tag=timeline.outline.loss_tag,
    )
