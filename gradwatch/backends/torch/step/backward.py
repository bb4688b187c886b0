"""Calls back at the end of each backward pass that gave an optimizer's parameters gradients."""

import contextlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.pausing import is_paused


class BackwardTap:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._latest = torch.compiler.disable(callback), -1
        self._fire_uncompiled = torch.compiler.disable(self._fire)
        self._handles: dict[Tensor, RemovableHandle] = {}

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """A frozen parameter refuses a hook, but keeps one for when it is unfrozen."""
        for parameter in parameters:
            if parameter in self._handles:
                continue
            is_trained = parameter.requires_grad
            # One of integers refuses, and is never trained.
            with contextlib.suppress(RuntimeError), internals.even_if_lazy():
                parameter.requires_grad_(True)
                self._handles[parameter] = parameter.register_post_accumulate_grad_hook(self._fire)
                parameter.requires_grad_(is_trained)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _fire(self, parameter: Tensor) -> None:
        """Turning the compiler off costs more than the rest, so it is done only where it is on."""
        if torch.compiler.is_dynamo_compiling():
            self._fire_uncompiled(parameter)
        elif (current := internals.backward_id()) != self._latest and not is_paused():
            self._latest = current
            if current >= 0:
                internals.after_backward(self._callback)
