"""The stages that remember something from call to call: checks, spikes and accumulation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwatch.backends.torch.stats import tensors
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.step.journal import Entry
from gradwatch.chain import spikes
from gradwatch.chain.advice import Chain
from gradwatch.chain.problems import NonFiniteGradientError, listing
from gradwatch.chain.processors import CheckGradient, SkipSpikes
from gradwatch.chain.wrappers import Accumulate


class Guard:
    """Counts each check's failures in a row. At its limit it holds all updates for the watcher."""

    def __init__(self, chain: Chain) -> None:
        self._limits = {
            index: 1 if stage.action == "raise" else stage.max_consecutive
            for index, stage in enumerate(chain)
            if isinstance(stage, CheckGradient)
        }
        self.has_checks = bool(self._limits)
        self.release()

    def release(self) -> None:
        self._streaks, self.is_holding = dict.fromkeys(self._limits, 0), False

    def passes(self, index: int, grads: Gradients) -> bool:
        self._streaks[index] = 0 if grads.is_finite else self._streaks[index] + 1
        return grads.is_finite

    def report(self, failed: Sequence[tuple[int, Gradients]], entry: Entry | None) -> None:
        """Of the checks that `failed`, the one nearest its limit speaks."""
        index, grads = max(failed, key=lambda pair: self._streaks[pair[0]] - self._limits[pair[0]])
        streak = self._streaks[index]
        tripped = streak >= self._limits[index]
        if entry:
            entry.check = index, streak, tripped
            self.is_holding = tripped
        elif tripped:
            self.release()
            names = [name for name, norm in grads.norms.items() if not norm.isfinite()][::-1]
            raise NonFiniteGradientError(
                f"CheckGradient met NaN or Inf in {listing(names)}, and kept it out of the "
                "weights. To learn where it began, record with gradwatch.watch or a callback.",
                variables=names,
            )


class SpikeJudge:
    """`SkipSpikes`'s memory of recent norms, which stays on the device."""

    def __init__(self, stage: SkipSpikes) -> None:
        self._stage, self._memory = stage, torch.from_numpy(spikes.fresh_memory(stage))

    def is_spike(self, norms: Tensor, overflow: Tensor | bool) -> Tensor:
        """An `overflow` that only the device knows of counts as a norm of NaN: for nothing."""
        norm = tensors.joint_norm(norms.clamp(min=0))
        norm = torch.where(norm.isinf(), norm, norm.clamp(max=torch.finfo(torch.float32).max))
        if isinstance(overflow, Tensor):
            norm = torch.where(overflow.to(norm.device) > 0, torch.nan, norm).reshape(())
        memory = self._memory.to(norm.device)
        found, self._memory = spikes.judge(torch, self._stage, memory, norm.float())
        return found


class Accumulator:
    """`AccumGradOptimizer`'s total."""

    def __init__(self, stage: Accumulate) -> None:
        self._stage, self._count = stage, 0
        self._sums: dict[str, Tensor] = {}

    @property
    def lacks_one(self) -> bool:
        """Whether the next gradients complete the total."""
        return self._count + 1 == self._stage.niter

    def add(self, grads: Gradients) -> Gradients | None:
        """The total, if these gradients complete it."""
        for name, gradient in grads.present.items():
            wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
            self._sums[name] = wide + self._sums[name] if name in self._sums else wide
        self._count = (self._count + 1) % self._stage.niter
        if self._count:
            return None
        sums, self._sums = self._sums, {}
        divisor = self._stage.niter if self._stage.reduce == "mean" else 1
        kept = [name for name in grads.by_name if name in sums]
        return grads.changed({n: (sums[n] / divisor).to(grads.variables[n].dtype) for n in kept})
