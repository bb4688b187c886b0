"""Reads a head off each loss that a step calls or spells out, in the names of `causes.heads`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwatch.backends.torch.inspection.listening import is_loss_function
from gradwatch.backends.torch.inspection.nests import local, to_numpy
from gradwatch.backends.torch.inspection.probes.activations import (
    first_rows,
    summary_of,
    units_last,
)
from gradwatch.backends.torch.inspection.probes.traces import Trace, Traces
from gradwatch.backends.torch.inspection.sites import located, site_here
from gradwatch.events.inspections import Head, Origin
from gradwatch.recording.measuring.summaries import constant_guess, number

# The name, and whether it takes logits.
_LOSSES: dict[str, tuple[str, bool | None]] = {
    "cross_entropy": ("categorical_crossentropy", True),
    "nll_loss": ("categorical_crossentropy", True),
    "binary_cross_entropy": ("binary_crossentropy", False),
    "binary_cross_entropy_with_logits": ("binary_crossentropy", True),
    "mse_loss": ("mean_squared_error", None),
    "l1_loss": ("mean_absolute_error", None),
    "huber_loss": ("huber", None),
    "smooth_l1_loss": ("huber", None),
    "kl_div": ("kl_divergence", None),
}
_MOST_HEADS = 16


class Heads:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        # Each with its outputs' trace, and whether the loss is known to be their plain mean.
        self.found: list[tuple[Head, Trace, bool]] = []
        # A misuse of a loss that no `Head` can show.
        self.misuse: Origin | None = None
        # The latest difference of outputs and targets, which may become a loss.
        self._difference: tuple[Tensor, Tensor, Tensor] | None = None

    def note(self, name: str, args: Any, kwargs: Any, result: Any, *, is_in_layer: bool) -> None:
        """After a function of torch's has run."""
        if len(self.found) >= _MOST_HEADS or not isinstance(result, Tensor):
            return
        if is_loss_function(name) and (pair := self._pair(args)):
            self._of_function(name, *pair, kwargs, result)
        elif name == "sub" and not is_in_layer and (pair := self._pair(args)):
            self._look_for_broadcast(name, *pair)
            self._difference = (result, *pair) if pair[0].shape == pair[1].shape else None
        elif self._difference and args and args[0] is self._difference[0]:
            is_square = name == "square" or (name == "pow" and _is_two(args[1:]))
            if is_square or name == "abs":
                loss = "mean_squared_error" if is_square else "mean_absolute_error"
                self._add(loss, None, *self._difference[1:], float(result.detach().mean()), False)
            self._difference = None

    def given(self, loss: float | None) -> tuple[Head, ...]:
        """`loss` is the step's own. If that is a sum, no mean loss can be compared with it."""
        return tuple(
            head
            if is_mean or (loss is not None and loss <= 1.05 * (head.value or 0))
            else replace(head, value=None, constant_guess=None)
            for head, _, is_mean in self.found
        )

    def _pair(self, args: Any) -> tuple[Tensor, Tensor] | None:
        """Outputs and targets. Where both come from a model, as in distillation, there are none."""
        if len(args) < 2 or not all(isinstance(part, Tensor) and part.ndim for part in args[:2]):
            return None
        first, second = (self._traces.of(part).is_learned for part in args[:2])
        if first and second and args[0].requires_grad != args[1].requires_grad:
            self._look_for_broadcast("sub", *args[:2])
        is_pair = first != second and args[second].is_floating_point()
        return (args[second], args[first]) if is_pair else None

    def _of_function(
        self, name: str, outputs: Tensor, targets: Tensor, options: Any, result: Tensor
    ) -> None:
        loss, from_logits = _LOSSES.get(name, ("custom", None))
        activation, axis = self._traces.of(outputs).activation, None
        if name in ("nll_loss", "kl_div") and activation in ("softmax", "sigmoid"):
            cause = f"probabilities where {name} takes their logs, from the {activation}"
            advice = "End in F.log_softmax, or use no activation and nn.CrossEntropyLoss."
            origin = Origin(
                "loss", self._traces.of(outputs).layer, name, cause=cause, advice=advice
            )
            self.misuse, loss = self.misuse or located(origin, site_here()), "custom"
        elif name == "nll_loss" and activation != "log_softmax":
            loss, from_logits = (loss, False) if activation == "linear" else ("custom", None)
        elif options.get("log_target"):
            loss = "custom"
        if name in ("cross_entropy", "nll_loss"):
            axis = 1 if outputs.ndim > 1 else 0
        else:
            self._look_for_broadcast(name, outputs, targets)
        if axis is not None and not targets.is_floating_point():
            targets = targets[targets != options.get("ignore_index", -100)]
            loss = loss if loss == "custom" else f"sparse_{loss}"
        reduction = options.get("reduction", "mean")
        count = targets.numel() // (
            outputs.shape[axis] if axis and targets.is_floating_point() else 1
        )
        value = float(local(result.detach()).sum()) / (1 if reduction == "mean" else count or 1)
        is_weighted = any(options.get(key) is not None for key in ("weight", "pos_weight"))
        known = None if is_weighted or loss == "custom" else value
        self._add(loss, from_logits, outputs, targets, known, reduction == "mean", axis)

    def _add(
        self,
        loss: str,
        from_logits: bool | None,
        outputs: Tensor,
        targets: Tensor,
        value: float | None,
        is_mean: bool,
        axis: int | None = None,
    ) -> None:
        trace = self._traces.of(outputs)
        axis = trace.units if axis is None else axis
        targets = units_last(targets, axis if targets.ndim == outputs.ndim else -1)
        guess = None if value is None else constant_guess(loss, to_numpy(first_rows(targets)))
        summaries = summary_of(units_last(outputs, axis)), summary_of(targets)
        shown = None if value is None else number(value)
        head = Head(trace.layer, trace.activation, loss, from_logits, *summaries, shown, guess)
        self.found.append((head, trace, is_mean))

    def _look_for_broadcast(self, name: str, outputs: Tensor, targets: Tensor) -> None:
        """Such as targets of shape (rows,) against outputs of shape (rows, 1)."""
        shapes = tuple(outputs.shape), tuple(targets.shape)
        short, long = sorted(shapes, key=len)
        if self.misuse is None and long == (*short, 1) and math.prod(short) > 1 and short[-1] > 1:
            cause = (
                f"a difference of shapes {shapes[0]} and {shapes[1]}, which pairs each row with all"
            )
            advice = "Give outputs and targets the same shape, with squeeze(-1) or unsqueeze(-1)."
            self.misuse = located(
                Origin("loss", None, name, cause=cause, advice=advice), site_here()
            )


def _is_two(rest: Any) -> bool:
    return len(rest) == 1 and not torch.is_tensor(rest[0]) and rest[0] == 2
