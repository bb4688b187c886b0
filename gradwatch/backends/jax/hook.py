"""What takes the place of an Optax optimizer's `update`."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import optax

from gradwatch.backends.jax import internals, names, routes
from gradwatch.backends.jax.backend import JaxBackend
from gradwatch.backends.jax.optimizers.call import OptaxCall
from gradwatch.backends.jax.optimizers.links import Links, State, multi_steps
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.unwatched import Unwatched
from gradwatch.chain.advice import Advice, Chain
from gradwatch.chain.arrays import Array
from gradwatch.chain.wrappers import Accumulate
from gradwatch.events.manifest import VariableInfo

_TO_WATCH = "Put the loop inside gradwatch.watch, and compile the step with watcher.jit."


class Listener(Protocol):
    """Whoever is tracing the whole step."""

    def take(self, hook: "Hook", call: OptaxCall, state: State) -> tuple[Any, State] | None:
        """Make the call, or leave it to the hook by returning None."""


_LISTENER: contextvars.ContextVar[Listener | None] = contextvars.ContextVar(
    "listener", default=None
)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


class Hook(optax.TransformUpdateExtraArgsFn):  # type: ignore[misc]
    """A chain never changes, as no Optax optimizer does. Attaching more makes a new hook."""

    def __init__(self, inner: Any, attachments: Sequence[Chain]) -> None:
        self.inner, self.attachments = inner, tuple(attachments)
        self.links = Links(inner.update)
        self._attached = [stage for chain in attachments for stage in chain]
        self._own = self.links.stages()
        if multi_steps(inner.update):
            # The chain runs on the total, unless `AccumGradOptimizer` has a place in it.
            own = next(iter(self._own))
            del self._own[own]
            if not any(isinstance(stage, Accumulate) for stage in self._attached):
                self._attached.insert(0, own)
        self.chain = (*self._attached, *self._own)
        self.advice = Advice()
        self.backend: JaxBackend | None = None
        self.unwatched = Unwatched(self.chain, self.advice, _TO_WATCH)
        # Whether a compiled step calls back to the host.
        self.calls_back = False
        self._layouts: dict[object, Layout] = {}
        self._declared: list[str] = []

    def __deepcopy__(self, memo: object) -> Self:
        return self  # as any function

    def init(self, params: Any) -> State:
        self._declared = names.declared(params)
        return self.inner.init(params)

    def __call__(self, updates: Any, state: State, params: Any = None, **extra: Any) -> Any:
        update = self.inner.update
        if not any(map(names.is_real, jax.tree.leaves(updates))):
            return update(updates, state, params, **extra)
        call = OptaxCall(update, self.links, self._arrange, (updates, state, params), extra)
        listener = _LISTENER.get()
        if listener and (result := listener.take(self, call, state)):
            return result
        if self.backend is None or not routes.can_record(call, self.advice):
            return self.unwatched.run(call)
        if internals.is_eager():
            return routes.eagerly(call, self.backend)
        self.calls_back = True
        return routes.by_callback(call, lambda: self.backend, self.unwatched)

    def _arrange(
        self, gradients: Mapping[str, Array], weights: Mapping[str, Array], params: Any
    ) -> Layout:
        found = {name: weights.get(name, gradient) for name, gradient in gradients.items()}
        key = tuple((name, array.shape, array.dtype) for name, array in found.items())
        if key not in self._layouts:
            hint = self._declared or names.declared(params)
            order = names.forward_order(gradients, weights, hint)
            variables = [VariableInfo(n, found[n].shape, found[n].dtype.name) for n in order]
            self._layouts[key] = layout = Layout(self._attached, self._own, variables)
            self.advice.on_patterns(layout.chain, layout.plan, sorted(order))
            self.advice.on_hits(layout.chain, layout.plan)
        return self._layouts[key]
