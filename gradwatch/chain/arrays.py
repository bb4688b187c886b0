"""Arithmetic that is written once, for every framework."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, Self, TypeAlias

# A tensor of whichever framework is training.
Array: TypeAlias = Any
# That framework's elementwise functions, under NumPy's names: `abs`, `clip`, `isinf`, `isnan`,
# `not_equal`, `sign`, `sqrt` and `where`. `spikes` lists the few more that it needs.
Math: TypeAlias = Any


class Gradients(Protocol):
    """What a backend lets a processor do. Each method passes over names that have no gradient."""

    @property
    def variables(self) -> Mapping[str, Array]:
        """Every variable of the call."""

    @property
    def by_name(self) -> Mapping[str, Array | None]:
        """What no stage has dropped. None where the loss does not depend on the variable."""

    @property
    def present(self) -> Collection[str]:
        """The variables that have one."""

    def size(self, name: str) -> int: ...

    def without(self, names: Collection[str]) -> Self:
        """These variables are dropped from the update."""

    def scaled(self, factors: Mapping[str, float]) -> Self: ...

    def each_within(self, limits: Mapping[str, float]) -> Self:
        """Each gradient shrunk, if need be, to a norm of its limit."""

    def jointly_within(self, limit: float, names: Collection[str], over: Collection[str]) -> Self:
        """`names` shrunk by the one factor that would bring the norm of `over` down to `limit`."""

    def mapped(
        self, names: Collection[str], func: Callable[[Math, Array, Array], Array], *, dense: bool
    ) -> Self:
        """Each gradient replaced by the elementwise `func(xp, gradient, weight)`.

        Unless it is `dense`, `func` must leave 0 as it is, and gets None for the weight.
        """

    # The rest is for users' own functions, which get the framework's own tensors.

    def given_to(self, func: Callable[[Array, Array], Array], name: str) -> Array:
        """`func(gradient, variable)`. A sparse gradient has each row once."""

    def identity(self, variable: Array) -> int:
        """What tells a variable that a function gives back."""

    def checked(self, result: Array, name: str, who: str) -> Array:
        """`result` as a gradient of that variable. A wrong shape raises, naming `who`."""

    def changed(self, gradients: Mapping[str, Array]) -> Self:
        """With some gradients replaced, and measured again."""
