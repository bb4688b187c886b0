"""What the rows alone say of a step that failed."""

import math
from dataclasses import dataclass

import numpy as np

from gradwatch.chain.problems import figure, listing
from gradwatch.events.block import UNKNOWN, Outcome, Records
from gradwatch.recording.writing.blocks import Steps


@dataclass(frozen=True)
class Failure:
    """A non-finite step, at the first position that saw it."""

    step: int
    epoch: int | None
    batch: int | None
    # The nearest to the output first, since that is where the backward pass begins.
    variables: list[str]
    stage: str | None
    wall_time: float
    # The cause and the cure, if the update before it was such as to break the weights.
    bad_update: tuple[str, str] | None = None

    @classmethod
    def at(cls, steps: Steps, row: int) -> "Failure":
        """With no variables, only the loss failed."""
        failed = [~np.isfinite(norms[row]) for norms in steps.block.norms]
        position = next((position for position, mask in enumerate(failed) if mask.any()), 0)
        fields = ["step", "epoch", "batch", "wall_time"]
        step, epoch, batch, wall_time = steps.block.steps[fields][row].tolist()
        return cls(
            step,
            None if epoch == UNKNOWN else epoch,
            None if batch == UNKNOWN else batch,
            [steps.manifest.variables[c].name for c in np.flatnonzero(failed[position])[::-1]],
            steps.manifest.chain[position - 1].processor if position else None,
            wall_time,
        )

    def __str__(self) -> str:
        batch = "" if self.batch is None else f" (epoch {self.epoch}, batch {self.batch})"
        maker = f", made by {self.stage}" if self.stage else ""
        return f"at step {self.step}{batch}, in {listing(self.variables)}{maker}"


def bad_update(before: Records, steps: Steps) -> tuple[str, str] | None:
    """What in the last updates could turn finite weights into NaN or Inf."""
    before = before[before["outcome"] == Outcome.APPLIED]
    if not len(before):
        return None
    half = any(variable.dtype == "float16" for variable in steps.manifest.variables)
    info = np.finfo(np.float16 if half else np.float32)
    rate, norm = float(before["learning_rate"][-1]), float(before["applied_norm"].max())
    epsilon = steps.manifest.optimizer.config.get("epsilon")
    adaptive = isinstance(epsilon, int | float)
    if (
        not math.isfinite(rate)
        or abs(rate) * (1 if adaptive else max(1, norm)) > float(info.max) / 100
    ):
        return (
            f"the update before it, at a rate of {figure(rate)}, broke the weights",
            "Lower the learning rate, and look at its schedule.",
        )
    if isinstance(epsilon, int | float) and epsilon < float(info.smallest_subnormal) * 2:
        return (
            f"the update before it divided by an epsilon that is 0 in {info.dtype}, and broke the "
            "weights",
            "Raise the optimizer's epsilon, and keep the weights in float32.",
        )
    if adaptive and norm > math.sqrt(info.max):
        return (
            f"the update before it squared a gradient of {figure(norm, 2)}, which broke the "
            "weights",
            "Clip the gradients, and find out why they are so large.",
        )
    return None
