"""All that gradwatch attaches to one optimizer: step hooks, which run the chain around `step`."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, support
from gradwatch.backends.torch.names import optimizer_names
from gradwatch.backends.torch.pausing import is_paused
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.step.handover import Handover
from gradwatch.backends.torch.step.pipeline import Decision, Pipeline
from gradwatch.chain.advice import Advice, Chain
from gradwatch.chain.plan import make_plan
from gradwatch.events.block import Outcome

_ATTRIBUTE = "_gradwatch"
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Observer(Protocol):
    """A watcher's part in a step."""

    # It turns an error into a warning.
    harmless: AbstractContextManager[None]

    def decide(self, loss_scale: Tensor | None, overflow: Tensor | bool) -> Decision: ...

    def finish(self, decision: Decision) -> None: ...


class Hook:
    """It lies on the optimizer, whose pickles, copies and state dicts all leave it out."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.model: Module | None = None
        # What each call of `apply_grad_processors` attached, the first to run first.
        self.attachments: list[Chain] = []
        self.observer: Observer | None = None
        self.is_claimed = False
        self.advice = Advice()
        self.names: dict[str, Tensor] = {}
        self.pipeline = Pipeline((), (), self.advice)
        self._known: list[tuple[int, bool]] = []
        # What `trained` last gave.
        self.variables: dict[str, Tensor] = {}
        self._depth = 0
        self._decision: Decision | None = None
        self._handover = Handover({})
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
        ]

    @staticmethod
    def find(optimizer: Optimizer) -> "Hook | None":
        hook: Hook | None = vars(optimizer).get(_ATTRIBUTE)
        return hook

    @classmethod
    def install(cls, optimizer: Optimizer, model: Module | None) -> "Hook":
        """The first to attach a chain fixes the names, so watching never changes what it hits."""
        hook = vars(optimizer)[_ATTRIBUTE] = cls.find(optimizer) or cls(optimizer)
        if model is not None and hook.model is None and not hook.attachments:
            hook.model, hook._known = model, []
        hook.trained()
        return hook

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer()

    def remove_if_idle(self) -> None:
        if not (self.attachments or self.is_claimed):
            self._handover.take_back(self.optimizer)
            for handle in self._handles:
                handle.remove()
            vars(self.optimizer).pop(_ATTRIBUTE, None)

    def rebuild(self) -> None:
        """After a change to `attachments`, or to the optimizer's parameters."""
        chain = tuple(stage for attached in self.attachments for stage in attached)
        names = list(self.names)
        if list(map(id, chain)) == list(map(id, self.pipeline.chain)):
            self.pipeline.match(names)
        else:
            self.pipeline = Pipeline(chain, names, self.advice)
        plan = make_plan(chain, names)
        self.advice.on_patterns(chain, plan, names, self._hint)
        self.advice.on_hits(chain, plan)

    def _hint(self, pattern: str) -> str:
        return "Pass model= to name the parameters." if self.model is None else ""

    def trained(self) -> dict[str, Tensor]:
        """The parameters that are not frozen. It is the same object until they change."""
        parameters = support.parameters_of(self.optimizer)
        known = [(id(p), p.requires_grad or p.grad is not None) for p in parameters]
        if known != self._known:
            names = optimizer_names(self.optimizer, self.model)
            is_new = list(names) != list(self.names)
            self._known, self.names, live = known, names, dict(known)
            self.variables = {name: p for name, p in names.items() if live[id(p)]}
            if is_new:
                self.rebuild()
        return self.variables

    def gradients(self, loss_scale: Tensor | None = None) -> Gradients:
        return Gradients.measure(self.variables, self.unmeasured(), loss_scale)

    def unmeasured(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self.variables.items()}

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if is_paused():
            return None
        # An exception in the last step may have left the depth raised.
        is_nested = self._depth and internals.is_inside_own_step(optimizer)
        self._depth = self._depth + 1 if is_nested else 1
        if is_nested:
            return None
        self._decision = None
        self._handover.take_back(optimizer)
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": self._followed(closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed(args[1]), *args[2:]), kwargs
        self._before_update()
        return None

    def _followed(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The gradients come only with the closure. Of several calls, the first is the step."""

        def followed() -> Any:
            if self._decision:
                self._handover.show_hidden()
            loss = closure()
            if self._decision is None:
                self._before_update()
            elif self.pipeline.chain:
                with torch.set_grad_enabled(False):
                    applies = self._decision.outcome == Outcome.APPLIED
                    self._handover.give(self.pipeline.again(self.gradients()) if applies else None)
            return loss

        return followed

    def _before_update(self) -> None:
        with torch.set_grad_enabled(False):
            if not self.trained():
                return
            if self.pipeline.chain:
                self._decision, self._handover = self._decide(), Handover(self.variables)
                self._handover.begin(self.optimizer, self._decision)
            elif self.observer:
                with self.observer.harmless:
                    self._decision = self._decide()

    def _decide(self) -> Decision:
        """A fused optimizer gets the gradients still scaled, and skips an overflow by itself."""
        own = vars(self.optimizer)
        loss_scale, found_inf = own.get("grad_scale"), own.get("found_inf")
        overflow = False if found_inf is None else found_inf
        if self.observer:
            return self.observer.decide(loss_scale, overflow)
        return self.pipeline.decide(self.gradients(loss_scale), None, overflow)

    def _after_step(self, *arguments: object) -> None:
        if is_paused() or not self._depth:
            return
        self._depth -= 1
        if self._depth or self._decision is None:
            return
        decision, self._decision = self._decision, None
        self._handover.show_hidden()
        self._handover.take_back(self.optimizer)
        with torch.set_grad_enabled(False):
            self.pipeline.finish(decision)
            if self.observer:
                self.observer.finish(decision)
