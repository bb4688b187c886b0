"""`on_finding` and `stop_on` under Keras's `fit`, and in a TensorFlow loop."""

import copy

import keras
import numpy as np
import pytest
import tf_keras

import gradwatch as gw
from tests.backends import models as m
from tests.recording.findings import NAN, SPIKE, Listener, scripted


def after_batch(number, action, package=keras):
    """On that batch of the first epoch. Keras would run a `LambdaCallback` on another thread."""

    class After(package.callbacks.Callback):
        seen = 0

        def on_train_batch_end(self, batch, logs=None):
            self.seen += 1
            if self.seen == number + 1:
                action()

    return After()


def test_a_real_finding_reaches_a_stalled_fit_which_saves_and_stops(tmp_path, capsys):
    model, (x, y), heard = m.single(), m.data(), Listener()
    x[3 * 8 + 5, 0] = np.nan
    callback = gw.GradWatch(tmp_path / "run", on_finding=heard, stop_on="error")
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True)
    callbacks = [callback, saver, after_batch(5, heard.wait)]
    model.fit(m.dataset((x, y)), epochs=3, shuffle=False, callbacks=callbacks)

    assert gw.open_run(tmp_path / "run").steps().step.tolist() == list(range(7))
    assert [path.name for path in tmp_path.glob("*.h5")] == ["1.weights.h5"]
    assert heard == [callback.stopped_by]
    assert (heard[0].kind, heard[0].step) == ("non_finite", 3)
    ours = [line for line in capsys.readouterr().out.split("\n") if "gradwatch:" in line]
    assert all(line.startswith("gradwatch:") and "━" not in line for line in ours)
    assert sum("step 3" in line for line in ours) == 2  # what happened, and why it stops
    assert "stopping after step 6, for the error 'non_finite'" in ours[1]
    assert copy.deepcopy(gw.GradWatch(tmp_path, stop_on="error")).stopped_by is None


def test_a_finding_during_validation_spares_the_next_epoch_and_a_second_fit_is_fresh(tmp_path):
    model, callback = m.single(), gw.GradWatch(tmp_path, stop_on="warning", verbose=False)
    with scripted() as checks:
        finds = keras.callbacks.LambdaCallback()
        finds.on_test_begin = lambda logs: checks.tell(SPIKE)
        m.fit(model, callback, finds, epochs=3, rows=16, validation_data=m.data(8))
        assert (callback.stopped_by, int(model.optimizer.iterations)) == (SPIKE, 2)
    with scripted() as checks:
        checks.at_the_end = [NAN]
        m.fit(model, callback, epochs=2, rows=16)
    assert (callback.stopped_by, int(model.optimizer.iterations)) == (None, 6)
    assert checks.followed == {tmp_path: 2}


def test_the_checks_outlast_a_compile_in_the_middle_of_a_numbered_fit(tmp_path):
    model = m.single()
    options = {"probe_every": None, "replay": False, "verbose": False}
    callback = gw.GradWatch(tmp_path, stop_on="warning", numbered=True, **options)
    with scripted() as checks:
        recompile = after_batch(1, lambda: model.compile("sgd", "mse"))
        m.fit(model, callback, recompile, after_batch(4, lambda: checks.tell(SPIKE)))
    assert (checks.started, checks.ends) == (1, ["finish", "close"])
    assert checks.followed == {tmp_path / "0": 0}
    assert callback.stopped_by == SPIKE
    assert gw.open_run(tmp_path / "0").steps().phase.tolist() == [0, 0, 1, 1, 1, 1]


def test_the_last_findings_come_before_a_check_s_error_leaves_fit(tmp_path):
    heard, (x, y) = [], m.data(16)
    options = {"probe_every": None, "replay": False, "verbose": False}
    callback = gw.GradWatch(
        tmp_path, processors=[gw.CheckGradient()], on_finding=heard.append, **options
    )
    with scripted() as checks:
        checks.at_the_end = [NAN]
        with pytest.raises(gw.NonFiniteGradientError):
            m.fit(m.single(), callback, xy=(x * np.nan, y))
    assert (heard, callback.stopped_by) == ([NAN], None)


def test_tf_keras_stops(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((6,)), tf_keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse")
    callback = gw.GradWatch(tmp_path, stop_on="warning", probe_every=None, replay=False)
    with scripted() as checks:
        m.fit(model, callback, after_batch(2, lambda: checks.tell(SPIKE), tf_keras), epochs=2)
    assert (callback.stopped_by, int(model.optimizer.iterations)) == (SPIKE, 4)


def test_a_loop_that_only_wraps_its_step_leaves_the_block(tmp_path):
    model = m.single()
    options = {"stop_on": "warning", "probe_every": None, "replay": False}
    with scripted() as checks, gw.watch(tmp_path, model.optimizer, **options) as watcher:
        step = watcher.wrap(m.make_step(model, model.optimizer))
        for number, batch in enumerate(m.batches(9)):
            step(*batch)
            if number == 2:
                checks.tell(SPIKE)
    assert (watcher.stopped_by, len(gw.open_run(tmp_path).steps())) == (SPIKE, 3)
