"""Real PyTorch training on the digits, with the mistakes that its users make."""

import math

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import gradwatch as gw
from tests.checks.answers import alarms

PIXELS, LABELS = map(torch.tensor, load_digits(return_X_y=True))


def mlp(depth=2, *tail):
    torch.manual_seed(0)
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 10), *tail)


def train(
    folder, model, rate=0.03, steps=30, loss=None, clears=True, clip=None, garbage=None, last=32
):
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=clip is not None)

    def train_step(x, y):
        if clears:
            optimizer.zero_grad()
        value = (loss or nn.CrossEntropyLoss())(model(x), y)
        scaler.scale(value).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        return value

    options = {"scaler": scaler if clip else None, "verbose": False}
    with gw.watch(folder, optimizer, model=model, **options) as watcher:
        step = watcher.wrap(train_step)
        for index, rows in enumerate(torch.randint(len(LABELS), (steps, 32))):
            rows = rows[:last] if index == steps - 1 else rows
            x = PIXELS[rows].float() / 16 * (300 if index == garbage else 1)
            watcher.step(loss=step(x, LABELS[rows]))
    return gw.diagnose(gw.open_run(folder))


@pytest.mark.parametrize(
    ("model", "options", "kind", "says"),
    [
        ((2, nn.Softmax(1)), {}, "loss_mismatch", "Remove that activation."),
        ((2,), {"loss": nn.NLLLoss()}, "loss_mismatch", "has no log_softmax"),
        ((12,), {}, "vanishing", "Use `nn.init."),
        ((2,), {"clip": 1.0}, "always_clipped", "scaler.unscale_(optimizer)"),
        ((2,), {"clears": False, "rate": 0.1, "steps": 100}, "exploding", "optimizer.zero_grad()"),
        ((2,), {"garbage": 120, "steps": 160}, "spike", "Look in that step's batch"),
    ],
    ids=[
        "softmax twice",
        "no log_softmax",
        "deep",
        "clip before unscale",
        "no zero_grad",
        "garbage",
    ],
)
def test_the_first_finding_has_pytorchs_cure(tmp_path, model, options, kind, says):
    first = train(tmp_path, mlp(*model), **options)[0]
    assert (first.kind, first.severity) == (kind, "warning")
    assert says in f"{first.message} {first.advice}"


@pytest.mark.parametrize(("factor", "offset"), [(10, 0), (1, 8)])
def test_a_weighted_or_shifted_loss_that_falls_raises_no_alarm(tmp_path, factor, offset):
    def loss(logits, labels):
        return factor * nn.functional.cross_entropy(logits, labels) + offset

    assert alarms(train(tmp_path, mlp(), 0.03 / factor, 120, loss)) == []


def test_a_summed_loss_with_a_short_last_batch_raises_no_alarm(tmp_path):
    def loss(logits, labels):
        return nn.functional.cross_entropy(logits, labels) * len(labels)

    assert alarms(train(tmp_path, mlp(), 0.001, 60, loss, last=9)) == []


@pytest.mark.parametrize("factor", [0.25, 10])
def test_a_weighted_loss_is_held_against_a_guess_of_the_same_weight(tmp_path, factor):
    def loss(logits, labels):
        return factor * nn.functional.cross_entropy(logits, labels[torch.randperm(32)])

    [finding] = train(tmp_path, mlp(), 0.03 / factor, 80, loss)
    assert (finding.kind, finding.evidence["cause"]) == ("not_learning", "unknown")
    assert finding.evidence["constant_guess"] == pytest.approx(factor * math.log(10), rel=0.15)


def test_a_penalty_that_outweighs_the_targets_is_named(tmp_path):
    model = mlp()

    def loss(logits, labels):
        penalty = sum(weight.square().sum() for weight in model.parameters())
        return nn.functional.cross_entropy(logits, labels) + penalty

    first = train(tmp_path, model, 0.003, 80, loss)[0]
    assert (first.kind, first.severity) == ("not_learning", "warning")
    assert "the rest is a penalty" in first.message


def test_weights_that_were_trained_are_not_taken_for_a_bad_start(tmp_path):
    """Large first layers and a small last one give the same outputs, as ReLU has no scale."""
    model = mlp()
    assert alarms(train(tmp_path / "first", model, steps=120)) == []
    with torch.no_grad():
        for index, weight, bias in [(0, 8, 8), (2, 8, 64), (4, 1 / 64, 1)]:
            model[index].weight *= weight
            model[index].bias *= bias
    findings = train(tmp_path / "second", model, rate=1e-6, steps=40, garbage=15)
    assert "spike" in [finding.kind for finding in findings]
    assert not any("initial weights" in finding.message for finding in findings)
