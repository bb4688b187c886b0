"""Stages that users do not list themselves: optimizer wrappers, and the optimizer's own clip."""

from collections.abc import Callable

from gradwatch.chain import arguments
from gradwatch.chain.arrays import Array
from gradwatch.chain.processors import GradientProcessor

OWN_CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
# Any change between the backward pass and the step that is no clip.
USER_CODE = "user code"
# The stages that are known only by what they are seen to do, so that a run may learn of them late.
OBSERVED = (USER_CODE, "clip_grad_norm_", "clip_grad_value_")


class Accumulate(GradientProcessor):
    """Gather `niter` micro-batches. Later stages see their sum or mean."""

    def __init__(self, niter: int, reduce: str, label: str = "AccumGradOptimizer") -> None:
        self.niter = arguments.whole(niter, "AccumGradOptimizer's niter")
        self.reduce = arguments.one_of(reduce, ("sum", "mean"), "AccumGradOptimizer's reduce")
        self._label = label


class AfterUpdate(GradientProcessor):
    """Call `func(variable)` after each update, and assign the result if `assigns`."""

    def __init__(self, func: Callable[[Array], object], *, assigns: bool) -> None:
        self._label = "VariableAssignmentOptimizer" if assigns else "PostProcessOptimizer"
        self.func = arguments.function(func, f"{self._label}'s func")
        self.assigns = assigns


class OwnClip(GradientProcessor):
    """A clip of the optimizer's, the trainer's or the user's: measured here, and done there.

    `option` is the one of `OWN_CLIPS` that it acts as, and `name` is what its framework calls it.
    """

    def __init__(self, option: str, threshold: float, name: str | None = None) -> None:
        self._option, self._label = option, name or option
        self.threshold = threshold


class UserCode(GradientProcessor):
    """Whatever else a PyTorch loop does to the gradients between `backward` and `step`."""

    _label = USER_CODE


def label(processor: GradientProcessor) -> str:
    """What `rules()` calls this processor."""
    if isinstance(processor, Accumulate | AfterUpdate | OwnClip | UserCode):
        return processor._label
    return type(processor).__name__
