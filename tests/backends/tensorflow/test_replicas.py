"""Two replicas against one device."""

import json
import os
import socket

import numpy as np
import pytest
import tensorflow as tf

import gradwatch as gw
from tests.backends import models as m
from tests.backends.tensorflow import replicas

MAIN = "from tests.backends.tensorflow import replicas; replicas.main()"


def saved(path):
    with np.load(path) as arrays:
        return list(arrays.values())


def assert_same_run(actual, expected):
    one, other = gw.open_run(actual), gw.open_run(expected)
    assert one.steps().outcome.tolist() == other.steps().outcome.tolist()
    np.testing.assert_allclose(one.steps().loss, other.steps().loss, rtol=1e-5)
    for at in ("raw", "applied"):
        columns = ["norm", "max_abs", "weight_norm", "update_norm"]
        np.testing.assert_allclose(one.stats(at=at)[columns], other.stats(at=at)[columns], 1e-4)


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    root = tmp_path_factory.mktemp("mirrored")
    return root, m.finish(m.python(MAIN, "mirrored", root))


@pytest.mark.parametrize("case", replicas.CASES)
def test_mirrored_matches_one_device(mirrored, tmp_path, case):
    root, _ = mirrored
    # Replicas have no replay, which can add a detail step.
    alone = replicas.fit(case, tmp_path, replay=False)
    m.assert_close(saved(root / f"{case}.npz"), alone.get_weights())
    assert_same_run(root / case, tmp_path)
    assert (gw.open_run(tmp_path).steps().outcome[8] == "skipped") == (case == "chain and own clip")


def test_applied_is_what_keras_really_applies_when_it_clips_each_replica(mirrored):
    root, _ = mirrored
    weights = saved(root / "own clip.npz")
    m.assert_identical(weights, saved(root / "plain.npz"))
    moved = m.norm([m.norm(a - b) for a, b in zip(weights, m.mlp().get_weights(), strict=True)])
    assert moved > 0.0101
    assert gw.open_run(root / "own clip").steps().applied_norm.item() == pytest.approx(moved, 1e-4)
    [leak] = [f for f in gw.diagnose(gw.open_run(root / "own clip")) if f.kind == "clip_exceeded"]
    assert leak.evidence["peak"] == pytest.approx(moved, rel=1e-3)
    assert "each replica" in leak.advice


def test_keras_accumulation_is_refused_across_replicas(mirrored):
    assert "does not work across replicas" in mirrored[1]


def test_two_workers_match_one_device_and_only_the_chief_writes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        m.python(MAIN, "worker", tmp_path, env=direct | {"TF_CONFIG": json.dumps(config)})
        for config in configs
    ]
    try:
        assert [m.finish(worker).strip() for worker in workers] == ["3", "3"]
    finally:
        for worker in workers:
            worker.kill()
    alone = replicas.loop(tf.distribute.get_strategy(), tmp_path / "alone")
    for index in (0, 1):
        m.assert_close(saved(tmp_path / f"{index}.npz"), alone.get_weights())
    assert_same_run(tmp_path / "run0", tmp_path / "alone")
    assert not (tmp_path / "run1").exists()
    assert len(list((tmp_path / "stopped").iterdir())) == 1
