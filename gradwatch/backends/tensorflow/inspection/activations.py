"""Summarises one layer's output."""

import math

import keras
import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Nested
from gradwatch.backends.tensorflow.inspection.listening import LayerCall
from gradwatch.backends.tensorflow.names import backing
from gradwatch.events.inspections import LayerOutput
from gradwatch.recording.measuring.summaries import number

_BY_OP = {
    **{op: op.lower() for op in ("Relu", "Relu6", "Sigmoid", "Tanh", "Softmax", "Softplus", "Elu")},
    "LogSoftmax": "log_softmax",
    "Exp": "exponential",
    **dict.fromkeys(("BiasAdd", "MatMul", "BatchMatMulV2", "Einsum"), "linear"),
}
_ONLY_MOVE = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "EnsureShape"}
# The middle of each activation's range, and how far from that its slope is under 2% of its most.
_FLAT_BEYOND = {"tanh": (0.0, 0.99), "sigmoid": (0.5, 0.495), "hard_sigmoid": (0.5, 0.495)}
_WEIGHT_SAMPLE = 1 << 16
# Up to so many elements, NumPy has summarised them before TensorFlow has launched its ops.
_MOST_ON_HOST = 1 << 18


def producer(tensor: tf.Tensor) -> tf.Operation:
    """The op that last changed the values."""
    while tensor.op.type in _ONLY_MOVE:
        tensor = tensor.op.inputs[0]
    return tensor.op


def activation_of(output: tf.Tensor, layer: keras.Layer | None) -> str | None:
    if tf.is_symbolic_tensor(output) and (found := _BY_OP.get(producer(output).type)):
        return found
    if type(layer) in (keras.layers.ReLU, keras.layers.Softmax):
        return type(layer).__name__.lower()
    name = getattr(getattr(layer, "activation", None), "__name__", None)
    # An Activation("linear") or the like may only pass on what another has squashed.
    return None if name == "linear" and not getattr(layer, "weights", ()) else name


def summarise_layer(
    call: LayerCall, output: tf.Tensor, weights: dict[int, tf.Tensor], max_logit: float | None
) -> LayerOutput:
    """`weights` has values that stand in for variables, by the id of their handle."""
    layer, shape = call.layer, tuple(output.shape)
    activation = activation_of(call.output, layer)
    known = {"shape": shape, "max_logit": max_logit, **_own_weight(layer, weights)}
    size = math.prod(shape)
    values = tf.cast(output, tf.float32) if output.dtype.size < 4 else output
    xp = tf.experimental.numpy if size > _MOST_ON_HOST else np
    values = xp.asarray(values)
    if getattr(layer, "data_format", None) == "channels_first" and len(shape) > 2:
        values = xp.moveaxis(values, 1, -1)
    if not size or not xp.all(xp.isfinite(values)):
        return LayerOutput(call.path, type(layer).__name__, activation, not size, **known)

    def share(mask: Nested) -> float:
        return float(xp.mean(xp.asarray(mask, np.float32)))

    units = xp.reshape(values, [-1, values.shape[-1] if len(shape) > 1 else 1])
    highest = xp.max(xp.abs(units), 0)
    largest = float(xp.max(highest))
    scaled = xp.reshape(values / (largest or 1.0), [shape[0] if shape else 1, -1])
    square, by_place = float(xp.mean(xp.square(scaled))), xp.mean(scaled, 0)
    varying = float(xp.mean(xp.square(scaled - by_place)))
    saturated = 0.0
    if activation in _FLAT_BEYOND:
        middle, reach = _FLAT_BEYOND[activation]
        saturated = share(xp.min(xp.abs(units - middle), 0) > reach)
    return LayerOutput(
        call.path,
        type(layer).__name__,
        activation,
        True,
        rms=number(largest * math.sqrt(square)),
        max_abs=number(largest),
        mean=number(largest * float(xp.mean(by_place))),
        zero_fraction=number(share(units == 0)),
        dead_fraction=number(share(highest == 0)),
        saturated_fraction=number(saturated),
        variation=number(math.sqrt(varying / square)) if square and scaled.shape[0] > 1 else None,
        **known,
    )


def _own_weight(layer: keras.Layer, stand_ins: dict[int, tf.Tensor]) -> dict[str, Nested]:
    """A recurrent layer's weights are its cell's."""
    owner = getattr(layer, "cell", layer)
    below = {id(w) for sublayer in internals.sublayers(owner) for w in sublayer.weights}
    own = [
        w for w in owner.weights if id(w) not in below and "float" in w.dtype and math.prod(w.shape)
    ]
    if not own:
        return {}
    weight = max(own, key=lambda w: (len(w.shape), w is own[0]))
    variable, size = backing(weight), math.prod(weight.shape)
    found = {
        "trainable": any(w.trainable for w in own),
        "fan_in": size // (weight.shape or [1])[-1],
    }
    if isinstance(owner, keras.layers.Embedding) and size > _WEIGHT_SAMPLE:
        return found  # to read a table is to copy it
    values = stand_ins[key] if (key := id(variable.handle)) in stand_ins else variable.read_value()
    if size > _WEIGHT_SAMPLE:
        values = tf.slice(tf.reshape(values, [-1]), [0], [_WEIGHT_SAMPLE])
    sample = values.numpy().astype(float)
    with np.errstate(all="ignore"):
        return found | {"weight_mean": number(sample.mean()), "weight_std": number(sample.std())}
