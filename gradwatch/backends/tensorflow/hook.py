"""The hook: replaces one method on the optimizer instance, and keeps what is attached to it.

The optimizer's class and variables stay as they were, so a checkpoint holds nothing of ours.
"""

import contextlib
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import tensorflow as tf

from gradwatch.backends.patches import Patches
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.advice import Advice
from gradwatch.backends.tensorflow.aliases import Applied, Gradient, Model, Optimizer, Variable
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.internals import unconverted
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.names import Names, backing, first_copy, forward_order
from gradwatch.backends.tensorflow.optimizers import support
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter, Adjustments, Call, innermost
from gradwatch.backends.tensorflow.step.replicas import Replicas, sum_over_replicas
from gradwatch.backends.tensorflow.step.state import Settings, State
from gradwatch.backends.tensorflow.step.step import Step
from gradwatch.chain import processors as p
from gradwatch.chain.problems import listing
from gradwatch.chain.wrappers import Accumulate, AfterUpdate

_ATTRIBUTE = "_gradwatch"
_DIVERSION: ContextVar[Callable[[Layout, Gradients], None] | None] = ContextVar("to", default=None)


@contextlib.contextmanager
def diverted(instead: Callable[[Layout, Gradients], None]) -> Iterator[None]:
    """While a step is traced for a replay, each optimizer's call goes to `instead`."""
    token = _DIVERSION.set(instead)
    try:
        yield
    finally:
        _DIVERSION.reset(token)


class Hook:
    """An optimizer and the loss scalers around it share one, which records the outermost call."""

    def __init__(self) -> None:
        self.names = Names()
        # The latest model given, even if names were fixed before it.
        self.model: Model = None
        self.settings = Settings()
        self.state: State | None = None
        self.claimed: Literal["fit", "loop"] | None = None
        self.advice = Advice()
        self.saw_no_gradient = False
        # For `watcher.wrap`. Traced steps hold on to it, so it outlives a watcher.
        self.inspector: object = None
        # What each call of `apply_grad_processors` attached, the first to run first.
        self.attachments: list[tuple[p.GradientProcessor, ...]] = []
        self.adapters: dict[int, Adapter] = {}
        self._patches = Patches()
        self._layouts: dict[object, Layout] = {}
        self._inside = False

    @staticmethod
    def find(optimizer: Optimizer) -> "Hook | None":
        hook: Hook | None = getattr(innermost(optimizer), "__dict__", {}).get(_ATTRIBUTE)
        return hook

    @classmethod
    def install(cls, optimizer: Optimizer, model: Model) -> tuple["Hook", Adapter]:
        hook = cls.find(optimizer) or cls()
        adapter = hook.adapters.get(id(optimizer)) or support.make_adapter(optimizer)
        if any(
            (part := cls.find(o)) and part.adapters
            for o in getattr(adapter.inner, "optimizers", ())
        ):
            raise NotImplementedError(
                "gradwatch is attached to a part of this MultiOptimizer, and could not see that "
                "chain from outside. Detach it there, and attach to the MultiOptimizer itself."
            )
        hook._adopt(model)
        adapter.inner.__dict__[_ATTRIBUTE] = hook
        if id(optimizer) not in hook.adapters:
            hook.adapters[id(optimizer)] = adapter
            hook._patches.set(optimizer, adapter.method, _interceptor(optimizer, adapter.method))
        return hook, adapter

    def _adopt(self, model: Model) -> None:
        """The first to attach a pattern, or to take a step, fixes the names."""
        if model is None:
            return
        names = Names(model)
        self.model = model
        patterns = any(not isinstance(stage, Accumulate | AfterUpdate) for stage in self.chain)
        if not (patterns or self.names.variables or self.names.model is not None):
            self.names = names

    def claim(self, by: Literal["fit", "loop"]) -> None:
        """For a watcher, of which there can be one at a time."""
        if self.claimed:
            raise RuntimeError(
                "This optimizer is already being watched. Use one GradWatch or one watch block."
            )
        self.claimed = by

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        if self.state:
            self.state.configure(settings)

    def release(self, added: tuple[p.GradientProcessor, ...] | None) -> None:
        """The watcher leaves, with the chain that it `added`. Traced steps keep their state."""
        self.claimed = None
        self.attachments = [chain for chain in self.attachments if chain is not added]
        if not self.attachments:
            self._patches.close()
            self.adapters.clear()
        if self.settings.watched:
            self.configure(Settings())
        self.settings = Settings()

    def remove(self, optimizer: Optimizer) -> None:
        self._patches.close()
        del innermost(optimizer).__dict__[_ATTRIBUTE]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the optimizer has no hook, just as one that was saved and loaded."""
        return type(None), ()

    @property
    def chain(self) -> tuple[p.GradientProcessor, ...]:
        return tuple(stage for attachment in self.attachments for stage in attachment)

    @property
    def chain_key(self) -> tuple[int, ...]:
        """By identity, since a user's processor may be unhashable. Layouts keep them alive."""
        return tuple(map(id, self.chain))

    def intercept(self, adapter: Adapter, args: Sequence[Any], kwargs: dict[str, Any]) -> Applied:
        if self._inside:
            return adapter.original(*args, **kwargs)
        call = adapter.parse(*args, **kwargs)
        if instead := _DIVERSION.get():
            return self._divert(adapter, call, instead)
        self.saw_no_gradient |= any(gradient is None for gradient, _ in call.pairs)
        if not any(gradient is not None for gradient, _ in call.pairs):
            return self._unrecorded(adapter, call)
        adapter.build(call)
        names = tuple(self.names.of([variable for _, variable in call.pairs]))
        if obstacle := _obstacle(names, call):
            self.advice.on_obstacle(obstacle, refuse=bool(self.chain))
            return self._unrecorded(adapter, call)
        layout = self._layout(adapter, names)
        self.advice.before_step(layout, self.settings.watched)
        context = tf.distribute.get_replica_context()
        if context is None or not tf.distribute.has_strategy():
            return self._step(layout, call, names, None)

        def merged(
            strategy: tf.distribute.Strategy,
            own: list[Gradient],
            summed: list[Gradient],
            clipped: dict[str, Gradient],
        ) -> Applied:
            summed, clipped = tf.nest.map_structure(
                lambda value: strategy.experimental_local_results(value)[0], (summed, clipped)
            )
            return self._step(layout, call, names, Replicas(strategy, own, summed, clipped))

        return context.merge_call(merged, args=tuple(sum_over_replicas(layout, call, names)))

    def _divert(
        self, adapter: Adapter, call: Call, instead: Callable[[Layout, Gradients], None]
    ) -> None:
        variables = [_whole(variable) for _, variable in call.pairs]
        names = tuple(self.names.of(variables))
        scale = adapter.loss_scale() if adapter.takes_scaled_gradients else None
        grads = Gradients.measure(
            dict(zip(names, variables, strict=True)),
            dict(zip(names, (gradient for gradient, _ in call.pairs), strict=True)),
            None if scale is None else tf.cast(scale, tf.float64),
        )
        instead(self._layout(adapter, names), grads)

    def _unrecorded(self, adapter: Adapter, call: Call) -> Applied:
        self._inside = True
        try:
            return adapter.apply(call, call.pairs, Adjustments())
        finally:
            self._inside = False

    def _step(
        self, layout: Layout, call: Call, names: tuple[str, ...], replicas: Replicas | None
    ) -> Applied:
        call = call.with_variables([_whole(variable) for _, variable in call.pairs])
        variables = {name: variable for name, (_, variable) in zip(names, call.pairs, strict=True)}
        if self.state is None or self.state.memory.graph is not current_graph():
            device = first_copy(call.pairs[0][1]).device
            support.check_device(device)
            self.state = State(device, self.settings)
        state = self.state
        # A graph is built before its session exists, so before anyone can say that they watch.
        records = self.settings.watched or state.memory.graph is not None
        buffer = state.buffer(layout, names, self.settings) if records else None
        accumulators, guard = state.accumulators(layout, variables), state.guard(layout)
        self._inside = True
        try:
            latch = self.settings.latch if buffer and not replicas else None
            keeper = latch.keeper(state.memory, [*variables.values()]) if latch else None
            return Step(
                layout, state, call, variables, accumulators, guard, buffer, replicas, keeper
            ).run()
        finally:
            self._inside = False
            self.advice.on_dropped(layout.chain, layout.seen_dropped)

    def _layout(self, adapter: Adapter, names: tuple[str, ...]) -> Layout:
        key = id(adapter.optimizer), self.chain_key, repr([clip for clip, _ in adapter.own_clips()])
        if key not in self._layouts:
            self._layouts[key] = Layout(adapter, self.chain)
        layout = self._layouts[key]
        known = set(layout.columns)
        if not known.issuperset(names):
            every = dict.fromkeys([*self.names.of(adapter.variables()), *names])
            layout.extend(forward_order(self.names, [n for n in every if n not in known]))
            self.advice.on_plan(layout, self.names, self.model)
        return layout


def _obstacle(names: Sequence[str], call: Call) -> str | None:
    """What the optimizer accepts and gradwatch cannot follow, with the fix."""
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        return (
            f"The optimizer got {listing(repeated)} more than once, and would update it as often. "
            "List each variable once, as model.trainable_variables does."
        )
    shapes = {name: backing(v).shape for name, (_, v) in zip(names, call.pairs, strict=True)}
    if shapeless := [name for name, shape in shapes.items() if not shape.is_fully_defined()]:
        return f"The shape of {listing(shapeless)} is not fixed. Give each variable a full shape."
    return None


def _whole(variable: Variable) -> Variable:
    """A variable that was passed into `strategy.run` arrives as one replica's copy."""
    return variable if internals.is_keras_variable(variable) else backing(variable)


def _interceptor(optimizer: Optimizer, method: str) -> types.MethodType:
    """A bound method, which copying or pickling binds to the copy and not to the original."""

    @unconverted
    def intercept(self: Optimizer, *args: Any, **kwargs: Any) -> Applied:
        hook = Hook.find(self)
        if hook is None or id(self) not in hook.adapters:
            return getattr(type(self), method)(self, *args, **kwargs)
        return hook.intercept(hook.adapters[id(self)], args, kwargs)

    intercept.__name__ = method
    return types.MethodType(intercept, optimizer)
