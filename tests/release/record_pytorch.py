"""Leaves runs with all that the format has gained since the release d51d9b2, and pickles.

`python tests/release/record_pytorch.py FOLDER` was run once, and what it wrote is what every later
release must still read. `truth.json` holds what PyTorch measured, and `tables/` what gradwatch read
at the time.
"""

import json
import os
import pickle
import runpy
import sys
from pathlib import Path

import torch
from torch import nn

import gradwatch as gw
from tests.release.test_pytorch_fixtures import NAN_ROW, NAN_STEP, SPIKE_STEP, TABLES


class Root(nn.Module):
    def forward(self, x):
        return torch.sqrt(x + 9)


def train(folder, model, batches, chain, clip=None, **options):
    """The gradients' norms before any clip, and the RMS of the model's output, on each step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gw.apply_grad_processors(optimizer, chain, model=model)
    truth = {"norm": [], "output_rms": []}

    def train_step(x, y):
        optimizer.zero_grad()
        output = model(x)
        loss = nn.functional.mse_loss(output, y)
        loss.backward()
        norms = [p.grad.double().norm().item() for p in model.parameters() if p.grad is not None]
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return loss, norms, output.detach().square().mean().sqrt().item()

    with gw.watch(folder, optimizer, model=model, verbose=False, **options) as watcher:
        step = watcher.wrap(train_step)
        for batch in batches:
            loss, norms, rms = step(*batch)
            watcher.step(loss=loss, output_rms=rms)
            truth["norm"] += norms
            truth["output_rms"].append(rms)
    return truth


def guarded(folder):
    """One batch has garbage for targets, and a later one a row outside the root's domain."""
    model = nn.Sequential()
    layers = {"root": Root(), "body": nn.Linear(3, 4), "act": nn.Tanh(), "head": nn.Linear(4, 1)}
    for name, layer in layers.items():
        model.add_module(name, layer)
    x = torch.randn(16, 8, 3)
    y = x[..., :1].clone()
    y[SPIKE_STEP] += 1000
    x[NAN_STEP, NAN_ROW] = -10
    chain = [gw.CheckGradient("skip"), gw.SkipSpikes(20, 50, 3)]
    options = {"detail_every": 4, "probe_every": 7, "save_batch": True}
    return train(folder, model, zip(x, y, strict=True), chain, **options)


class Detached(nn.Module):
    def __init__(self):
        super().__init__()
        self.lost, self.wide = nn.Linear(3, 4200), nn.Linear(4200, 4200)

    def forward(self, x):
        return self.wide(self.lost(x).detach())


def large(folder):
    """It has a clip of its own, a cut path, and so many weights that updates are estimated."""
    batches = [(torch.randn(2, 3), torch.randn(2, 4200)) for _ in range(3)]
    return train(folder, Detached(), batches, [], clip=0.5)


def record(root):
    torch.manual_seed(0)
    truth = {each.__name__: each(root / "pytorch" / each.__name__) for each in (guarded, large)}
    (root / "truth.json").write_text(json.dumps(truth) + "\n")
    (root / "tables").mkdir()
    for name in truth:
        run = gw.open_run(root / "pytorch" / name)
        for table, read in TABLES.items():
            read(run).to_csv(root / "tables" / f"{name}-{table}.csv", index=False)
    finding = gw.diagnose(gw.open_run(root / "pytorch" / "guarded"))[0]
    kept = {"processor": gw.SkipSpikes(20, 50, 3), "finding": finding}
    (root / "objects.pickle").write_bytes(pickle.dumps(kept))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    # A replay records the path of the line at fault. Run by its bare name, this file has none.
    os.chdir(Path(__file__).parent)
    runpy.run_path(Path(__file__).name)["record"](target)
