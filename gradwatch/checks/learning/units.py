"""Layers whose units are stuck: at zero, on the flat ends of an activation, or in attention."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gradwatch.causes.finding import Finding, Severity
from gradwatch.chain.problems import figure
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.registry import Check
from gradwatch.checks.wording import counted, percent
from gradwatch.events.inspections import LayerOutput, Probe

# Shares of a layer's units. A model that learns well can spare most, unless it never had them.
MOST, BORN_STUCK, NEARLY_ALL = 0.6, 0.75, 0.9
# Attention logits: a healthy model's stay under about 50.
LARGE_LOGIT, RUNAWAY_LOGIT = 100.0, 500.0
# On fewer rows, a live unit may be silent by chance.
_MIN_ROWS = 16


class Stuck(NamedTuple):
    """A layer on the last probe, and the first probe from which it has been so."""

    layer: LayerOutput
    value: float
    since: Probe
    # Its value on the phase's first probe.
    at_first: float

    @property
    def owner(self) -> str:
        """The layer whose weights make these units, as a Dense does for the ReLU after it."""
        names = [layer.layer for layer in self.since.layers]
        earlier = reversed(self.since.layers[: names.index(self.layer.layer) + 1])
        return next((f.layer for f in earlier if (f.fan_in or 0) > 1), self.layer.layer)


def dead_layers(timeline: SoundPhase) -> list[Stuck]:
    def dead(layer: LayerOutput) -> float | None:
        return layer.dead_fraction if layer.activation in ("relu", "relu6") else None

    return _stuck(timeline, dead, MOST)


def saturated_layers(timeline: SoundPhase) -> list[Stuck]:
    """A head that is sure of every example is no fault in itself."""
    heads = {head.layer for probe in timeline.probes for head in probe.heads}
    spared = set() if timeline.standing.is_stalled else heads
    return _stuck(timeline, lambda f: None if f.layer in spared else f.saturated_fraction, MOST)


def sharp_attention(timeline: SoundPhase) -> list[Stuck]:
    """Some pretrained models have huge logits from the start, and work."""
    found = _stuck(timeline, lambda layer: layer.max_logit, LARGE_LOGIT, rows=1)
    return [s for s in found if s.at_first < s.value / 3 or timeline.standing.is_stalled]


def _stuck(
    timeline: SoundPhase,
    measure: Callable[[LayerOutput], float | None],
    limit: float,
    rows: int = _MIN_ROWS,
) -> list[Stuck]:
    """Worst first, and among equals the nearest to the input."""
    history: dict[str, list[tuple[Probe, LayerOutput, float]]] = {}
    for probe in timeline.probes:
        for layer in probe.layers:
            if (value := measure(layer)) is not None and math.prod(layer.shape[:-1]) >= rows:
                history.setdefault(layer.layer, []).append((probe, layer, value))
    found = []
    for seen in history.values():
        probes, layers, values = zip(*seen, strict=True)
        if values[-1] >= limit:
            start = max((i + 1 for i, value in enumerate(values) if value < limit), default=0)
            found.append(Stuck(layers[-1], values[-1], probes[start], values[0]))
    return sorted(found, key=lambda stuck: -round(stuck.value, 1))


def is_grave(timeline: SoundPhase, stuck: Stuck) -> bool:
    standing = timeline.standing
    is_wasted = stuck.value >= NEARLY_ALL and not standing.is_well
    return standing.is_poor or is_wasted or min(stuck.at_first, stuck.value) >= BORN_STUCK


@Check(
    "dead_units",
    SoundPhase,
    order=72,
    follows=("update_ratio", "exploding", "spike", "loss_spike"),
    leads_to=("dead", "vanishing"),
)
def dead_units(timeline: SoundPhase) -> Iterator[Finding]:
    if not (found := dead_layers(timeline)):
        return
    lead = found[0]
    if any(head.layer == lead.layer.layer for head in lead.since.heads):
        advice = "A ReLU on the output never recovers from 0. Remove it, or use softplus."
    elif lead.at_first >= MOST:
        advice = (
            "They were dead before the first update. Look at the initialiser of the bias and the "
            f"{timeline.dialect.weight} before them, and at inputs that all have one sign."
        )
    else:
        advice = f"Training killed them. Lower the learning rate, or use {timeline.dialect.leaky}."
    fault = "are dead: they give 0 on every row of the batch"
    yield _report(timeline, found, fault, advice)


@Check(
    "saturated",
    SoundPhase,
    order=74,
    follows=("update_ratio", "spike", "loss_spike"),
    leads_to=("dead", "vanishing"),
)
def saturated(timeline: SoundPhase) -> Iterator[Finding]:
    if found := sharp_attention(timeline):
        lead = found[0]
        did_harm = lead.value > RUNAWAY_LOGIT or not timeline.standing.is_well
        yield _finding(
            timeline,
            "warning" if did_harm else "info",
            found,
            f"The attention logits of {lead.layer.layer!r} reach {figure(lead.value, 2)}, so each "
            "position attends to one other, and next to no gradient passes.",
            "Divide the logits by the root of the key's size, and normalise what goes into them."
            if lead.at_first > LARGE_LOGIT
            else "Lower the learning rate and warm it up, or normalise the queries and keys.",
            "max_logit",
        )
    elif found := saturated_layers(timeline):
        lead = found[0]
        if lead.at_first >= MOST:
            advice = "They started so. Look at the initialisers, and at the scale of the inputs."
        else:
            advice = "Training drove them there. Lower the learning rate, or add normalisation."
        fault = f"are on the flat ends of {lead.layer.activation} on every row of the batch"
        yield _report(timeline, found, fault, advice)


def _report(timeline: SoundPhase, found: list[Stuck], fault: str, advice: str) -> Finding:
    lead = found[0]
    first = f" On the first step, {percent(lead.at_first)} were." * (lead.at_first < MOST)
    others = f" So are most of those of {counted(len(found) - 1, 'other layer')}." * bool(found[1:])
    name = repr(lead.layer.layer) + f", after {lead.owner!r}," * (lead.owner != lead.layer.layer)
    message = f"{percent(lead.value)} of the units of {name} {fault}.{first}{others}"
    severity: Severity = "warning" if is_grave(timeline, lead) else "info"
    return _finding(timeline, severity, found, message, advice, "share")


def _finding(
    timeline: SoundPhase,
    severity: Severity,
    found: list[Stuck],
    message: str,
    advice: str,
    measure: str,
) -> Finding:
    lead = found[0]
    layers = [*dict.fromkeys(n for stuck in found for n in (stuck.layer.layer, stuck.owner))]
    # Probes are rare, but gradients that stopped may tell when it began.
    earlier = [probe.step for probe in timeline.probes if probe.step < lead.since.step]
    stopped = timeline.profile.zero_since[timeline.profile.zero_since > max(earlier, default=-1)]
    step = int(np.min(stopped, initial=lead.since.step))
    vaguely = earlier and step == lead.since.step and step > earlier[-1] + 1
    when = {"when": f"between steps {earlier[-1]:,} and {step:,}"} if vaguely else {}
    return timeline.finding(
        severity,
        timeline.variables_of(layers),
        step,
        message + timeline.progress.sentence(),
        advice,
        {measure: lead.value, **when, **timeline.progress.evidence()},
        layers=layers,
    )
