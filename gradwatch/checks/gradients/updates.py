"""Updates far too large or too small for the weights."""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Evidence, Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.learning.units import (
    MOST,
    dead_layers,
    is_grave,
    saturated_layers,
    sharp_attention,
)
from gradwatch.checks.progress import CONVERGED, LEARNED, MOVED, RECOVERED, Progress
from gradwatch.checks.rates import Rates, own_rate
from gradwatch.checks.registry import Check
from gradwatch.checks.series import medians
from gradwatch.checks.timeline import MIN_POINTS
from gradwatch.checks.wording import since, times
from gradwatch.events.block import Floats
from gradwatch.events.stats import UPDATE_RATIO

# Each is an update's norm as a share of its weight's.
USUAL = 1e-3
TOO_SMALL = 2e-5
# Down to this, it may be the fine-tuning of a trained model.
GENTLE = 5e-7
# Under this loss, a model may have converged before the recording began.
SLIGHT_LOSS = 0.01
# For one variable on most steps, and for most variables on one step.
TOO_LARGE = 0.1
TOO_LARGE_AT_ONCE = 0.3
# This much is too large, and that much too small, if the rate is unusual and the model suffers.
BRISK, SLUGGISH = 0.01, 1e-3
# How many times its earlier level the loss must reach for an update to have thrown it off.
LOSS_JUMP = 3.0
_AFTERMATH_STEPS = 20


@Check(
    "update_ratio",
    SoundPhase,
    order=60,
    leads_to=("exploding", "spike", "dead", "vanishing", "always_clipped", "non_finite"),
    # A large gradient makes a large update, which is news only if it came first.
    stands_back_for=("exploding", "spike"),
    when=lambda surge, own: surge.step <= own.step and surge.at_least("warning"),
)
def too_large(timeline: SoundPhase) -> Iterator[Finding]:
    updates, progress = timeline.updates, timeline.progress
    # Weights that start at zero have no first ratio, and stay as small as their updates a while.
    grid = np.where(np.isnan(updates.ratios[:1]), np.nan, updates.ratios)
    overall, typical = medians(grid.T), medians(grid)
    violent = (int(window) for window in np.flatnonzero(overall > TOO_LARGE_AT_ONCE))
    window = next((w for w in violent if _threw_off(progress, int(updates.steps[w]))), None)
    harmed, lasts = _is_harmed(timeline), False
    if window is not None:
        ratios, limit = grid[window], TOO_LARGE_AT_ONCE
    elif timeline.is_long_enough and len(overall) >= MIN_POINTS and (typical > TOO_LARGE).any():
        window = int(np.argmax(grid[:, np.nanargmax(typical)] > TOO_LARGE))
        ratios, limit, lasts = typical, TOO_LARGE, True
    elif harmed and (window := _first_at_a_high_rate(timeline, overall)) is not None:
        ratios, limit = grid[window], overall[window] / 2
    else:
        return
    variables = timeline.ranked(-ratios, ratios > limit)
    step, worst, name = int(updates.steps[window]), np.nanmax(ratios), variables[0]
    rate = float(timeline.column("learning_rate")[timeline.row_of(step)])
    when = timeline.when(step, [name])
    rates = Rates.of(timeline, step)
    if len(variables) < np.count_nonzero(~np.isnan(ratios)) / 2 and not rates.is_high:
        factor = figure(max(0.01, USUAL / worst), 1)
        advice = f"Slow those variables with {own_rate(timeline)}, by a factor near {factor}."
    else:
        advice = f"{rates.lowered(0.1 if worst < 1 else 0.01)}, or warm it up."
    yield timeline.finding(
        "info" if progress.fell(RECOVERED) and not harmed else "warning",
        variables,
        step,
        f"Updates are too large: {since(when) if lasts else when}, one moves "
        f"{name!r} by {times(worst)} its own norm, where {USUAL:g} is usual.{progress.sentence()}",
        advice,
        _evidence("too large", worst, rate, progress),
        stat=UPDATE_RATIO,
    )


def _is_harmed(timeline: SoundPhase) -> bool:
    """Whether it shows what too high a rate does: a stall, a setback, or units left stuck."""
    stuck = [*dead_layers(timeline), *saturated_layers(timeline)]
    broke = any(s.at_first < MOST and is_grave(timeline, s) for s in stuck)
    undone = timeline.standing.is_supervised and timeline.progress.is_set_back
    return timeline.standing.is_stalled or undone or broke or bool(sharp_attention(timeline))


def _first_at_a_high_rate(timeline: SoundPhase, overall: Floats) -> int | None:
    """The first window of brisk updates at a rate above the usual ones."""
    large = (int(window) for window in np.flatnonzero(overall > BRISK))
    return next((w for w in large if Rates.of(timeline, timeline.updates.steps[w]).is_high), None)


def _threw_off(progress: Progress, step: int) -> bool:
    """One large update is harmless if the weights were small. The loss tells."""
    level = max(progress.start, progress.before(step + 1))
    aftermath = progress.between(step + 1, step + _AFTERMATH_STEPS)
    jumped = len(aftermath) > 0 and aftermath.max() > level + (LOSS_JUMP - 1) * abs(level)
    return jumped or (len(aftermath) >= _AFTERMATH_STEPS and not progress.run_fell(LEARNED))


@Check(
    "update_ratio",
    SoundPhase,
    order=95,
    # Any of these makes updates small, and a higher learning rate is then the wrong cure.
    stands_back_for=(
        "exploding",
        "spike",
        "always_clipped",
        "dead",
        "vanishing",
        "dead_units",
        "saturated",
    ),
)
def too_small(timeline: SoundPhase) -> Iterator[Finding]:
    """Even the fastest variable at its fastest: warm-up, decay and convergence all pass."""
    updates, progress = timeline.updates, timeline.progress
    fastest = float(np.fmax.reduce(updates.ratios, axis=None, initial=np.nan))
    rates = Rates.of(timeline)
    advice = rates.raised()
    idle = fastest < TOO_SMALL and timeline.is_long_enough and not progress.fell(MOVED)
    slow = fastest < SLUGGISH and timeline.standing.is_stalled and advice
    if timeline.is_warming_up or not (idle or slow):
        return
    typical, rate = medians(updates.ratios), rates.rate
    if not fastest:
        advice = "Check that the learning rate is not 0, and that the weights are not float16."
    elif advice is None:
        advice = f"The rate of {figure(rate, 2)} is a usual one, so the gradients are too small. "
        advice += (
            f"See that the step takes them of {timeline.dialect.scaled_loss}."
            if np.fmax.reduce(timeline.column("loss_scale")) > 1
            else "Look for frozen layers with random weights, or a factor that shrinks the loss."
        )
    converged = progress.run_fell(CONVERGED) or 0 <= progress.end < SLIGHT_LOSS
    gentle = fastest > GENTLE and (progress.run_fell(LEARNED) or not progress.known)
    yield timeline.finding(
        "info" if (converged or gentle) and not slow else "warning",
        timeline.ranked(typical, ~np.isnan(typical)),
        timeline.phase.first_step,
        f"Updates are too small: none moves a weight by more than {figure(fastest, 2)} of its "
        f"norm, where {USUAL:g} is usual.{progress.sentence()}",
        advice,
        _evidence("too small", fastest, rate, progress),
        stat=UPDATE_RATIO,
    )


def _evidence(fault: str, ratio: float, rate: float, progress: Progress) -> Evidence:
    known: Evidence = {"learning_rate": rate} if np.isfinite(rate) else {}
    return {"updates": fault, "update_ratio": ratio, **known, **progress.evidence()}
