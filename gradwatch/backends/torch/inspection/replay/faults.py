"""Says which fault an op had, in the words of `gradwatch.recording.faults`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradwatch.backends.torch.inspection.nests import tensors_in
from gradwatch.recording.faults import DOMAINS, STEEP, Fault, Wording, overflow

# The kind of an op in a user's hook on a gradient, which is no derivative.
HOOK = "hook"
_LOGS = ("log", "log2", "log10", "log1p", "xlogy", "special_xlog1py", "logit")
_DIVISIONS = ("div", "reciprocal", "floor_divide", "remainder", "fmod", "addcdiv")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")

WORDING = Wording(
    prefix="torch.",
    at_least="x.clamp(min={})",
    from_logits="F.log_softmax, F.cross_entropy or BCEWithLogitsLoss",
    instead_of_exp="F.softplus, softmax or torch.logsumexp",
    finite_mask="a finite number, as in masked_fill(mask, torch.finfo(x.dtype).min)",
    safe_division="Keep the denominator from 0, as in a / b.clamp(min=1e-8).",
    of_norms="For a norm or a distance, torch.linalg.vector_norm has a derivative at 0.",
)
NO_TARGETS = Fault(
    "a mean loss over no targets, since all equal ignore_index",
    "Leave out examples with no label, such as those cut off before their answer.",
)


@dataclass(frozen=True)
class Failure:
    """An op with an output that is not finite."""

    # ATen's name for it, and that of the function which the step called.
    kind: str
    called: str
    # As they were before it ran.
    arguments: Mapping[str, Any]
    output: torch.Tensor
    has_nan: bool

    @property
    def operands(self) -> list[torch.Tensor]:
        return [t for t in tensors_in(self.arguments) if t.layout == torch.strided]

    @property
    def constant(self) -> float | None:
        """A NaN or an Inf that the program spells out."""
        numbers = (value for value in self.arguments.values() if isinstance(value, float))
        return next((number for number in numbers if not math.isfinite(number)), None)

    @property
    def is_masked_row(self) -> bool:
        if self.kind not in ("softmax", "log_softmax") or not self.has_nan:
            return False
        return bool(self.arguments["self"].isneginf().all(self.arguments["dim"]).any())


def ignores_all_targets(kind: str, arguments: Mapping[str, Any]) -> bool:
    is_loss = kind.startswith("nll_loss") and kind.endswith("forward")
    return is_loss and bool((arguments["target"] == arguments["ignore_index"]).all())


def forward_fault(failure: Failure) -> Fault:
    kind, has_nan = failure.kind, failure.has_nan
    if (constant := failure.constant) is not None:
        if has_nan and math.isinf(constant):
            return of_meant_inf(failure)
        return Fault(
            f"{failure.called} with a constant {'NaN' if has_nan else 'Inf'}",
            "Use a finite number there. If it is a mask, see that it never hides a target's class.",
        )
    if found := _outside_the_domain(failure):
        return found
    if failure.is_masked_row:
        return WORDING.masked_row()
    if any(not operand.numel() for operand in failure.operands[:1]):
        return Fault(
            f"{failure.called} of an empty tensor",
            "A mask or a selection chose nothing. Use x.sum() / max(x.numel(), 1) instead.",
        )
    if has_nan and kind in ("std", "var", "std_mean", "var_mean") and _largest(failure) < 1e4:
        return Fault(
            f"{failure.called} of a single value",
            "Pass correction=0, or drop_last=True to the DataLoader if it is a batch of one.",
        )
    if kind in _EXPONENTIALS:
        return WORDING.exponential(kind, _dtype(failure))
    return _overflow(failure.called, failure)


def _outside_the_domain(failure: Failure) -> Fault | None:
    kind, has_nan, arguments = failure.kind, failure.has_nan, failure.arguments
    if kind in _LOGS:
        return WORDING.log(has_nan)
    if kind in ("sqrt", "rsqrt"):
        return WORDING.root(has_nan)
    divisor = arguments.get("other", arguments.get("tensor2", arguments.get("self")))
    if kind in _DIVISIONS and _holds(divisor == 0):
        return WORDING.division(has_nan)
    if kind == "pow" and (
        has_nan or _holds((arguments["self"] == 0) & (arguments["exponent"] < 0))
    ):
        return WORDING.power(has_nan)
    return WORDING.outside_domain(kind) if kind in DOMAINS else None


def of_meant_inf(failure: Failure) -> Fault:
    return WORDING.meant_inf(failure.kind, failure.called)


def backward_fault(kind: str, called: str, failure: Failure) -> Fault:
    """The derivative of the op `kind` failed, though its value was finite."""
    if kind == HOOK:
        fault = forward_fault(failure)
        return fault._replace(cause=f"{fault.cause}, in a hook on a gradient")
    floats = (t for t in failure.operands if t.is_floating_point())
    if kind in _DIVISIONS:
        return WORDING.derivative("div")
    if kind in DOMAINS or (kind in STEEP and (failure.has_nan or any(map(_is_near_zero, floats)))):
        return WORDING.derivative(kind)
    if inner := _outside_the_domain(failure):
        return Fault(f"{inner.cause} in the derivative of {called}", inner.advice)
    return _overflow(f"the derivative of {called}", failure)


def _overflow(subject: str, failure: Failure) -> Fault:
    most = torch.finfo(failure.output.dtype).max
    return overflow(subject, failure.has_nan, _largest(failure), _dtype(failure), most)


def _largest(failure: Failure) -> float:
    floats = [t for t in failure.operands if t.is_floating_point() and t.numel()]
    return max((float(t.nan_to_num(0, 0, 0).abs().max()) for t in floats), default=0.0)


def _is_near_zero(tensor: torch.Tensor) -> bool:
    return _holds(tensor.abs() <= torch.finfo(tensor.dtype).tiny ** 0.5)


def _holds(condition: Any) -> bool:
    return bool(condition.any() if isinstance(condition, torch.Tensor) else condition)


def _dtype(failure: Failure) -> str:
    return str(failure.output.dtype).removeprefix("torch.")
