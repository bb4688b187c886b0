"""A `ScaleGradient` that the optimizer undoes."""

import math
from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.rates import normalising_floor, own_rate
from gradwatch.checks.registry import Check
from gradwatch.checks.series import medians

# A scale is cancelled if less than this share of it, as a logarithm, reaches the update.
SURVIVING_SHARE = 0.5


@Check("scale_cancelled", SoundPhase, order=20)
def scale_cancelled(timeline: SoundPhase) -> Iterator[Finding]:
    optimizer, floor = timeline.phase.optimizer, normalising_floor(timeline)
    if optimizer is None or floor is None:
        return
    sizes = [math.sqrt(variable.size or 1) for variable in timeline.phase.variables]
    rms = dict(zip(timeline.names, medians(timeline.profile.sizes) / sizes, strict=True))
    for index, stage in enumerate(timeline.phase.chain):
        cancelled = []
        for rule in stage.rules if stage.kind == "ScaleGradient" else ():
            factor = abs(rule.factor or 1)
            gradients = np.array([rms[name] for name in rule.hits if rms.get(name, 0) > 0])
            if factor == 1 or not len(gradients):
                continue
            effect = np.median(factor * (gradients + floor) / (factor * gradients + floor))
            if np.log(effect) / np.log(factor) < SURVIVING_SHARE:
                cancelled.append((rule, float(effect)))
        if cancelled:
            rule, effect = cancelled[0]
            rows = ", ".join(f"({r.pattern!r}, {abs(r.factor or 1):g})" for r, _ in cancelled)
            yield timeline.finding(
                "warning",
                [name for rule, _ in cancelled for name in rule.hits],
                timeline.phase.first_step,
                f"{optimizer.name} divides each gradient by its own running size, which undoes "
                f"ScaleGradient: the factor {rule.factor:g} for {rule.pattern!r} multiplies the "
                f"update by about {effect:.2f}.",
                f"Scale the step itself, with {own_rate(timeline, rows)}.",
                {"pattern": rule.pattern, "factor": rule.factor or 1, "effective_factor": effect},
                stage=index,
            )
