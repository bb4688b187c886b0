"""Trains under a strategy, in a process of its own: devices must be set up before any op runs."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import gradwatch as gw
from tests.backends import models as m
from tests.recording.findings import SPIKE, scripted


def clipping():
    scales = gw.ScaleGradient([(".*/bias", 2), ("b/kernel", 0)], verbose=False)
    return [gw.CheckGradient("skip"), scales, gw.GlobalNormClip(0.5), gw.SummaryGradient()]


def clamped(optimizer):
    return gw.VariableAssignmentOptimizer(optimizer, lambda v: tf.clip_by_value(v, -0.5, 0.5))


SGD = keras.optimizers.SGD
# Each gives an optimizer and a chain. Under every one, two replicas must match one device.
CASES = {
    "observed": lambda: (SGD(0.1), []),
    "chain": lambda: (SGD(0.1, momentum=0.9), clipping()),
    "chain and own clip": lambda: (
        SGD(0.1, global_clipnorm=0.2),
        [gw.SkipSpikes(), gw.NormClip(0.3)],
    ),
    "rates": lambda: (keras.optimizers.AdamW(0.01, 0.5), [gw.ScaleUpdate(("a/.*", 0.1))]),
    "wrappers": lambda: (clamped(gw.AccumGradOptimizer(SGD(0.1), 3)), []),
    "loss scale": lambda: (keras.optimizers.LossScaleOptimizer(SGD(0.1)), clipping()),
}


def spoiled_data(case):
    """A short last batch, and a NaN or a spike that only the second replica sees."""
    x, y = m.data(92)
    if case in ("chain", "loss scale"):
        y[23] = np.nan
    if case == "chain and own clip":
        y[71] = 1e4
    return x, y


def fit(case, folder, **options):
    optimizer, chain = CASES[case]()
    model = m.compiled(optimizer)
    callback = gw.GradWatch(folder, processors=chain, verbose=False, **options)
    m.fit(model, callback, xy=spoiled_data(case))
    return model


def mirrored(root):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        for case in CASES:
            np.savez(root / f"{case}.npz", *fit(case, root / case).get_weights())
        for name, callbacks in {"plain": [], "own clip": [gw.GradWatch(root / "own clip")]}.items():
            model = m.compiled(SGD(1.0, global_clipnorm=0.01))
            m.fit(model, *callbacks, rows=8)
            np.savez(root / f"{name}.npz", *model.get_weights())
        try:
            gw.watch(root, SGD(gradient_accumulation_steps=2))
        except NotImplementedError as error:
            print(error)


def loop(strategy, folder, poisoned=None, stop_on=None):
    """It takes 32 steps. With `stop_on`, that is because the chief finds something on step 5."""
    with strategy.scope():
        model = m.mlp()
        optimizer = gw.apply_grad_processors(SGD(0.1), [gw.CheckGradient(), gw.GlobalNormClip(0.5)])

    def on_replica(x, y):
        context = tf.distribute.get_replica_context()
        x, y = (tf.reshape(t, [context.num_replicas_in_sync, -1, t.shape[1]]) for t in (x, y))
        own = context.replica_id_in_sync_group
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x[own]) - y[own])) / 8
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step = tf.function(lambda *xy: strategy.reduce("sum", strategy.run(on_replica, xy), None))
    watcher = gw.watch(folder, optimizer, verbose=False, stop_on=stop_on)
    with scripted() as checks, watcher:
        for index, (x, y) in enumerate(m.batches(40)[: None if stop_on else 32]):
            if checks.started and index == 5:
                checks.tell(SPIKE)
            watcher.step(loss=step(x, y * (np.nan if index == poisoned else 1)))
    assert (watcher.stopped_by, index) == (SPIKE if stop_on else None, 31)
    return model


def worker(root):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    model = loop(strategy, root / f"run{index}", stop_on="warning")
    np.savez(root / f"{index}.npz", *model.get_weights())
    try:
        loop(strategy, root / "stopped", poisoned=3)
    except gw.NonFiniteGradientError as error:
        print(json.dumps(error.step))
    strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), None)  # leave together


def main():
    {"mirrored": mirrored, "worker": worker}[sys.argv[1]](Path(sys.argv[2]))
