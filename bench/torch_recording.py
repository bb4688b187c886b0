"""What recording costs under PyTorch: `python -m bench.torch_recording [PART ...]`."""

import contextlib
import ctypes
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import gradwatch as gw
from bench.table import (
    AGAIN,
    PLAIN,
    Clock,
    Row,
    Spent,
    afresh,
    at_most,
    main,
    peak_resident_bytes,
    slowdown,
    spread,
    take_turns,
)

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A turn is as long as the time between two drains, and has its share of detail steps.
_SECONDS_A_TURN, _DETAIL_EVERY, _PROBE_EVERY, _CLASSES = 0.8, 10, 500, 10
_WATCHED, _PROBED = "watch, with probes and replay", "a probe on every tenth step"
Step = Callable[[Tensor, Tensor], object]
Workload = Callable[[], tuple[nn.Module, Tensor]]


def cnn() -> tuple[nn.Module, Tensor]:
    blocks = [
        nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)
        )
        for a, b in itertools.pairwise((3, 32, 64, 128))
    ]
    head = nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, _CLASSES)
    return nn.Sequential(*blocks, *head), torch.randn(64, 3, 32, 32)


def transformer() -> tuple[nn.Module, Tensor]:
    layers = [
        nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True, norm_first=True)
        for _ in range(4)
    ]
    head = nn.LayerNorm(128), nn.AvgPool2d((64, 1)), nn.Flatten(), nn.Linear(128, _CLASSES)
    return nn.Sequential(nn.Embedding(2000, 128), *layers, *head), torch.randint(2000, (32, 64))


def tiny() -> tuple[nn.Module, Tensor]:
    layers = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, _CLASSES)
    return nn.Sequential(*layers), torch.randn(32, 64)


def large_mlp() -> tuple[nn.Module, Tensor]:
    """50 million weights. It alone trains by SGD, which hides the least."""
    layers = [part for _ in range(12) for part in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(2048, _CLASSES)), torch.randn(64, 2048)


class Trial:
    """A model that trains a little at a time, between its rivals' turns."""

    def __init__(self, workload: Workload, variant: str, root: Path, stack: contextlib.ExitStack):
        torch.manual_seed(0)
        self.model, self._inputs = (part.to(_DEVICE) for part in workload())
        # Endless fresh labels, so that no model converges on gradients of zero.
        labels = torch.randint(_CLASSES, (1009, len(self._inputs)), device=_DEVICE)
        self._labels = itertools.cycle(labels)
        kind = torch.optim.SGD if workload is large_mlp else torch.optim.AdamW
        self.optimizer = kind(self.model.parameters(), 1e-5)
        self.folder, self.stack = tempfile.mkdtemp(dir=root), stack
        self.before_update: Callable[[], object] = lambda: None
        self.flush: Callable[[], object] = lambda: None
        self._step = _VARIANTS[variant](self)

    def step(self, inputs: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        self.before_update()
        self.optimizer.step()
        return loss

    def time_a_step(self, steps: int) -> Spent:
        """Through the last write, so that none of it falls into another's turn."""
        clock = Clock()
        for labels in itertools.islice(self._labels, steps):
            self._step(self._inputs, labels)
        self.flush()
        if _DEVICE == "cuda":
            torch.cuda.synchronize()
        spent = clock.read().per(steps)
        self.optimizer.zero_grad()  # so that all sides keep their gradients in the same memory
        return spent


def _watched(trial: Trial, probe_every: int = _PROBE_EVERY) -> Step:
    block = gw.watch(trial.folder, trial.optimizer, model=trial.model, probe_every=probe_every)
    watcher = trial.stack.enter_context(block)
    trial.flush, step = watcher._session.flush, watcher.wrap(trial.step)
    return lambda *batch: watcher.step(loss=step(*batch))


def _grad_norm(trial: Trial) -> Step:
    from lightning.pytorch.utilities import grad_norm

    trial.before_update = lambda: [norm.item() for norm in grad_norm(trial.model, 2).values()]
    return trial.step


def _wandb(trial: Trial) -> Step:
    """Histograms of the gradients, as often as gradwatch takes its own."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    run = trial.stack.enter_context(wandb.init(dir=trial.folder, mode="offline", settings=_QUIET))
    run.watch(trial.model, log_freq=_DETAIL_EVERY)
    return lambda *batch: run.log({"loss": trial.step(*batch).item()})


def _anomaly(trial: Trial) -> Step:
    def step(*batch: Tensor) -> Tensor:
        with torch.autograd.set_detect_anomaly(True):
            return trial.step(*batch)

    return step


_QUIET = {"silent": True, "x_disable_stats": True, "console": "off"}
_RIVALS = {
    "Lightning's grad_norm": _grad_norm,
    "wandb.watch, offline": _wandb,
    "anomaly mode": _anomaly,
}
_VARIANTS: dict[str, Callable[[Trial], Step]] = {
    PLAIN: lambda trial: trial.step,
    AGAIN: lambda trial: trial.step,
    _WATCHED: _watched,
    _PROBED: lambda trial: _watched(trial, _DETAIL_EVERY),
    **_RIVALS,
}
_TARGETS = {cnn: 1.02, transformer: 1.02, tiny: 1.15}


def _keep_freed_memory() -> None:
    """Or else glibc may hand the gradients' pages back on every step, by the luck of the heap.

    That costs the large model up to a fifth of its step, on either side, and for a whole run.
    """
    trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 1 << 25)


def race(
    workload: Workload, variants: Sequence[str], root: Path, rounds: int
) -> tuple[str, dict[str, list[Spent]]]:
    """The workload's title, and the time of a step in each round, by variant."""
    _keep_freed_memory()
    with contextlib.ExitStack() as stack:
        trials = {name: Trial(workload, name, root, stack) for name in variants}
        for trial in trials.values():
            trial.time_a_step(3)
        seconds = trials[variants[0]].time_a_step(3).wall
        length = max(1, round(_SECONDS_A_TURN / seconds / _DETAIL_EVERY)) * _DETAIL_EVERY
        times = take_turns(variants, lambda name: trials[name].time_a_step(length), rounds)
    usual = statistics.median(spent.wall for spent in times[variants[0]])
    return f"PyTorch, {workload.__name__} ({usual * 1e3:.3g} ms a step)", times


def _against_plain(workload: Workload, limit: float, root: Path, rounds: int) -> Row:
    title, times = race(workload, [PLAIN, _WATCHED, AGAIN], root, rounds)
    return slowdown(title, times, _WATCHED, limit)


def steps(root: Path, rounds: int) -> Iterator[Row]:
    for workload, limit in _TARGETS.items():
        yield _against_plain(workload, limit, root, rounds)


def large(root: Path, rounds: int) -> Iterator[Row]:
    yield _against_plain(large_mlp, 1.10, root, rounds)


def memory(root: Path, rounds: int) -> Iterator[Row]:
    found = [
        afresh(_peak_memory, _WATCHED, root) / afresh(_peak_memory, PLAIN, root)
        for _ in range(rounds)
    ]
    yield at_most("PyTorch, large_mlp: peak memory", found, 1.05, "x")


def _peak_memory(variant: str, root: Path) -> int:
    """Of the GPU, or else of the whole process, through two probes and two detail steps."""
    with contextlib.ExitStack() as stack:
        Trial(large_mlp, variant, root, stack).time_a_step(_DETAIL_EVERY + 1)
    return torch.cuda.max_memory_allocated() if _DEVICE == "cuda" else peak_resident_bytes()


def probes(root: Path, rounds: int) -> Iterator[Row]:
    """The medians of `steps` leave them out, since few turns have one."""
    for workload in _TARGETS:
        title, times = race(workload, [_WATCHED, _PROBED], root, rounds)
        more = [b.wall / a.wall - 1 for a, b in zip(*times.values(), strict=True)]
        shares = [100 * share * _DETAIL_EVERY / _PROBE_EVERY for share in more]
        yield Row(f"{title}: a probe, shared out over its steps", spread(shares, "%"))


def rivals(root: Path, rounds: int) -> Iterator[Row]:
    for workload in _TARGETS:
        title, times = race(workload, [PLAIN, *_RIVALS], root, rounds)
        yield from (slowdown(f"{title}: {name}", times, name) for name in _RIVALS)


if __name__ == "__main__":
    main(__doc__, {steps: 9, large: 4, memory: 1, probes: 3, rivals: 3}, {steps: 4})
