"""What the loss did in a phase. Many a strange gradient is harmless, and the loss tells which."""

import math
from dataclasses import dataclass

import numpy as np

from gradwatch.causes.finding import Evidence
from gradwatch.chain.problems import figure
from gradwatch.checks.timeline import MIN_STEPS, Timeline
from gradwatch.events.block import Floats, Records

# The shares of its first value that the loss must shed to count as having moved, and so on.
MOVED, LEARNED, RECOVERED, CONVERGED = 0.05, 0.25, 0.5, 0.9
# One batch's loss is noisy, so a level is the median of at least this many.
_FEW = 5


@dataclass(frozen=True)
class Progress:
    """The finite losses of a phase. Where there are none, every level is NaN."""

    steps: Records
    losses: Floats
    # The level at the start of the run, which may lie in an earlier phase.
    untrained: float

    @classmethod
    def of(cls, timeline: Timeline, earlier: "Progress | None" = None) -> "Progress":
        losses = timeline.column("loss")
        known = np.isfinite(losses)
        untrained = earlier.untrained if earlier and not math.isnan(earlier.untrained) else None
        return cls(timeline.steps[known], losses[known], untrained or _start(losses[known]))

    @property
    def known(self) -> bool:
        return len(self.losses) > 1

    @property
    def start(self) -> float:
        return _start(self.losses)

    @property
    def last_tenth(self) -> Floats:
        count = min(max(_FEW, len(self.losses) // 10), len(self.losses) // 2)
        return self.losses[len(self.losses) - count :]

    @property
    def end(self) -> float:
        return _median(self.last_tenth)

    def fell(self, share: float) -> bool:
        """Whether this phase shed that share of its first loss."""
        return self.end < self.start - share * abs(self.start)

    def run_fell(self, share: float) -> bool:
        """The same for the run so far: a phase that resumes a trained model has little to shed."""
        return self.fell(share) or self.end <= self.untrained - share * abs(self.untrained)

    def between(self, first: int, last: int) -> Floats:
        start, stop = np.searchsorted(self.steps, [first, last + 1])
        return self.losses[start:stop]

    @property
    def is_set_back(self) -> bool:
        """Whether the first updates undid a trained model, and no step since was as good."""
        if len(self.losses) < 3 * MIN_STEPS or not 0 < self.losses[0] < self.losses[1:].min():
            return False
        first, peak = self.losses[0], self.losses[1:MIN_STEPS].max()
        return bool(peak > max(2 * first, 1.3 * self.end) and self.end > 1.2 * first)

    def before(self, step: int, count: int = _FEW) -> float:
        stop = int(np.searchsorted(self.steps, step))
        return _median(self.losses[max(0, stop - count) : stop])

    def after(self, step: int, count: int = _FEW) -> float:
        start = int(np.searchsorted(self.steps, step, "right"))
        return _median(self.losses[start : start + count])

    @property
    def _first(self) -> float:
        return float(self.losses[0]) if self.is_set_back else self.start

    def evidence(self) -> Evidence:
        return {"first_loss": self._first, "last_loss": self.end} if self.known else {}

    def sentence(self) -> str:
        if not self.known:
            return ""
        return f" The loss went from {figure(self._first)} to {figure(self.end)}."


def _start(losses: Floats) -> float:
    """If the very first update wrecks the model, only the first loss is that of the start."""
    level = _median(losses[: min(_FEW, max(1, len(losses) // 4))])
    return float(losses[0]) if len(losses) and 0 < 3 * losses[0] < level else level


def _median(values: Floats) -> float:
    return float(np.median(values)) if len(values) else math.nan
