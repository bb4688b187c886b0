"""What a model's first weights do to the signal on its way forward."""

import itertools
import math
from collections.abc import Sequence

from gradwatch.causes.mistake import Mistake
from gradwatch.chain.dialects import Dialect
from gradwatch.chain.problems import figure, listing
from gradwatch.events.inspections import LayerOutput, Probe

# A layer's gain is about 1 under He's or Glorot's initialiser.
LARGE_GAIN, SMALL_GAIN = 2.8, 0.35
# By how much the signal must then have grown or faded.
GROWN, FADED = 30.0, 1e-3
HEAVY_DROPOUT = 0.85
_RECURRENT = ("RNN", "LSTM", "GRU")


def is_normalising(layer: LayerOutput) -> bool:
    return "Norm" in layer.kind


def bad_start(probe: Probe, dialect: Dialect) -> Mistake | None:
    mixing = [
        layer
        for layer in probe.layers
        if layer.weight_std is not None and (layer.fan_in or 0) > 1 and "Embed" not in layer.kind
    ]
    advice = f"Use {dialect.usual_weights}."
    return (
        _dropped(probe)
        or _all_alike(mixing, advice)
        or _too_large(mixing, probe, advice)
        or _fading(mixing, probe, advice)
    )


def unbounded_recurrence(probe: Probe) -> list[LayerOutput]:
    """The recurrent layers whose state can grow from each time step to the next."""
    return [
        layer
        for layer in probe.layers
        if any(word in layer.kind for word in _RECURRENT)
        and layer.activation in ("relu", "leaky_relu", "elu", "selu", "linear", "gelu", "silu")
    ]


def _gain(layer: LayerOutput) -> float:
    """A mean that is not 0 adds up over all inputs, once those are positive."""
    fan_in, mean, std = layer.fan_in or 1, layer.weight_mean or 0.0, layer.weight_std or 0.0
    of_the_mean = abs(mean) * fan_in / 2 if abs(mean) > std / 2 else 0.0
    return max(std * math.sqrt(fan_in), of_the_mean)


def _dropped(probe: Probe) -> Mistake | None:
    for before, layer in itertools.pairwise(probe.layers):
        given, left = (1 - (each.zero_fraction or 0.0) for each in (before, layer))
        if "Dropout" in layer.kind and left < (1 - HEAVY_DROPOUT) * given:
            return Mistake(
                "not_learning",
                [layer.layer],
                f"{layer.layer!r} drops {1 - left / given:.0%} of what it gets.",
                "Its rate is the share to drop, and not to keep. From 0.1 to 0.5 is usual.",
            )
    return None


def _all_alike(mixing: Sequence[LayerOutput], advice: str) -> Mistake | None:
    """A head or the ends of residual branches may start at zero, but not nearly every layer."""
    alike = [layer for layer in mixing if not layer.weight_std]
    if len(alike) < 2 or (len(alike) < len(mixing) - 1 and not alike[0].weight_mean):
        return None
    names, value = [layer.layer for layer in alike], alike[0].weight_mean or 0.0
    return Mistake(
        "not_learning" if value else "dead",
        names,
        f"All weights of {listing(names)} are initialised to {figure(value)}, so their units get "
        "the same gradient and never come to differ.",
        advice,
    )


def _too_large(mixing: Sequence[LayerOutput], probe: Probe, advice: str) -> Mistake | None:
    if not (large := [layer for layer in mixing if _gain(layer) > LARGE_GAIN]):
        return None
    lead, later = large[0], probe.layers[probe.layers.index(large[0]) :]
    largest = max(math.inf if not layer.finite else layer.rms or 0.0 for layer in later)
    stuck = max(layer.saturated_fraction or 0.0 for layer in later)
    squashed = [layer for layer in later[:-1] if layer.activation in ("tanh", "sigmoid")]
    if largest > GROWN:
        effect = f"activations grow to an RMS of {figure(largest, 2)}"
    elif stuck > 0.5 or len(squashed) >= len(large) / 2:
        effect = "the activations after them start on their flat ends"
    elif len(large) > 1:
        effect = f"each such layer amplifies the signal about {figure(_gain(lead), 2)} times"
    else:
        return None
    names, usual = [layer.layer for layer in large], 1 / math.sqrt(lead.fan_in or 1)
    return Mistake(
        "saturated" if squashed and largest <= GROWN else "exploding",
        names,
        f"The initial weights of {listing(names)} are too large, and {effect}. Those of "
        f"{lead.layer!r} have a mean of {figure(lead.weight_mean or 0, 2)} and a deviation of "
        f"{figure(lead.weight_std or 0, 2)}, where 0 and {figure(usual, 2)} are usual.",
        advice,
        evidence={"gain": _gain(lead)},
    )


def _fading(mixing: Sequence[LayerOutput], probe: Probe, advice: str) -> Mistake | None:
    """What counts is the part of the signal that differs between examples."""
    sizes = [(layer, (layer.rms or 0) * (layer.variation or 0)) for layer in mixing]
    sizes = [(layer, size) for layer, size in sizes if layer.weight_std and layer.finite]
    given = max((values.std or 0 for values in probe.inputs if not values.is_whole), default=0)
    if not sizes:
        return None
    start = min(given, 1.0) if given else sizes[0][1]
    if not 0 < sizes[-1][1] < FADED * start:
        return None
    fade = f"the signal fades from {figure(start, 2)} to {figure(sizes[-1][1], 2)}"
    frozen = [layer.layer for layer, _ in sizes if not layer.trainable]
    if len(frozen) > len(sizes) / 2:
        return Mistake(
            "vanishing",
            frozen,
            f"In the frozen layers {listing(frozen)}, {fade}, so what comes after them sees the "
            "same for every example.",
            "Their weights are probably random. Load pretrained ones, or unfreeze them.",
        )
    if len(small := [layer for layer, _ in sizes if _gain(layer) < SMALL_GAIN]) < len(sizes) / 2:
        return None
    names, usual = [layer.layer for layer in small], 1 / math.sqrt(small[0].fan_in or 1)
    return Mistake(
        "vanishing",
        names,
        f"The initial weights of {listing(names)} are too small, and {fade}. Those of "
        f"{names[0]!r} have a deviation of {figure(small[0].weight_std or 0, 2)}, where "
        f"{figure(usual, 2)} is usual.",
        advice,
        evidence={"gain": _gain(small[0])},
    )
