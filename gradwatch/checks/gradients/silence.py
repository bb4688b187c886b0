"""A gradient that stays exactly zero."""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import MIN_POINTS, MIN_STEPS
from gradwatch.checks.wording import counted, gradient_of, opening, since
from gradwatch.events.block import Records

# An expert or a dropped branch rests now and then. Its zeros must be this unlikely to be a rest.
CHANCE_OF_A_REST = 1e-6
# A loss under this share of its first value leaves nothing to learn.
FITTED = 1e-4


@Check("dead", SoundPhase, order=80)
def dead(timeline: SoundPhase) -> Iterator[Finding]:
    profile, progress, silent = timeline.profile, timeline.progress, _stays_zero(timeline)
    if not silent.any():
        return
    variables = timeline.output_first(silent)
    step = int(profile.zero_since[silent].min())
    message = (
        f"{opening(since(timeline.when(step, variables)))}, {gradient_of(variables)} is exactly "
        f"zero ({len(variables)} of {counted(len(timeline.names), 'variable')})."
    )
    whole = [name for name, own in timeline.layers.items() if silent[own].all()]
    only_biases = timeline.is_bias[silent].all()
    fitted = abs(progress.end) < FITTED * abs(progress.untrained)
    if fitted:
        advice = "The loss is 0 too: the model fits its data, and training can stop."
    elif only_biases:
        advice = "A bias that a norm or the loss cancels is like this, and can be left out."
    elif silent[profile.ever_measured].all():
        advice = (
            "Nothing flows back from the loss. Look for a saturated or clipped output, a mask or "
            "sample weights of zero, or a loss that does not depend on the model."
        )
    elif whole:
        advice = (
            f"Look at {whole[-1]!r} and what follows it: a ReLU whose inputs are all negative, or "
            "weights that are all zero, pass nothing back. "
        ) + (
            "Check the initialisers, or try a leaky activation."
            if step == timeline.phase.first_step
            else "Lower the learning rate, or try a leaky activation."
        )
    else:
        advice = f"The input that {variables[0]!r} multiplies is probably always zero. Check it."
    # JAX has no None: what the loss does not depend on gets zeros.
    from_start = step == timeline.phase.first_step and not (fitted or only_biases)
    if from_start and timeline.dialect.framework == "jax":
        advice = f"Look for an unused output, {timeline.dialect.cuts}. {advice}"
    yield timeline.finding(
        "info" if fitted or only_biases else "warning",
        variables,
        step,
        message + progress.sentence(),
        advice,
        {"zero_steps": profile.final_zeros[silent].max(), **progress.evidence()},
        stat=timeline.size_stat,
    )


def _stays_zero(timeline: SoundPhase) -> Records:
    profile, streak = timeline.profile, timeline.profile.final_zeros
    # Behind a layer that starts at zero, gradients are zero until updates have moved it.
    updates = timeline.steps[~timeline.had_outcome("accumulated")]
    lasted = len(updates) - np.searchsorted(updates, profile.zero_since)
    needed = MIN_STEPS if timeline.outline.ours or not timeline.is_long_enough else MIN_POINTS
    rest_share = (profile.zero_steps - streak) / np.maximum(1, profile.finite_steps - streak)
    unlikely: Records = rest_share**streak < CHANCE_OF_A_REST
    return unlikely & (np.minimum(streak, lasted) >= needed)
