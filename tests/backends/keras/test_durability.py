"""Crashes, full disks, and stock TensorBoard on the same folder."""

import json
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest

import gradwatch as gw
from tests.backends import models as m

MISHAPS = """
    import json, resource, signal, sys, time, warnings, keras, gradwatch as gw
    from tests.backends import models as m

    def fill_disk(epoch, logs):
        limit = 100 if epoch in (1, 2) else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    def taken():
        return int(model.optimizer.iterations.numpy())

    def report(batch, logs):
        print(json.dumps([taken(), time.time()]), flush=True)
        time.sleep(0.02)

    def train_for_ever(folder):
        model.optimizer.iterations.assign(0)
        reporter = keras.callbacks.LambdaCallback(on_train_batch_end=report)
        m.fit(model, gw.GradWatch(folder), reporter, rows=80_000)

    sys.dont_write_bytecode = True  # the limit would cut it short
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    root, model = sys.argv[1], m.single()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filler = keras.callbacks.LambdaCallback(on_epoch_begin=fill_disk)
        m.fit(model, gw.GradWatch(f"{root}/full"), filler, epochs=4)
    ours = [str(w.message) for w in caught if w.category is gw.GradWatchWarning]
    print(json.dumps([ours, taken()]), flush=True)
    sys.dont_write_bytecode = False
    try:
        train_for_ever(f"{root}/interrupted")
    except KeyboardInterrupt:
        print("interrupted", taken(), len(gw.open_run(f"{root}/interrupted").steps()), flush=True)
    train_for_ever(f"{root}/killed")
"""


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory):
    """One process fills its disk, is interrupted, and is then killed, each in a run of its own."""
    root = tmp_path_factory.mktemp("mishaps")
    process = m.python(
        MISHAPS, root, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )

    def lines(count):
        found = [process.stdout.readline() for _ in range(count)]
        assert all(found), process.stderr.read()[-4000:]
        return list(map(json.loads, found))

    try:
        full, *_ = lines(1 + 100)
        process.send_signal(signal.SIGINT)
        interrupted = next(line for line in process.stdout if "interrupted" in line).split()[-2:]
        return SimpleNamespace(root=root, full=full, interrupted=interrupted, killed=lines(200))
    finally:
        process.kill()
        process.communicate()


def test_after_kill_the_run_lacks_at_most_two_seconds(mishaps):
    run, lines = gw.open_run(mishaps.root / "killed"), mishaps.killed
    owed = max(count for count, when in lines if when < lines[-1][1] - 2)
    assert run.steps().step.tolist()[:owed] == list(range(owed))
    assert owed > 10


def test_ctrl_c_loses_no_step(mishaps):
    taken, recorded = map(int, mishaps.interrupted)
    assert taken == recorded >= 100


def test_a_full_disk_warns_once_and_recording_resumes(mishaps):
    (warning,), taken = mishaps.full
    assert "Training goes on" in warning
    assert taken == 48
    run = gw.open_run(mishaps.root / "full")
    assert run.steps().step.tolist() == [*range(12), *range(36, 48)]
    assert not run.damage


@pytest.fixture(scope="module")
def summarised(tmp_path_factory):
    """A run's folder, and the true gradients of its first kernel on the steps with summaries."""
    folder, model = tmp_path_factory.mktemp("summarised"), m.compiled(m.SpySGD(0.05))
    m.fit(
        model, gw.GradWatch(folder, processors=[gw.GlobalNormClip(1), gw.SummaryGradient(every=5)])
    )
    return folder, model.optimizer.saw(model.layers[0].kernel)[0][[0, 5, 10]]


@pytest.mark.parametrize("fast_loader", ["true", "false"])
def test_stock_tensorboard_draws_the_global_norm_and_the_summaries(summarised, fast_loader):
    folder, gradients = summarised
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Only the slow loader reads through TensorFlow, which takes long to import.
    code = "import sys; sys.modules['tensorflow'] = None\n" * (fast_loader == "true")
    code += "from tensorboard.main import run_main; run_main()"
    command = [sys.executable, "-c", code, f"--logdir={folder}", f"--port={port}"]
    server = subprocess.Popen([*command, "--host=127.0.0.1", f"--load_fast={fast_loader}"])

    def series(kind, tag, length):
        query = urllib.parse.urlencode({"run": ".", "tag": tag})
        url = f"http://127.0.0.1:{port}/data/plugin/{kind}/{kind}?{query}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            try:
                with direct.open(url) as response:
                    if len(points := json.load(response)) == length:
                        return [value for _, _, value in points]
            except OSError:
                assert server.poll() is None
            time.sleep(0.2)
        pytest.fail(f"TensorBoard never served {tag}")

    try:
        norms = series("scalars", "gradwatch/global_norm", 12)
        rms = series("scalars", "SummaryGradient/a/kernel/rms", 3)
        histograms = series("histograms", "SummaryGradient/a/kernel-grad", 3)
    finally:
        server.terminate()
        server.wait()
    np.testing.assert_allclose(norms, gw.open_run(folder).steps().global_norm, rtol=1e-6)
    np.testing.assert_allclose(rms, np.sqrt(np.mean(gradients**2, (1, 2))), rtol=1e-5)
    for buckets, gradient in zip(histograms, gradients, strict=True):
        counts, edges = np.histogram(gradient, 16)
        np.testing.assert_allclose(buckets, np.stack([edges[:-1], edges[1:], counts], 1), atol=1e-6)
