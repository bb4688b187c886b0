"""The graph of a replay: each op, with its layer, its line and the ops that fed it."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.listening import (
    BACKWARD,
    Listener,
    is_loss_function,
    name_of,
)
from gradwatch.backends.torch.inspection.nests import tensors_in
from gradwatch.backends.torch.inspection.replay.faults import HOOK
from gradwatch.backends.torch.inspection.sites import Site, frames, is_users, site_here
from gradwatch.recording.faults import Fault


@dataclass(eq=False)
class Op:
    """An op of the forward or the backward pass, or a tensor that came from outside the step."""

    order: int
    # ATen's name for it, and that of the function which the step called.
    kind: str = ""
    called: str = ""
    parents: list["Op"] = field(default_factory=list)
    # Whether it depends on a parameter, which a mask does not.
    is_learned: bool = False
    layer: str | None = None
    site: Site | None = None
    is_in_loss: bool = False
    # Whether it is a loss that ignored every target. Its sum is then divided by a count of 0.
    has_no_targets: bool = False
    # In the backward pass: the op whose derivative this is a part of.
    forward: "Op | None" = None
    # What was wrong with its value, if it made a NaN or an Inf.
    fault: Fault | None = None


class Tracer(Listener):
    def __init__(
        self,
        paths: Mapping[torch.nn.Module, str | None],
        on_backward: Callable[[list[torch.Tensor], Callable[[], None]], None],
        on_output: Callable[[torch.Tensor], None],
    ) -> None:
        """`on_backward` gets the losses and what runs their pass, `on_output` each layer's."""
        super().__init__(paths)
        self._on_backward, self._on_output = on_backward, on_output
        self.orders = itertools.count()
        self._called = ""
        # The first op after each new node of autograd's, and those nodes' numbers.
        self._makers: list[Op] = []
        self._numbers: list[int] = []

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in BACKWARD:
            return self._on_backward(tensors_in(args[0]), lambda: function(*args, **kwargs))
        self._called = "" if function is torch.autograd.grad else name_of(function)
        try:
            return function(*args, **kwargs)
        finally:
            self._called = ""

    def on_module(self, module: torch.nn.Module, args: Any, run: Callable[[], Any]) -> Any:
        result = run()
        if not self.is_in_loss:
            with internals.unobserved():
                for output in tensors_in(result):
                    if output.ndim:
                        self._on_output(output)
        return result

    def note(self, kind: str, parents: list[Op]) -> Op:
        """The op that is running."""
        called, is_learned = self._called or kind, any(parent.is_learned for parent in parents)
        op = Op(next(self.orders), kind, called, parents, is_learned, self.layer)
        op.is_in_loss = self.is_in_loss or is_loss_function(called)
        node = internals.running_node()
        maker = self._maker_of(node) if node else None
        is_derivative, is_by_hand = _in_the_engine() if maker else (False, False)
        op.site = site_here() if is_by_hand or not is_derivative else None
        if maker and is_derivative:
            op.forward = maker.forward or maker
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                name = node.name().removesuffix("Backward")
                op.forward = Op(op.forward.order, name, name, layer=maker.layer, site=maker.site)
            elif is_by_hand:
                op.forward = Op(op.order, HOOK, kind)
        elif maker:
            op.layer = op.layer or maker.layer
        if not self._numbers or internals.number_of() > self._numbers[-1]:
            self._numbers.append(internals.number_of())
            self._makers.append(op)
        return op

    def _maker_of(self, node: Any) -> Op | None:
        place = bisect.bisect_right(self._numbers, internals.number_of(node))
        return self._makers[place - 1] if place else None


def _in_the_engine() -> tuple[bool, bool]:
    """Whether this is a derivative, and no checkpoint's second pass, and whether the user's own."""
    is_by_hand = False
    for frame in frames():
        if internals.starts_backward(frame):
            break
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            return False, False
        is_by_hand |= is_users(frame.f_code.co_filename)
    return True, is_by_hand


def ancestors(ops: Iterable[Op]) -> set[Op]:
    """With those ops themselves."""
    found = set(ops)
    waiting = list(found)
    while waiting:
        new = set(waiting.pop().parents) - found
        found |= new
        waiting += new
    return found
