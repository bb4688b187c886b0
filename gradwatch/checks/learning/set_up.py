"""The mistakes that a phase's first probe shows, weighed against what then happened."""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.causes.mistake import Mistake
from gradwatch.causes.set_up import mistakes
from gradwatch.causes.signal import unbounded_recurrence
from gradwatch.chain.problems import figure
from gradwatch.checks.inputs import WholePhase
from gradwatch.checks.learning.standing import POOR, Standing
from gradwatch.checks.learning.terms import ALIKE, terms
from gradwatch.checks.profile import Updates
from gradwatch.checks.rates import Rates
from gradwatch.checks.registry import Check
from gradwatch.events.inspections import Head

# A recurrent layer's state has run away if it gets this large.
RUNAWAY_STATE = 1e3
# A loss that starts this many times above a constant guess's has been thrown off by its data.
_FAR_OFF = 3.0
# An update of this share of a weight's norm leaves little of it.
_HUGE_UPDATE = 0.5
# A penalty outweighs the targets if the loss is this many times their part of it.
_HEAVY_PENALTY = 3.0


@Check("loss_mismatch", WholePhase, order=5, other_kinds=("data_scale",))
def set_up(timeline: WholePhase) -> Iterator[Finding]:
    """`ordering` raises a suspicion to a warning, or drops it, by what else was found."""
    if not timeline.probes:
        return
    standing = Standing.of(timeline, timeline.progress)
    for mistake in [
        *mistakes(timeline.probes[0], timeline.dialect),
        *_runaway_state(timeline, standing),
        *_heavy_penalty(timeline),
    ]:
        if mistake.kind == "loss_scale" and not _gradients_are_tiny(timeline):
            continue  # the step scales its loss by hand
        if not mistake.is_proven and _is_cleared(mistake, timeline):
            continue
        is_grave = mistake.is_proven or _did_harm(mistake, timeline, standing)
        yield timeline.finding(
            "warning" if is_grave else "info",
            timeline.variables_of(mistake.layers[:1]),
            timeline.phase.first_step,
            mistake.message,
            mistake.advice,
            {
                "set_up": "proven" if mistake.is_proven else "suspected",
                **mistake.evidence,
                **timeline.progress.evidence(),
            },
            kind=mistake.kind,
            layers=mistake.layers,
        )


def _is_cleared(mistake: Mistake, timeline: WholePhase) -> bool:
    """Whether something else explains what made the probe look wrong."""
    return (
        _rate_is_to_blame(mistake, timeline)
        or _came_of_the_update(mistake, timeline)
        or _never_reached_the_weights(mistake, timeline)
        or _was_pretrained(mistake, timeline)
    )


def _rate_is_to_blame(mistake: Mistake, timeline: WholePhase) -> bool:
    """A linear model that diverges would do so on any targets."""
    weighted = [layer for layer in timeline.probes[0].layers if layer.trainable is not None]
    is_linear = len(weighted) == 1 and "input_rms" not in mistake.evidence
    diverged = timeline.progress.end > timeline.progress.start
    is_about_size = mistake.kind in ("data_scale", "vanishing", "exploding")
    return is_about_size and (Rates.of(timeline).is_high or (is_linear and diverged))


def _came_of_the_update(mistake: Mistake, timeline: WholePhase) -> bool:
    """A probe that comes after a huge update says nothing of the initial weights."""
    is_about_weights = mistake.kind in ("vanishing", "exploding", "saturated")
    if not (is_about_weights and timeline.probes[0].is_late):
        return False
    return bool((Updates.of(timeline).ratios[:1] > _HUGE_UPDATE).any())


def _never_reached_the_weights(mistake: Mistake, timeline: WholePhase) -> bool:
    return "target_rms" in mistake.evidence and timeline.column("global_norm")[0] == 0


def _was_pretrained(mistake: Mistake, timeline: WholePhase) -> bool:
    """Trained weights are larger than initial ones. Hugging Face's are trained, or start well."""
    heads = timeline.probes[0].heads
    is_trained = timeline.dialect.trainer == "transformers" or any(map(_beats_chance, heads))
    return "gain" in mistake.evidence and is_trained


def _beats_chance(head: Head) -> bool:
    is_of_classes = head.loss.endswith("categorical_crossentropy")
    uniform = np.log(max((2, *head.outputs.shape[-1:]))) if is_of_classes else 0
    return head.value is not None and head.value < POOR * (head.constant_guess or uniform)


def _did_harm(mistake: Mistake, timeline: WholePhase, standing: Standing) -> bool:
    progress = timeline.progress
    if mistake.kind == "data_scale" and progress.start > _FAR_OFF * standing.guess:
        return standing.is_poor
    if mistake.kind == "not_learning":
        return standing.is_poor
    return standing.is_stalled or "state" in mistake.evidence


def _gradients_are_tiny(timeline: WholePhase) -> bool:
    norm, scale = (timeline.column(name)[0] for name in ("global_norm", "loss_scale"))
    loss = max(1.0, np.nan_to_num(abs(timeline.progress.start)))
    return bool(norm < loss * 10 / np.sqrt(scale))


def _runaway_state(timeline: WholePhase, standing: Standing) -> Iterator[Mistake]:
    layers = [layer for probe in timeline.probes for layer in unbounded_recurrence(probe)]
    if not layers:
        return
    lead = max(layers, key=lambda layer: (layer.max_abs or 0) if layer.finite else np.inf)
    origins = [i.replay.origin for i in timeline.incidents if i.replay]
    overflowed = not lead.finite or any(origin.overflowed for origin in origins)
    state = np.inf if overflowed else lead.max_abs or 0.0
    norms = timeline.column("global_norm")
    usual = np.nanmedian(np.append(norms, 0))  # the 0 is for a phase that is all NaN
    has_run_away = state > RUNAWAY_STATE or np.fmax.reduce(norms) > RUNAWAY_STATE * usual
    if has_run_away and (overflowed or not standing.is_well):
        grew = f": it reached {figure(state, 2)}" if RUNAWAY_STATE < state < np.inf else ""
        yield Mistake(
            "exploding",
            [lead.layer],
            f"The recurrent layer {lead.layer!r} uses {lead.activation}, which lets its state grow "
            f"with each time step{grew}.",
            "Use its default activation, tanh.",
            evidence={"state": state},
        )


def _heavy_penalty(timeline: WholePhase) -> Iterator[Mistake]:
    """Training shrinks a penalty, while a factor on the loss stays as it is."""
    found = terms(timeline)
    if found and (first := found[0]).ratio > max(_HEAVY_PENALTY, ALIKE * found[-1].ratio):
        yield Mistake(
            "not_learning",
            [],
            f"The first loss was {figure(first.recorded)}, of which the targets made only "
            f"{figure(first.own)}: the rest is a penalty.",
            "Weaken the regularisers a hundredfold, or remove them until the model learns.",
        )
