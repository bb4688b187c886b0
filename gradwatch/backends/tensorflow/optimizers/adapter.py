"""What a step needs to know of an optimizer, whichever family it is from."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import tensorflow as tf

from gradwatch.backends.keras_optimizers import describe, innermost, own_clip, settings_of
from gradwatch.backends.tensorflow.aliases import (
    Applied,
    Effects,
    Gradient,
    Optimizer,
    Pair,
    Variable,
)
from gradwatch.chain.plan import Setting
from gradwatch.chain.wrappers import Accumulate, OwnClip
from gradwatch.events.manifest import OptimizerInfo

Pairs = Sequence[Pair]


@dataclass(frozen=True)
class Call:
    """One call of the optimizer."""

    pairs: Pairs
    # Pairs that are no gradients, such as float8 scales. They go through untouched.
    bystanders: Pairs = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    already_reduced: bool = False

    def with_variables(self, variables: Sequence[Variable]) -> "Call":
        return replace(self, pairs=list(zip((g for g, _ in self.pairs), variables, strict=True)))


@dataclass(frozen=True)
class Adjustments:
    """How the optimizer must depart from its usual update, because a chain ran before it."""

    reduced: bool = False
    # Learning rate multipliers, by the `id` of the variable behind each weight.
    multipliers: Mapping[int, float] = field(default_factory=dict)
    # What takes the place of the mean under the optimizer's own accumulation.
    means: Sequence[Gradient | None] | None = None
    # The variables that are left in the update, if any were dropped.
    kept: Sequence[Variable] | None = None


class Adapter(abc.ABC):
    """`optimizer` is the one that the user calls, and `inner` that inside any loss scaler."""

    method: ClassVar[str]
    # Whether gradients arrive multiplied by the loss scale.
    takes_scaled_gradients: ClassVar[bool] = False
    # Whether, under replicas, its own clip acts on each one's gradients and not on their sum.
    clips_before_summing: ClassVar[bool] = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.inner = innermost(optimizer)
        self.original: Callable[..., Applied] = getattr(optimizer, self.method)

    @property
    def workers(self) -> list[Optimizer]:
        """The optimizers that move weights: several inside a `MultiOptimizer`."""
        return list(getattr(self.inner, "optimizers", [self.inner]))

    @abc.abstractmethod
    def parse(self, *args: Any, **kwargs: Any) -> Call: ...

    @abc.abstractmethod
    def apply(self, call: Call, pairs: Pairs, adjustments: Adjustments) -> Applied:
        """Call the optimizer as the user did, but with `pairs`."""

    @abc.abstractmethod
    def build(self, call: Call) -> None:
        """Create the optimizer's variables, which must not happen inside a branch."""

    @abc.abstractmethod
    def counter(self, call: Call | None) -> Variable:
        """The variable that counts updates and is saved in checkpoints.

        With no `call`, it is None unless the optimizer has one of its own.
        """

    @abc.abstractmethod
    def learning_rate(self) -> tf.Tensor | float | None: ...

    def variables(self) -> list[Variable]:
        """All that the optimizer may be called with, if it knows them."""
        return []

    def loss_scale(self) -> tf.Tensor | float | None:
        return None

    @property
    def skips_overflow(self) -> bool:
        return False

    def refused_update(self, before: tf.Tensor, after: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        """Whether the loss scaler skipped a call, given the counter on both sides of it."""
        return ~finite

    def own_accumulation(self) -> Accumulate | None:
        return None

    def own_clips(self) -> list[tuple[OwnClip, Optimizer]]:
        """Each clip that the optimizer does by itself, with the optimizer that does it."""
        return [(clip, worker) for worker in self.workers if (clip := own_clip(worker))]

    def clipped(self, clipper: Optimizer, pairs: Pairs) -> list[Gradient | None]:
        """What one of `own_clips` makes of the gradients."""
        return [gradient for gradient, _ in pairs]

    @contextlib.contextmanager
    def adjusted(self, adjustments: Adjustments) -> Iterator[None]:
        """Surrounds the calls of `apply` on all replicas."""
        yield

    def finish(
        self, call: Call, result: Applied, only_accumulated: tf.Tensor | bool, done: Effects
    ) -> Applied:
        """What the user's call returns. `result` is the optimizer's, unless it ran in a branch."""
        return result

    def settings(self) -> Mapping[str, Setting]:
        return settings_of(self.inner)

    def info(self) -> OptimizerInfo:
        return describe(self.inner, self.settings())
