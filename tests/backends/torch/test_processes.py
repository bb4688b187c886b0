import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gradwatch as gw
from tests.backends.torch import loops as m
from tests.backends.torch import ranks


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    options = {
        "cwd": Path(__file__).parents[3],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        "stdout": subprocess.PIPE,
    }
    command = [sys.executable, "-m", ranks.__name__]
    both = [subprocess.Popen([*command, str(rank), root], **options) for rank in (0, 1)]
    try:
        return root, [json.loads(p.communicate(timeout=300)[0].splitlines()[-1]) for p in both]
    finally:
        for process in both:
            process.kill()


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_the_run_is_that_of_one_process_with_all_the_data(kind, trained):
    model, data = m.mlp().cpu(), ranks.data()
    run = gw.open_run(trained[0] / kind)
    for step in range(2):
        model.zero_grad()
        sum(m.loss_of(model, batch) / 2 for batch in data[4 * step : 4 * step + 4]).backward()
        raw = {name: np.abs(m.as_numpy(p.grad)) for name, p in model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        applied = run.stats(at="applied").query(f"step == {step}").set_index("variable").norm
        for name, p in model.named_parameters():
            row = run.stats(name).query(f"step == {step}").iloc[0]
            p.grad *= min(1, 0.4 / p.grad.norm())
            found = row.norm, row.mean_abs, row.max_abs, row.weight_norm, row.update_norm
            of_gradient = np.linalg.norm(raw[name].ravel()), raw[name].mean(), raw[name].max()
            of_weight = p.norm().item(), p.grad.norm().item() / 10
            assert found == pytest.approx((*of_gradient, *of_weight), rel=1e-4), name
            assert applied[name] == pytest.approx(p.grad.norm().item(), rel=1e-4)
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert run.rules().processor.iloc[0] == "clip_grad_norm_"
    assert len(list((trained[0] / kind).iterdir())) == 1


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_both_skip_and_raise_on_the_same_step(kind, trained):
    root, said = trained
    assert [rank[kind] for rank in said] == [{"raised_at": 3, "began": 2}] * 2
    assert gw.open_run(root / kind).steps().outcome.tolist() == ["applied"] * 2 + ["skipped"] * 2


def test_both_skip_the_spike_of_one_under_either_wrapper_fused_or_not(trained):
    assert [rank["skips"] for rank in trained[1]] == [[True] * 4] * 2


def test_both_stop_on_the_same_step_for_what_only_the_chief_found(trained):
    assert [rank["stops"][0] for rank in trained[1]] == [[32, True, 1], [32, True, 0]]
    assert len(gw.open_run(trained[0] / "stops").steps()) == 32


def test_stop_on_hangs_no_one_where_only_the_chief_watches(trained):
    assert [rank["stops"][1] for rank in trained[1]] == [[40, False, 1], [40, False, 0]]


def test_fsdp1_is_refused_with_the_way_out(trained):
    assert all("fully_shard" in rank["fsdp1"] for rank in trained[1])
