"""Makes an optimizer apply what the chain has decided, and puts its things back afterwards."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, shards, support
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.step.pipeline import Decision
from gradwatch.events.block import Outcome


class Handover:
    """For one call of `step`."""

    def __init__(self, variables: Mapping[str, Tensor]) -> None:
        self._variables = variables
        self._hidden: list[tuple[Tensor, Tensor]] = []
        # The `found_inf` that we lent the optimizer, and that which it had.
        self._lent: tuple[Tensor, object] | None = None

    def begin(self, optimizer: Optimizer, decision: Decision) -> None:
        """A fused optimizer takes a spike for an overflow, and so needs no word from the host."""
        if decision.spike is not None and decision.outcome == Outcome.APPLIED:
            if decision.afterwards or not support.can_skip_on_device(optimizer):
                decision.skips_spike()
            else:
                self._lend(optimizer, (decision.spike >= 0).float())
        self.give(decision.gradients if decision.outcome == Outcome.APPLIED else None)
        if vars(optimizer).get("grad_scale") is not None:
            optimizer.grad_scale = None

    def give(self, grads: Gradients | None) -> None:
        """An optimizer passes over a parameter with no `.grad`. Zeros would still move it."""
        final: Mapping[str, Tensor] = grads.present if grads else {}
        targets, sources = [], []
        for name, parameter in self._variables.items():
            old, new = parameter.grad, final.get(name)
            if new is None and old is not None:
                self._hidden.append((parameter, old))
                parameter.grad = None
            elif new is not old and _can_overwrite(old, new):
                targets.append(old)
                sources.append(new)
            elif new is not old:
                parameter.grad = new
        internals.copy_each(targets, sources)

    def show_hidden(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient

    def take_back(self, optimizer: Optimizer) -> None:
        own = vars(optimizer)
        if self._lent and own.get("found_inf") is self._lent[0]:
            own["found_inf"] = self._lent[1]
            if own["found_inf"] is None:
                del own["found_inf"]

    def _lend(self, optimizer: Optimizer, found: Tensor) -> None:
        theirs = vars(optimizer).get("found_inf")
        found = found.to(theirs.device) + theirs if isinstance(theirs, Tensor) else found
        self._lent, optimizer.found_inf = (found, theirs), found


def _can_overwrite(old: Tensor | None, new: Tensor) -> bool:
    """DDP's buckets and CUDA graphs hold on to a gradient's memory, so it stays where it is."""
    return (
        old is not None
        and old.layout == new.layout == torch.strided
        and not shards.is_sharded(old)
        and old.untyped_storage() is not new.untyped_storage()
    )
