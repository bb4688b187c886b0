"""Inputs or targets on a scale far from 1."""

from gradwatch.causes.mistake import Mistake
from gradwatch.causes.signal import is_normalising
from gradwatch.chain.dialects import Dialect
from gradwatch.chain.problems import figure
from gradwatch.events.inspections import Head, LayerOutput, Probe, Values

# For the RMS of the largest feature.
LARGE_INPUTS, SMALL_INPUTS = 25.0, 1e-2
# For the RMS of a regression's targets, and for their deviation.
LARGE_TARGETS, SMALL_TARGETS = 100.0, 2e-3


def off_scale(probe: Probe, dialect: Dialect) -> Mistake | None:
    found = [
        *(_of_inputs(values, probe, dialect) for values in probe.inputs),
        *map(_of_targets, probe.heads),
    ]
    wrong = [mistake for mistake in found if mistake]
    if len(wrong) < 2:
        return next(iter(wrong), None)
    first, last = wrong[0], wrong[-1]
    return Mistake(
        "data_scale",
        first.layers,
        f"{first.message} {last.message}",
        " ".join(dict.fromkeys([first.advice, last.advice])),
        evidence=last.evidence | first.evidence,
    )


def _of_inputs(inputs: Values, probe: Probe, dialect: Dialect) -> Mistake | None:
    rms, layers = inputs.greatest_rms, probe.layers
    are_ids = inputs.is_whole and any("Embed" in layer.kind for layer in layers)
    first = next((i for i, layer in enumerate(layers) if layer.trainable is not None), None)
    if not rms or SMALL_INPUTS < rms < LARGE_INPUTS or are_ids or first is None:
        return None
    if any(_tames(layer, rms) for layer in layers[: first + 1]):
        return None
    span = f"go from {figure(inputs.low or 0)} to {figure(inputs.high or 0)}"
    advice = f"Standardise each feature{dialect.standardise}."
    if rms < SMALL_INPUTS:
        message = f"The inputs are tiny: they {span}."
        advice = f"See that they are not scaled twice. {advice}"
    elif len(inputs.shape) > 2 and (inputs.low or 0) >= 0 and 200 < (inputs.high or 0) <= 255:
        message = f"The inputs are raw pixels, which {span}."
        advice = f"Divide them by 255{dialect.rescale}."
    else:
        message = (
            f"The inputs are in raw units: they {span}, and feature {inputs.largest_feature} has "
            f"an RMS of {figure(rms)}."
        )
    return Mistake(
        "data_scale", [layers[first].layer], message, advice, evidence={"input_rms": rms}
    )


def _tames(layer: LayerOutput, rms: float) -> bool:
    """Whether the scale is gone after this layer, perhaps by an op that is no layer of its own."""
    if is_normalising(layer):
        return True
    if not layer.finite or layer.max_abs is None or "RNN" in layer.kind:
        return False
    if layer.activation in ("tanh", "sigmoid"):
        return layer.max_abs < 0.99 and rms > 1 and layer.kind not in ("LSTM", "GRU")
    gain = (layer.weight_std or 1) if layer.trainable is not None else 1
    return layer.max_abs < rms * min(1, gain) / 10 if rms > 1 else layer.max_abs > 100 * rms


def _of_targets(head: Head) -> Mistake | None:
    targets = head.targets
    if head.loss.endswith("crossentropy") or targets.greatest_rms is None or targets.std is None:
        return None
    if head.loss == "custom" and targets.shape[1:] != head.outputs.shape[1:] and targets.is_whole:
        return None  # class numbers
    is_large = targets.greatest_rms > max(LARGE_TARGETS, 10 * abs(head.outputs.mean or 0))
    if not (is_large or targets.std < SMALL_TARGETS):
        return None
    return Mistake(
        "data_scale",
        [head.layer] if head.layer else [],
        f"The targets are {'in raw units' if is_large else 'tiny'}: their mean is "
        f"{figure(targets.mean or 0)} and their deviation {figure(targets.std)}.",
        "Standardise the targets, and undo that on the predictions.",
        evidence={"target_rms": targets.greatest_rms},
    )
