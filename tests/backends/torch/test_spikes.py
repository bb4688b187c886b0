"""`SkipSpikes`, against a twin that never saw the bad batches."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import gradwatch as gw
from tests.backends.torch import loops as m

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "rmsprop": functools.partial(torch.optim.RMSprop, momentum=0.5),
    "fused adamw": functools.partial(torch.optim.AdamW, fused=True),
    "fused sgd": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
}


def trained(data, kind, chain=(), folder=None, scaler=None, wrap=lambda optimizer: optimizer):
    model, scaler = m.mlp(), scaler or torch.amp.GradScaler(m.DEVICE, enabled=False)
    optimizer = wrap(OPTIMIZERS[kind](model.parameters(), 1e-4))
    if chain:
        gw.apply_grad_processors(optimizer, chain, model=model)
    with gw.watch(folder, optimizer, scaler=scaler) if folder else contextlib.nullcontext():
        for batch in data:
            optimizer.zero_grad()
            scaler.scale(m.loss_of(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert not hasattr(optimizer, "found_inf")
    return model, optimizer


def outcomes(folder):
    """The steps that made no update of their own."""
    steps = gw.open_run(folder).steps().query("outcome in ('skipped', 'overflow')")
    return dict(zip(steps.step, steps.outcome, strict=True))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("watched", [False, True])
def test_a_spike_leaves_weights_and_state(kind, watched, tmp_path):
    data, clean = m.with_spikes(12, 7, 8)
    chain = [gw.SkipSpikes(), gw.ScaleUpdate([(".*bias", 0.5)])]
    found = trained(data, kind, chain, tmp_path if watched else None)
    m.assert_same_training(found, trained(clean, kind, chain[1:]))
    if watched:
        assert outcomes(tmp_path) == {7: "skipped", 8: "skipped"}


@pytest.mark.parametrize("kind", ["adamw", "fused adamw"])
def test_under_a_loss_scaler_an_overflow_is_no_spike(kind, tmp_path):
    data, clean = m.with_spikes(12, 9)
    data.insert(6, (data[0][0], data[0][1] * 1e37))
    # This leaves an overflow finite, and huge.
    chain = [
        gw.MapGradient(lambda g: g.nan_to_num(1e9, 1e9, 1e9)),
        gw.SkipSpikes(max_consecutive=1),
    ]
    scaler = torch.amp.GradScaler(m.DEVICE, init_scale=1024)
    m.assert_same_training(trained(data, kind, chain, tmp_path, scaler), trained(clean, kind))
    assert outcomes(tmp_path) == {6: "overflow", 10: "skipped"}
    assert scaler.get_scale() == 512


def test_a_spike_in_a_micro_batch_is_not_accumulated(tmp_path):
    data, clean = m.with_spikes(13, 7)
    gathering = functools.partial(gw.AccumGradOptimizer, niter=2)
    found = trained(data, "fused adamw", [gw.SkipSpikes()], tmp_path, wrap=gathering)
    m.assert_same_training(found, trained(clean, "fused adamw", wrap=gathering))
    assert outcomes(tmp_path) == {7: "skipped"}


def test_a_spike_in_the_total_drops_all_its_micro_batches(tmp_path):
    def gathering(optimizer):
        return gw.AccumGradOptimizer(gw.apply_grad_processors(optimizer, [gw.SkipSpikes()]), 2)

    data = m.with_spikes(18, 14)[0]
    found = trained(data, "fused adamw", folder=tmp_path, wrap=gathering)
    m.assert_same_training(found, trained(data[:14] + data[16:], "fused adamw", wrap=gathering))
    assert outcomes(tmp_path) == {15: "skipped"}


def test_nothing_follows_a_skipped_update_and_a_check_still_speaks(tmp_path):
    def shrinking(optimizer):
        return gw.VariableAssignmentOptimizer(optimizer, lambda weight: weight * 0.99)

    data, clean = m.with_spikes(10, 7)
    data.append((data[0][0], data[0][1] * torch.nan))
    chain = [gw.SkipSpikes(), gw.CheckGradient("skip")]
    found = trained(data, "fused sgd", chain, tmp_path, wrap=shrinking)
    m.assert_same_training(found, trained(clean, "fused sgd", wrap=shrinking))
    assert outcomes(tmp_path) == {7: "skipped", 10: "skipped"}


def test_a_loops_own_clip_hides_spikes_and_that_is_said(tmp_path):
    model = m.mlp()
    optimizer = gw.apply_grad_processors(torch.optim.SGD(model.parameters()), [gw.SkipSpikes()])
    clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    warns = pytest.warns(gw.GradWatchWarning, match="hides spikes")
    with warns, gw.watch(tmp_path, optimizer) as watcher:
        m.train(model, optimizer, m.batches(3), watcher, clip)


def test_fused_sgd_skips_a_parameters_first_update():
    def run(sizes):
        early, late = (nn.Parameter(torch.ones(3, device=m.DEVICE)) for _ in "ab")
        optimizer = OPTIMIZERS["fused sgd"]([{"params": [early]}, {"params": [late]}], 0.1)
        gw.apply_grad_processors(optimizer, [gw.SkipSpikes()])
        for step, size in enumerate(sizes):
            optimizer.zero_grad()
            (size * (early + late if step > 5 else early).sum()).backward()
            optimizer.step()
        return [early, late], optimizer.state_dict()["state"]

    torch.testing.assert_close(run([1] * 6 + [1e4]), run([1] * 6), rtol=0, atol=0)
