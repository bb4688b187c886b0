"""What the training loop knows about a step and the optimizer does not: loss, epoch and batch."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gradwatch.events.block import UNKNOWN, Floats, Records


class StepInfo(NamedTuple):
    """One step of the loop. `calls` is how many calls of the optimizer had finished by its end."""

    calls: int
    wall_time: float
    loss: float | None = None
    epoch: int = UNKNOWN
    batch: int = UNKNOWN
    scalars: Mapping[str, float] = {}


class StepSource(Protocol):
    # Whether an info follows every call, however long that takes, as it does under `fit`.
    describes_every_call: bool

    def collect(self) -> Sequence[list[StepInfo]]:
        """The new infos, for each backend of the session."""


def annotate(steps: Records, calls: Floats, infos: Sequence[StepInfo]) -> None:
    """Fill in the columns of `steps` that come from infos. A step may have none."""
    steps["wall_time"] = time.time()
    if not infos:
        return
    ends, wall_times, losses, epochs, batches, _ = zip(*infos, strict=True)
    owners = np.searchsorted(ends, calls, "right")
    described = owners < len(infos)
    owners = owners[described]
    for name, column in {"wall_time": wall_times, "epoch": epochs, "batch": batches}.items():
        steps[name][described] = np.array(column)[owners]
    # A batch has one loss for all its calls. A custom loop's may be of its last call alone.
    last = np.array(ends)[owners] == calls[described] + 1
    given = np.array([loss is not None for loss in losses])[owners]
    steps["has_loss"][described] = has_loss = given & (
        last | (steps["batch"][described] != UNKNOWN)
    )
    steps["loss"][described] = np.where(has_loss, np.array(losses, np.float64)[owners], np.nan)
