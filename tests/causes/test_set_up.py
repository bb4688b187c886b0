"""The mistakes of a first probe, on summaries of made-up batches. No framework is needed."""

import numpy as np
import pytest

from gradwatch.causes.set_up import mistakes
from gradwatch.events.inspections import Head, LayerOutput, Probe
from gradwatch.recording.measuring.summaries import summarise

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(32, 4))
LABELS = np.arange(32) % 4
ONE_HOT = np.eye(4)[LABELS]
BITS = (LOGITS > 0) * 1.0
ACTIVATIONS = {
    "linear": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "softmax": lambda z: np.exp(z) / np.exp(z).sum(1, keepdims=True),
}
MSE, BINARY, CLASSES = "mean_squared_error", "binary_crossentropy", "categorical_crossentropy"
SPARSE = f"sparse_{CLASSES}"


def probe(activation, loss, targets, from_logits=False, units=4, inputs=LOGITS):
    outputs = summarise(ACTIVATIONS[activation](LOGITS[:, :units]))
    rms = float(np.abs(inputs).mean())
    first = LayerOutput("first", "Dense", "relu", True, rms, 3 * rms, trainable=True)
    from_logits = from_logits if "entropy" in loss else None
    head = Head("head", activation, loss, from_logits, outputs, summarise(targets))
    return Probe(0, (summarise(inputs),), layers=(first,), heads=(head,))


@pytest.mark.parametrize(
    "sound",
    [
        probe("linear", MSE, 5 * LOGITS),
        probe("sigmoid", MSE, BITS),
        probe("tanh", MSE, np.tanh(LOGITS)),
        probe("relu", MSE, np.abs(LOGITS)),
        probe("softmax", CLASSES, ONE_HOT),
        probe("softmax", CLASSES, 0.9 * ONE_HOT + 0.025),
        probe("linear", CLASSES, ONE_HOT, from_logits=True),
        probe("softmax", SPARSE, LABELS),
        probe("sigmoid", BINARY, BITS),
        probe("sigmoid", BINARY, BITS[:, 0], units=1),
        probe("linear", BINARY, BITS, from_logits=True),
        probe("linear", "custom", LABELS),
    ],
)
def test_what_fits_is_left_alone(sound):
    assert mistakes(sound) == []


@pytest.mark.parametrize(
    ("faulty", "says"),
    [
        (probe("sigmoid", MSE, 5 + LOGITS), "cannot go above 1"),
        (probe("relu", MSE, LOGITS), "cannot go below 0"),
        (probe("softmax", MSE, BITS[:, :1], units=1), "always 1"),
        (probe("sigmoid", CLASSES, BITS[:, :1], units=1), "always 0"),
        (probe("softmax", BINARY, BITS), "exclude each other"),
        (probe("softmax", CLASSES, ONE_HOT, from_logits=True), "takes logits"),
        (probe("linear", SPARSE, LABELS), "takes probabilities"),
        (probe("softmax", SPARSE, LABELS + 1), "from 0 to 3"),
        (probe("sigmoid", BINARY, 255 * BITS), "Divide the targets by 255"),
        (probe("sigmoid", BINARY, 2 * BITS - 1), "(y + 1) / 2"),
        (probe("linear", MSE, LOGITS[:, :1]), "broadcasts"),
    ],
)
def test_a_head_that_does_not_fit_is_proven_wrong(faulty, says):
    [mistake] = mistakes(faulty)
    assert (mistake.kind, mistake.layers, mistake.is_proven) == ("loss_mismatch", ["head"], True)
    assert says in f"{mistake.message} {mistake.advice}"


@pytest.mark.parametrize(
    ("inputs", "targets", "says"),
    [
        (LOGITS * [1, 1, 4000, 1], LOGITS, "feature 2"),
        (RANDOM.integers(256, size=(32, 8, 8, 3)), LOGITS, "raw pixels"),
        (LOGITS / 1e4, LOGITS, "tiny"),
        (LOGITS, 2e5 + 1e4 * LOGITS, "targets are in raw units"),
    ],
)
def test_data_off_scale_is_only_suspected(inputs, targets, says):
    [mistake] = mistakes(probe("linear", MSE, targets, inputs=inputs))
    assert (mistake.kind, mistake.is_proven) == ("data_scale", False)
    assert says in mistake.message
