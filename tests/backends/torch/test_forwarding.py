"""`log_to`, against the real `wandb` offline and a real MLflow store."""

import json
import threading

import lightning
import numpy as np
import pytest
import torch

import gradwatch as gw
import gradwatch.lightning
import gradwatch.transformers
from gradwatch.recording.reacting.forwarding import backlog, forwarder, trackers
from tests.backends.torch import loops as m
from tests.backends.torch.test_trainers import Module, fit, gpt2
from tests.recording import fake
from tests.recording.findings import SPIKE, scripted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")
NORM, QUIET = "gradwatch/global_norm", {"probe_every": None, "replay": False, "verbose": False}


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    monkeypatch.setattr(forwarder, "_SECONDS_AT_THE_END", 120)  # the machine may be busy
    with scripted() as checks:
        yield checks


def train(folder, log_to, steps=12, after=lambda step: None):
    """Gives each step's true norm before the clip of 20, and its worst update ratio."""
    model, truth = m.mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gw.apply_grad_processors(optimizer, [gw.GlobalNormClip(20)])
    with gw.watch(folder, optimizer, log_to=log_to, detail_every=2, verbose=False) as watcher:
        for step, batch in enumerate(m.batches(steps)):
            old = [m.as_numpy(p) for p in model.parameters()]
            (raw,), _ = m.train(model, optimizer, [batch], watcher)
            pairs = zip(old, map(m.as_numpy, model.parameters()), strict=True)
            ratio = max(np.linalg.norm(new - was) / np.linalg.norm(was) for was, new in pairs)
            truth.append((np.linalg.norm(list(raw.values())), ratio))
            after(step)
    return np.array(truth).T


def test_a_function_gets_true_plain_floats_at_their_true_steps(tmp_path, checks):
    calls, checks.at_the_end = [], [SPIKE]
    norms, ratios = train(tmp_path, lambda metrics, step: calls.append((step, metrics)))
    assert {type(x) for step, metrics in calls for x in (step, *metrics.values())} == {int, float}
    calls.remove((1, {"gradwatch/findings/spike": 1.0}))
    assert [step for step, _ in calls] == list(range(12))
    assert 0 < (norms > 20).mean() < 1
    for step, metrics in calls:
        expected = {
            NORM: norms[step],
            "gradwatch/applied_norm": min(norms[step], 20),
            "gradwatch/clipped_share": np.mean(norms[: step + 1] > 20),
        } | ({} if step % 2 else {"gradwatch/update_ratio": ratios[step]})
        assert metrics == pytest.approx(expected, rel=1e-3)


def test_a_hung_tracker_holds_nothing_up_and_later_gets_the_largest(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers._Function, "seconds_between_sendings", 0.01)
    monkeypatch.setattr(backlog, "_MOST_ROWS", 100)
    monkeypatch.setattr(backlog, "_WINDOWS_WHEN_FULL", 8)
    sent, let_go = {}, threading.Event()
    norms = np.random.default_rng(0).uniform(size=3000)
    norms[[700, 1900, 1901]] = 50, np.nan, 70

    def log_to(metrics, step):
        let_go.wait()
        sent[step] = metrics[NORM]

    with fake.watching(tmp_path, fake.Fake(room=64), log_to=log_to, verbose=False) as session:
        for norm in norms:
            session.step(norm, 0)
            assert len(session.reactions._forwarder._backlog) <= 200
        let_go.set()
    assert list(sent) == sorted(sent)
    assert {700, 1900, 1901} < set(sent)
    np.testing.assert_allclose(list(sent.values()), norms[list(sent)])


def test_a_slow_function_is_sent_less_and_still_the_largest(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "_SECONDS_FOR_A_SENDING", 1e-9)  # by which any function is slow
    monkeypatch.setattr(trackers._Function, "seconds_between_sendings", 1e3)
    sent = []
    with fake.watching(tmp_path, fake.Fake(), log_to=lambda m, step: sent.append(step)) as session:
        for step in range(30):
            session.step(9 if step == 20 else 1, 0)
    assert sent == [0, 1, 20]


@pytest.mark.parametrize(("fault", "words"), [("hangs", "did not wait"), ("fails", "not send")])
def test_a_broken_tracker_warns_once_and_costs_no_step(tmp_path, monkeypatch, fault, words):
    let_go = threading.Event()
    if fault == "hangs":
        monkeypatch.setattr(forwarder, "_SECONDS_AT_THE_END", 0.01)
    with pytest.warns(gw.GradWatchWarning, match=words) as caught:
        train(tmp_path, lambda metrics, step: let_go.wait() if fault == "hangs" else 1 / 0)
    let_go.set()
    assert (len(caught), len(gw.open_run(tmp_path).steps())) == (1, 12)


def test_a_second_watcher_sends_under_its_folder_s_name(tmp_path):
    keys = set()
    options = {"log_to": lambda metrics, step: keys.update(metrics)}
    with fake.watching(tmp_path / "generator", fake.Fake(), **options) as session:
        session.step()
        fake.train(tmp_path / "critic", fake.Fake(), 1, **options)
    assert keys > {NORM, "gradwatch/critic/global_norm"}


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        off = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
        for name, value in (off | {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}).items():
            patch.setenv(f"WANDB_{name}", value)
        import wandb

        yield wandb
        wandb.teardown()


def finished(run):
    """The rows in an offline run's file, each metric's axis, and the summary."""
    from wandb.proto.wandb_internal_pb2 import Record

    path = run.settings.sync_file
    run.finish()
    records = [Record.FromString(data) for data in leveldb_records(path)]

    def as_dict(items):
        return {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}

    rows = [as_dict(r.history.item) for r in records if r.HasField("history")]
    axes = {r.metric.name: r.metric.step_metric for r in records if r.HasField("metric")}
    return rows, axes, as_dict(item for r in records for item in r.summary.update)


def leveldb_records(path):
    """After 7 bytes of W&B's own, blocks of 32 KiB hold pieces: checksum, length, kind, data."""
    with open(path, "rb") as file:  # noqa: PTH123
        data, at, whole = file.read(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield whole
            whole = b""


@pytest.mark.parametrize("user", ["by epoch", "with no step", "never"])
def test_wandb_keeps_the_user_s_steps_and_has_ours_on_an_axis(tmp_path, wandb, checks, user):
    run, checks.at_the_end = wandb.init(), [SPIKE]

    def log(epoch):
        if user != "never":
            run.log({"epoch": epoch}, step=epoch if user == "by epoch" else None)

    # One training after another, so that points are sent between the user's rows, for certain.
    with fake.watching(tmp_path, trainee := fake.Fake(), log_to="wandb") as session:
        session.step(0, 100)
    for epoch in range(3):
        log(epoch)
        with fake.watching(tmp_path, trainee, log_to="wandb") as session:
            for _ in range(4):
                session.step(0, 100 - trainee.count)
    log(3)
    rows, axes, summary = finished(run)
    theirs = [(row["_step"], row["epoch"]) for row in rows if "epoch" in row]
    assert theirs == ([] if user == "never" else [(n, n) for n in range(4)])
    ours = [(row[axes[NORM]], row[NORM]) for row in rows if NORM in row]
    assert ours == sorted({(step, 100 - step) for step, _ in ours} | {(0, 100), (12, 88)})
    assert {row[axes[NORM]] for row in rows if "gradwatch/findings/spike" in row} == {SPIKE.step}
    assert summary["gradwatch/findings/spike_message"] == "The norm leapt. Clip it."


def test_a_program_that_never_logs_to_wandb_is_told_why_it_shows_nothing(
    tmp_path, wandb, monkeypatch
):
    monkeypatch.setattr(trackers, "_SECONDS_FOR_A_FIRST_ROW", 0)
    with wandb.init(), pytest.warns(gw.GradWatchWarning, match=r"wandb.log\({}\)"):
        fake.train(tmp_path, fake.Fake(), 2, log_to="wandb")


def test_lightning_s_wandb_logger_is_found(tmp_path, wandb):
    logger = lightning.pytorch.loggers.WandbLogger(save_dir=tmp_path)
    callback = gradwatch.lightning.GradWatch(tmp_path / "run", log_to="wandb", **QUIET)
    fit(module := Module(), tmp_path, callback, logger=logger, batches=2, log_every_n_steps=1)
    rows, axes, _ = finished(logger.experiment)
    ours = {row[axes[NORM]]: row[NORM] for row in rows if NORM in row}
    assert max(ours.values()) == pytest.approx(max(module.norms), rel=1e-5)
    assert ours == pytest.approx({step: module.norms[step] for step in ours}, rel=1e-5)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/store.db")
        import mlflow

        yield mlflow
        mlflow.set_tracking_uri(None)


def in_mlflow(mlflow, run_id, key=NORM):
    return {p.step: p.value for p in mlflow.MlflowClient().get_metric_history(run_id, key)}


def test_mlflow_gets_the_run_that_the_training_thread_starts_late(tmp_path, mlflow, checks):
    checks.at_the_end, before = [SPIKE], len(mlflow.search_runs(output_format="list"))
    norms, _ = train(tmp_path, "mlflow", after=lambda step: step == 3 and mlflow.start_run())
    run_id = mlflow.active_run().info.run_id
    mlflow.end_run()
    assert in_mlflow(mlflow, run_id) == pytest.approx(dict(enumerate(norms)), rel=1e-5)
    assert in_mlflow(mlflow, run_id, "gradwatch/findings/spike") == {1: 1}
    assert SPIKE.message in mlflow.get_run(run_id).data.tags["gradwatch/findings/spike_message"]
    assert len(mlflow.search_runs(output_format="list")) == before + 1


def test_the_trainers_own_mlflow_runs_are_found(tmp_path, mlflow):
    logger = lightning.pytorch.loggers.MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())
    callback = gradwatch.lightning.GradWatch(tmp_path / "a", log_to="mlflow", **QUIET)
    fit(module := Module(), tmp_path, callback, logger=logger, batches=2)
    expected = dict(enumerate(module.norms))
    assert in_mlflow(mlflow, logger.run_id) == pytest.approx(expected, rel=1e-5)

    callback = gradwatch.transformers.GradWatch(tmp_path / "b", log_to="mlflow", **QUIET)
    gpt2(tmp_path, callback, report_to="mlflow", max_steps=2).train()
    run_id = mlflow.last_active_run().info.run_id
    theirs = {step - 1: norm for step, norm in in_mlflow(mlflow, run_id, "grad_norm").items()}
    assert in_mlflow(mlflow, run_id) == pytest.approx(theirs, rel=1e-5)
    assert len(theirs) == 2


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_with_no_run_none_is_started_and_the_user_is_told(tmp_path, request, name):
    package = request.getfixturevalue(name)
    with pytest.warns(gw.GradWatchWarning, match=f"found no run.* call {name}"):
        fake.train(tmp_path, fake.Fake(), 2, log_to=name)
    assert (package.run if name == "wandb" else package.active_run()) is None
