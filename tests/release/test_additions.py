"""What the interface has gained since the release d51d9b2. Nothing here may go or change either."""

import importlib
import inspect
import json

import pandas as pd
import pytest

import gradwatch as gw
from gradwatch.checks import registry
from tests.release.test_interface import FINDING, RUNS, assert_accepts, command
from tests.release.test_pytorch_fixtures import NAN_STEP
from tests.release.test_pytorch_fixtures import RUNS as PYTORCH_RUNS

GUARDED = PYTORCH_RUNS / "guarded"
# Each signature is that of a lambda.
CALLBACK = lambda logdir, *, processors=(), detail_every=10, initial_step=None, verbose=True, probe_every=500, replay=True, save_batch=False, numbered=False, on_finding=None, stop_on=None, log_to=None: ...  # noqa: E501, E731  # fmt: skip
NAMES = {
    "gradwatch:GradWatch": CALLBACK,
    "gradwatch:watch": lambda logdir, optimizer, *, scaler=None, probe_every=500, replay=True, save_batch=False, numbered=False, on_finding=None, stop_on=None, log_to=None: ...,  # noqa: E501
    "gradwatch:NonFiniteGradientError": lambda message, step=-1, variables=(), epoch=None, batch=None, origin=None: ...,  # noqa: E501
    "gradwatch:Run.activations": lambda self, regex=".*", *, steps=None, superseded=False: ...,
    "gradwatch:SkipSpikes": lambda factor=10, window=100, max_consecutive=10: ...,
    "gradwatch:show": lambda logdir, *, tags=(), height=800, port=None: ...,
    "gradwatch:summarize": lambda root, *, tags=None: ...,
    "gradwatch.charts:rule_matrix": lambda run, regex=".*", *, steps=None: ...,
    "gradwatch.gradproc:SkipSpikes": lambda factor=10, window=100, max_consecutive=10: ...,
}  # fmt: skip
ORIGIN = "where layer op file line rows cause advice source overflowed"
ACTIVATIONS = (
    "step layer rms max_abs mean zero_fraction dead_fraction saturated_fraction finite max_logit "
    "attempt superseded"
)
SUMMARY = "run steps verdict first_finding message"
SETTINGS = "learning_rate batch_size parameters optimizer chain framework"
KINDS = (
    "non_finite loss_mismatch data_scale dead_units saturated loss_spike not_learning spike "
    "exploding vanishing dead no_gradient update_ratio always_clipped skipped_spikes clip_exceeded "
    "scale_cancelled unmatched_pattern shadowed_pattern loss_scale chain_changed damaged_file "
    "missing_steps overlapping_writers"
)
FLAGS = {"check": "--follow --idle-timeout --from-now", "export": "--table"}


@pytest.mark.parametrize("name", NAMES)
def test_every_name_takes_the_same_arguments(name):
    module, path = name.split(":")
    found, parts = importlib.import_module(module), path.split(".")
    assert parts[0] in found.__all__
    for part in parts:
        found = getattr(found, part)
    assert_accepts(found, NAMES[name])


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_each_trainer_has_the_same_callback(trainer, tmp_path):
    pytest.importorskip(trainer)
    callback = importlib.import_module(f"gradwatch.{trainer}").GradWatch
    assert_accepts(callback, CALLBACK)
    assert (callback(tmp_path).failed_batch, callback(tmp_path).stopped_by) == (None, None)


@pytest.mark.parametrize("framework", ["keras", "torch", "optax"])
def test_a_watcher_keeps_its_methods_and_attributes(framework, tmp_path):
    module = pytest.importorskip(framework)
    make, method = {
        "keras": (lambda: module.optimizers.SGD(), "wrap"),
        "torch": (lambda: module.optim.SGD(module.nn.Linear(1, 1).parameters()), "wrap"),
        "optax": (lambda: module.sgd(0.1), "jit"),
    }[framework]
    with gw.watch(tmp_path, make()) as watcher:
        assert callable(getattr(watcher, method)(lambda batch: batch))
        (only,) = inspect.signature(watcher.step).parameters.values()
    assert only.kind is only.VAR_KEYWORD
    assert (watcher.failed_batch, watcher.stopped_by) == (None, None)


def test_classes_keep_their_fields(tmp_path):
    assert list(inspect.signature(gw.Finding).parameters)[18:20] == ["layers", "origin"]
    assert list(inspect.signature(gw.Origin).parameters)[:10] == ORIGIN.split()
    assert gw.NonFiniteGradientError("It failed.").origin is None
    callback = gw.GradWatch(tmp_path)
    assert (callback.failed_batch, callback.stopped_by) == (None, None)


def test_every_kind_of_finding_keeps_its_name():
    assert set(registry.KINDS) >= set(KINDS.split())


def test_tables_keep_their_columns():
    assert set(gw.open_run(GUARDED).activations()) >= set(ACTIVATIONS.split())
    table = gw.summarize(RUNS.parents[1]).set_index("run", drop=False)
    assert list(table)[:5] == SUMMARY.split()
    assert set(table) >= {"loss", "output_rms", *SETTINGS.split()}
    assert table.loc["format-1-probes/pytorch/guarded", "verdict"] == "error"
    assert table.loc["release-d51d9b2/runs/mixed", "verdict"] == "ok"


@pytest.mark.parametrize("name", FLAGS)
def test_commands_keep_their_flags(name):
    assert set(command(name, "--help").stdout.split()) >= set(FLAGS[name].split())


def test_following_keeps_its_exit_codes_and_its_lines_of_json(tmp_path):
    follow = "--follow", "--idle-timeout", 0.01
    failed = command("check", GUARDED, *follow, "--json")
    first = json.loads(failed.stdout.splitlines()[0])
    assert (failed.exit_code, first["step"]) == (1, NAN_STEP)
    assert set(first) >= {"run", "path", "layers", *FINDING.split()}
    assert set(first["origin"]) >= set(ORIGIN.split())
    assert command("check", GUARDED, *follow, "--from-now").exit_code == 0
    assert command("check", tmp_path, *follow).exit_code == 2


@pytest.mark.parametrize("table", ["stats", "steps", "activations"])
def test_export_keeps_its_tables(table, tmp_path):
    assert command("export", GUARDED, "-o", tmp_path / "t.csv", "--table", table).exit_code == 0
    expected = getattr(gw.open_run(GUARDED), table)()
    found = pd.read_csv(tmp_path / "t.csv")
    assert (set(found), len(found)) == ({"run", *expected}, len(expected))
