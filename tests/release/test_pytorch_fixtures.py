"""Runs with probes, a replay, a cut and skips still open, whole. `record_pytorch.py` wrote them."""

import io
import json
import pickle
import struct
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
from tensorboard.compat.proto.event_pb2 import Event

import gradwatch as gw
from gradwatch.events.inspections import Cut, Probe, Replay
from gradwatch.events.manifest import Manifest, decode_document

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-1-probes"
RUNS = FOLDER / "pytorch"
NAMES = ("guarded", "large")
SPIKE_STEP, NAN_STEP, NAN_ROW = 8, 11, 5
TABLES = {
    "steps": lambda run: run.steps(),
    "raw": lambda run: run.stats(),
    "applied": lambda run: run.stats(at="applied"),
    "variables": lambda run: run.variables(),
    "rules": lambda run: run.rules(),
    "scalars": lambda run: run.scalars(),
    "activations": lambda run: run.activations(),
}


def finding_of(name, kind):
    (finding,) = (f for f in gw.diagnose(gw.open_run(RUNS / name)) if f.kind == kind)
    return finding


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", NAMES)
def test_each_table_holds_all_that_was_read_then(name, table):
    expected = pd.read_csv(FOLDER / "tables" / f"{name}-{table}.csv")
    found = pd.read_csv(io.StringIO(TABLES[table](gw.open_run(RUNS / name)).to_csv(index=False)))
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-9)


@pytest.mark.parametrize(("name", "head"), [("guarded", "head"), ("large", "wide")])
def test_norms_and_outputs_are_those_that_pytorch_measured(name, head):
    run, truth = gw.open_run(RUNS / name), json.loads((FOLDER / "truth.json").read_text())[name]
    np.testing.assert_allclose(run.stats()["norm"], truth["norm"], rtol=1e-5)
    probed = run.activations(head)
    assert probed["step"].tolist() == {"guarded": [0, 7, 15], "large": [0, 2]}[name]
    # The last probe of a loop runs the step again, after its update.
    probed = probed[:-1]
    expected = np.take(truth["output_rms"], probed["step"])
    np.testing.assert_allclose(probed["rms"], expected, rtol=1e-4)
    assert run.damage == []


def test_the_two_skips_are_told_apart_and_the_nan_has_its_origin():
    steps = gw.open_run(RUNS / "guarded").steps()
    assert steps.query("outcome == 'skipped'")["step"].tolist() == [SPIKE_STEP, NAN_STEP]
    assert finding_of("guarded", "skipped_spikes").step == SPIKE_STEP
    failure = finding_of("guarded", "non_finite")
    origin = failure.origin
    assert (failure.step, failure.layers[0]) == (NAN_STEP, "root")
    assert (origin.where, origin.layer, origin.op) == ("forward", "root", "sqrt")
    assert (origin.file, origin.rows) == ("record_pytorch.py", [NAN_ROW])
    assert origin.source == "return torch.sqrt(x + 9)"


def test_the_loops_own_clip_the_cut_and_the_estimate_are_there():
    run = gw.open_run(RUNS / "large")
    assert set(run.rules()["processor"]) == {"clip_grad_norm_"}
    np.testing.assert_allclose(run.steps()["applied_norm"], 0.5, rtol=1e-2)
    assert run.stats().query("estimated")["variable"].tolist() == ["wide.weight"]
    assert finding_of("large", "no_gradient").origin.op == "detach"


def records(path):
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        yield from Event.FromString(data[12 : 12 + length]).summary.value
        data = data[16 + length :]


def fields(value, path=()):
    """Each number or text in a JSON document, with the way to it."""
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {field for key, item in items for field in fields(item, (*path, key))}


@pytest.mark.parametrize("kind", [Manifest, Probe, Replay, Cut])
def test_no_field_of_a_document_is_passed_over(kind):
    """A field that was renamed would read as its default, in silence."""
    values = (value for path in RUNS.glob("*/events.*") for value in records(path))
    tag = f"gradwatch/{kind.__name__.lower()}"
    documents = [value.tensor.tensor_content for value in values if value.tag == tag]
    assert documents
    for data in documents:
        read = json.loads(msgspec.json.encode(decode_document(data, kind)))
        assert fields(read) >= fields(json.loads(zlib.decompress(data)))


def test_pickles_keep_their_fields():
    kept = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert repr(kept["processor"]) == repr(gw.SkipSpikes(20, 50, 3))
    assert isinstance(kept["finding"], gw.Finding)
    assert kept["finding"].origin == finding_of("guarded", "non_finite").origin
