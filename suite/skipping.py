"""Replays `SkipSpikes` on the norms of healthy runs: as they are, restarted, and with garbage."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import gradwatch as gw
from gradwatch.chain.spikes import fresh_memory, judge

Norms = NDArray[np.float32]

_GUARD = gw.SkipSpikes()
# A restart forgets the past. It comes after these shares of a run, and is followed for so long.
_RESTARTS, _FOLLOWED = (0.2, 0.35, 0.5, 0.65, 0.8), 200
# Garbage is so many times the median of the steps before it, and is tried at these steps.
_SIZES, _PLACES = (25, 100), (6, 30, 150, 290)


def report(folders: Iterable[Path]) -> Iterator[str]:
    """The lines to print for these cases' folders."""
    runs = [(folder.name, norms) for folder in folders for norms in _phases(folder)]
    skips = [(name, _skips(norms)) for name, norms in runs]
    yield from (f"MISS: SkipSpikes skips steps {steps} of {name}" for name, steps in skips if steps)
    total, skipped = sum(len(norms) for _, norms in runs), sum(len(steps) for _, steps in skips)
    yield f"SkipSpikes skips {skipped} of {total:,} steps of healthy runs"
    restarts = [
        _skips(n[int(share * len(n)) :][:_FOLLOWED]) for _, n in runs for share in _RESTARTS
    ]
    yield (
        f"SkipSpikes skips {sum(map(len, restarts))} steps, after {sum(map(bool, restarts))} of "
        f"{len(restarts)} restarts"
    )
    pasts = [norms[:place] for _, norms in runs for place in _PLACES if place <= len(norms)]
    for size in _SIZES:
        caught = [len(p) in _skips(np.append(p, size * np.median(p[-50:]))) for p in pasts]
        yield f"SkipSpikes catches {sum(caught)} of {len(caught)} norms of {size} times the median"


def _phases(folder: Path) -> Iterator[Norms]:
    """What a guard at the head of the chain would have judged. Each optimizer has its own."""
    for run in gw.find_runs(folder):
        steps = run.steps()
        for _, phase in steps[steps["outcome"] == "applied"].groupby("phase"):
            # With Keras's accumulation, the chain sees the mean, which only `applied` shows.
            name = "applied_norm" if (steps["outcome"] == "accumulated").any() else "global_norm"
            yield phase[name].to_numpy(np.float32)


def _skips(norms: Norms) -> list[int]:
    memory, skipped = fresh_memory(_GUARD), []
    for step, norm in enumerate(norms):
        is_spike, memory = judge(np, _GUARD, memory, norm)
        if is_spike:
            skipped.append(step)
    return skipped
