"""Clips that act on most steps, and the threshold to try instead."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from gradwatch.causes.finding import Evidence, Finding, Severity
from gradwatch.chain.plan import Stage
from gradwatch.chain.problems import figure
from gradwatch.chain.users_stages import is_users_own, spelt
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.rates import normalising_floor
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import MIN_STEPS, Timeline, timelines
from gradwatch.checks.wording import percent, step_span
from gradwatch.events.block import Floats, Records, global_norm, joined
from gradwatch.runs import Run
from gradwatch.runs.recorded import clips
from gradwatch.runs.reduce.chains import Chain, chains

# A clip here leaves ordinary steps alone and still catches the outliers.
CLIP_PERCENTILE = 90
MOST_STEPS = 0.5
# A clip that on average leaves more of the norm than this does little, however often it acts.
MILD_FACTOR = 0.8
# Recipes for Adam and its like clip at 0.1 to 5. Far under that, it is a slip.
LEAST_USUAL = 0.05

_WHY = "A clip is meant for outliers. One that acts this often works as a lower learning rate."
_UNSCALE_FIRST = "Call `scaler.unscale_(optimizer)` before it."


def suggested_clip(norms: ArrayLike) -> float | None:
    """A clip threshold for these norms, to two digits. None if none is finite and above zero."""
    values = np.asarray(norms, np.float64)
    values = values[np.isfinite(values) & (values > 0)]
    return float(f"{np.percentile(values, CLIP_PERCENTILE):.2g}") if len(values) else None


def clip_to_try(timeline: Timeline, norm: float) -> str:
    """How to clip the global norm there. Empty if the run has a clip at least as tight."""
    own = [stage for stage in timeline.phase.chain if stage.kind in clips.GLOBAL_CLIPS]
    if any(0 < (s.limit or 0) <= norm and len(s.hits) == len(timeline.names) for s in own):
        return ""
    # Another tool's log does not show the clip at 1 that Hugging Face's Trainer has by default.
    if not timeline.outline.ours and timeline.dialect.trainer == "transformers" and norm >= 1:
        return ""
    users = (spelt(stage, norm) for stage in own if is_users_own(stage))
    return next(users, timeline.dialect.clip.format(norm))


@Check("always_clipped", SoundPhase, order=70)
def always_clipped(timeline: SoundPhase) -> Iterator[Finding]:
    if not timeline.outline.ours:
        yield from _in_another_tools_log(timeline)
        return
    key = timeline.phase.attempt, timeline.phase.phase
    chain = next(chain for chain in chains(timeline.run) if chain.holds(*key))
    stages = [index for index, stage in enumerate(chain.stages) if stage.limit is not None]
    # A chain is judged once, over all of its steps, however often training was resumed.
    is_first = key == (chain.phases[0].attempt, chain.phases[0].phase)
    if not (stages and is_first) or len(chain.steps) < MIN_STEPS:
        return
    rules = chain.rules()
    rules = rules[rules["steps_seen"] >= MIN_STEPS]
    rules = rules.assign(share=(rules["steps_changed"] / rules["steps_seen"]).clip(upper=1))
    for index in stages:
        hit = rules[(rules["stage"] == index) & (rules["share"] > MOST_STEPS)]
        # A NaN changes the norm too, on every step that follows it.
        hit = hit[hit["mean_factor"] < 1].sort_values("mean_factor", kind="stable")
        if len(hit):
            share, factor = float(hit["share"].max()), float(hit["mean_factor"].iloc[0])
            yield _report(timeline.run, chain, index, list(hit["variable"]), share, factor)


def _report(
    run: Run, chain: Chain, index: int, variables: list[str], share: float, factor: float
) -> Finding:
    stage, first, last = chain.stages[index], int(chain.steps[0]), int(chain.steps[-1])
    own = [t for t in timelines(run) if chain.holds(t.phase.attempt, t.phase.phase)]
    compared = [_compared_values(timeline, index, stage) for timeline in own]
    seen = joined((values for _, values in compared), float)
    acted = (steps[values > (stage.limit or 0)] for steps, values in compared)
    onsets = ((t, steps[0]) for t, steps in zip(own, acted, strict=True) if len(steps))
    timeline, onset = next(onsets, (own[0], first))
    evidence: Evidence = {"share_of_steps": share, "mean_factor": factor}
    severity, why, advice = _severity(factor), _WHY, "Raise its threshold."
    if clip := suggested_clip(seen):
        evidence |= {"threshold": stage.limit or 0, "suggested_clip": clip}
        advice = _try(spelt(stage, clip) if is_users_own(stage) else f"{clip:g}", clip, seen)
    if _precedes_unscaling(timeline, stage):
        why, advice = "The clip sees gradients that still hold the loss scale.", _UNSCALE_FIRST
    elif (name := _undone_by(timeline, stage)) and (stage.limit or 0) >= LEAST_USUAL:
        severity = "info"
        why = (
            f"That is usual, and harmless: {name} divides each gradient by its own running size, "
            "so the clip only gives every batch the same weight."
        )
        advice = f"To clip only outliers, {advice[0].lower()}{advice[1:]}"
    return timeline.finding(
        severity,
        variables,
        onset,
        f"{spelt(stage)} acts on {percent(share)} of {step_span(first, last)}, and on average "
        f"leaves {figure(factor, 2)} of the norm.",
        f"{why} {advice}",
        evidence,
        last_step=last,
        stat="norm",
        stage=index,
    )


def _precedes_unscaling(timeline: Timeline, stage: Stage) -> bool:
    """Its threshold then shows as a usual one, divided by the loss scale."""
    scale, limit = np.fmax.reduce(timeline.column("loss_scale")), stage.limit or 0
    by_hand = stage.processor.startswith("clip_grad_")
    return bool(by_hand and limit < LEAST_USUAL / 10 and limit * scale >= LEAST_USUAL)


def _undone_by(timeline: Timeline, stage: Stage) -> str | None:
    """The optimizer's name, if it brings gradients that were clipped by norm back to size."""
    optimizer, floor = timeline.phase.optimizer, normalising_floor(timeline)
    if optimizer is None or floor is None or stage.kind in clips.VALUE_CLIPS:
        return None
    elements = sum(variable.size or 1 for variable in timeline.phase.variables)
    return optimizer.name if (stage.limit or 0) / math.sqrt(elements) > 10 * floor else None


def _compared_values(timeline: Timeline, index: int, stage: Stage) -> tuple[Records, Floats]:
    """For each current step, the largest value that the stage held against its threshold.

    Nothing for a clip that measures something else: it is judged, but no threshold is suggested.
    """
    if stage.kind not in clips.GLOBAL_CLIPS + clips.NORM_CLIPS + clips.VALUE_CLIPS:
        return np.empty(0, np.int64), np.empty(0)
    chosen = np.isin(timeline.names, clips.measured_by(stage, timeline.names))
    sizes = np.array([variable.size or 1 for variable in timeline.phase.variables])[chosen]
    # Elements are measured only at taps, and the nearest one before the stage must do.
    tap = max((t for t in timeline.phase.taps if t.position <= index), key=lambda t: t.position)
    by_value, is_global = stage.kind in clips.VALUE_CLIPS, stage.kind in clips.GLOBAL_CLIPS
    steps, values = [], []
    for chunk in timeline.chunks("max_abs", at=tap.name) if by_value else timeline.chunks(at=index):
        grid = np.where(chunk.measured, chunk.values, 0.0)[:, chosen]
        if stage.kind == "AverageNormClip":
            grid = grid / sizes
        steps.append(chunk.steps)
        values.append(global_norm(grid) if is_global else grid.max(axis=1, initial=0))
    numbers = joined(steps, np.int64)
    current = np.isin(numbers, timeline.steps[timeline.current])
    return numbers[current], joined(values, float)[current]


def _in_another_tools_log(timeline: Timeline) -> Iterator[Finding]:
    """It shows a clip as a smaller norm after it, or as a norm that sits at a ceiling."""
    raw, applied = timeline.column("global_norm"), timeline.column("applied_norm")
    unit, current = timeline.unit, timeline.current
    both = np.isfinite(raw) & np.isfinite(applied) & (raw > 0) & current
    if both.sum() >= MIN_STEPS:
        factors = applied[both] / raw[both]
        clipped = factors < 1 - clips.ROUNDING
        share, factor = float(clipped.mean()), float(factors.mean())
        if share > MOST_STEPS and (clip := suggested_clip(raw[current])):
            yield timeline.finding(
                _severity(factor),
                [],
                timeline.steps[both][np.argmax(clipped)],
                f"The clip at {figure(applied[both].max())} acts on {percent(share)} of {unit}s, "
                f"and on average leaves {figure(factor, 2)} of the norm.",
                f"{_WHY} {_try(f'{clip:g}', clip, raw[current], unit)}",
                {"share_of_steps": share, "mean_factor": factor, "suggested_clip": clip},
            )
        return
    for logged, values, tag in timeline.curves:
        kept = np.isin(logged, timeline.steps[current])
        steps, norms = logged[kept], values[kept]
        pinned = norms > norms.max(initial=0) * (1 - clips.ROUNDING)
        if len(norms) >= MIN_STEPS and pinned.mean() > MOST_STEPS:
            yield timeline.finding(
                "info",
                [],
                steps[np.argmax(pinned)],
                f"The global norm is {figure(norms.max())} on {percent(pinned.mean())} of {unit}s "
                "and never more, so it was probably logged after a clip that acts there.",
                f"{_WHY} Log the norm before the clip, to choose a better threshold.",
                {"share_of_steps": pinned.mean(), "ceiling": norms.max()},
                tag=tag,
            )


def _severity(factor: float) -> Severity:
    return "warning" if factor < MILD_FACTOR else "info"


def _try(setting: str, clip: float, norms: Floats, unit: str = "step") -> str:
    """The threshold is rounded, so the share under it may be well off `CLIP_PERCENTILE`."""
    under = np.mean(norms[np.isfinite(norms)] <= clip)
    return f"Try {setting}, which {percent(float(under))} of {unit}s stay under."
