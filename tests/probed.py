"""Runs with made-up probes and replays, for the pages and the report."""

from dataclasses import replace

import numpy as np

from gradwatch.events.inspections import Head, LayerOutput, Origin, Probe, Replay
from gradwatch.recording.measuring.summaries import summarise
from tests.synthetic import Attempt, steady

STEPS = 300
STUCK, FALLING = np.full(STEPS, 1.0), np.geomspace(1, 0.01, STEPS)
SOURCE = 'x = log(x) if a<b else "<img src=x> **b** `c` $d$"'
BORN = Origin(
    "forward",
    "gain",
    "Log",
    "/home/me/model.py",
    41,
    [5, 9],
    "log of a negative number",
    "",
    SOURCE,
)
_BATCH = np.random.default_rng(0).normal(size=(32, 4))


def probe(step, inputs=1.0, head="linear", **middle):
    """A healthy regression. `inputs` scales those, and `middle` changes the layer `dense_1`."""
    dense = LayerOutput("", "Dense", "relu", True, 1.0, 4.0 * inputs, 0.3, 0.5, 0.1, shape=(32, 4))
    dense = replace(dense, trainable=True, fan_in=4, weight_std=0.5, variation=0.9)
    layers = (
        replace(dense, layer="dense_0"),
        LayerOutput("gain", "Gain", None, True, 1.0, 4.0, 0.3, 0.0, shape=(32, 4)),
        replace(dense, layer="dense_1", **middle),
        replace(dense, layer="dense_2", activation=head, dead_fraction=None, variation=0.1),
    )
    outputs = summarise(_BATCH / 9 if head == "linear" else 1 / (1 + np.exp(-_BATCH)))
    fit = Head("dense_2", head, "mean_squared_error", None, outputs, summarise(_BATCH), 1.0, 1.0)
    return Probe(step, (summarise(inputs * _BATCH),), layers=layers, heads=(fit,))


def write_probed(folder, *documents, norms=None, loss=STUCK, **options):
    norms = steady(STEPS, 6) if norms is None else norms
    attempt = Attempt(folder).phase(norms, loss=loss, **options)
    for document in documents:
        attempt.writer.add_inspection(document)
    attempt.writer.flush()
    return attempt.path


def write_forward_nan(folder, in_gradients=True):
    """On step 150, in a layer that has no weights."""
    norms, loss = steady(STEPS, 6), FALLING.copy()
    loss[150], norms[150] = np.nan, np.nan if in_gradients else 1
    return write_probed(folder, probe(0), Replay(150, BORN), norms=norms, loss=loss)
