"""A run that diverges, and stops itself: python examples/unattended.py [LOGDIR]"""

import sys

import torch
from torch import nn

import gradwatch as gw

STEPS = 100_000
logdir = sys.argv[1] if len(sys.argv) > 1 else "runs/unattended"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), 0.003)
# The mistake: this was to divide the rate by 1,000. No NaN follows, so nothing else would notice.
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [200], gamma=1000)

with gw.watch(logdir, optimizer, model=model, stop_on="warning") as watcher:
    for _ in range(STEPS):
        inputs = torch.randn(256, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        watcher.step(loss=loss)

if finding := watcher.stopped_by:
    print(f"Spared {STEPS - schedule.last_epoch:,} steps. Look at {finding.variables[0]} first.")
