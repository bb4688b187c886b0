"""Small models and loops. They run on a GPU where there is one."""

import numpy as np
import torch
from torch import nn

import gradwatch as gw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, 80), nn.Tanh(), nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 1)
    ).to(DEVICE)


def batches(count, seed=1):
    rng = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 16, 6, generator=rng).to(DEVICE)
    return [(x, (2 + n % 3) * x.sum(1, keepdim=True)) for n, x in enumerate(inputs)]


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1])


def as_numpy(tensor):
    return (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu().double().numpy()


def norms_now(model, scale=1.0):
    """By NumPy."""
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: np.linalg.norm(as_numpy(g).ravel()) / scale for name, g in gradients.items()}


def recorded(folder, at="raw"):
    """For each step, the norms by name."""
    table = gw.open_run(folder).stats(at=at).dropna(subset="norm")
    by_step = table.groupby("step")
    return [dict(zip(rows.variable.astype(str), rows.norm, strict=True)) for _, rows in by_step]


def assert_recorded(folder, expected, at="raw", rtol=1e-6):
    found = recorded(folder, at)
    assert [set(step) for step in found] == [set(step) for step in expected]
    for step, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose([step[name] for name in truth], list(truth.values()), rtol=rtol)


def train(model, optimizer, data, watcher=None, between=lambda: None):
    """Returns the true norms after `backward`, and those after `between`."""
    raw, handed = [], []
    for batch in data:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        raw.append(norms_now(model))
        between()
        handed.append(norms_now(model))
        optimizer.step()
        if watcher:
            watcher.step(loss=loss)
    return raw, handed


def assert_same_weights(one, other):
    for a, b in zip(one.state_dict().values(), other.state_dict().values(), strict=True):
        assert torch.equal(a, b)


def with_spikes(count, *places):
    """Batches with absurd targets at those places, and the same without them."""
    data = [(x, y * 1e4 if n in places else y) for n, (x, y) in enumerate(batches(count))]
    return data, [batch for n, batch in enumerate(data) if n not in places]


def assert_same_training(one, other):
    """Each is a model and its optimizer."""
    assert_same_weights(one[0], other[0])
    states = (optimizer.state_dict()["state"] for _, optimizer in (one, other))
    torch.testing.assert_close(*states, rtol=0, atol=0)
