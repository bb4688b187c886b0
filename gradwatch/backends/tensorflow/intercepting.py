"""One call of a hooked optimizer: it becomes a `Step`, goes on untouched, or is diverted."""

import contextlib
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Applied, Gradient, Optimizer, Variable
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.internals import unconverted
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.names import backing, first_copy
from gradwatch.backends.tensorflow.optimizers import support
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter, Adjustments, Call
from gradwatch.backends.tensorflow.step.replicas import Replicas, sum_over_replicas
from gradwatch.backends.tensorflow.step.state import State
from gradwatch.backends.tensorflow.step.step import Step
from gradwatch.chain.problems import listing

_DIVERSION: ContextVar[Callable[[Layout, Gradients], None] | None] = ContextVar("to", default=None)
_DRAFTS: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


@contextlib.contextmanager
def diverted(instead: Callable[[Layout, Gradients], None]) -> Iterator[None]:
    """While a step is traced for a replay, each optimizer's call goes to `instead`."""
    token = _DIVERSION.set(instead)
    try:
        yield
    finally:
        _DIVERSION.reset(token)


@contextlib.contextmanager
def noting_drafts() -> Iterator[None]:
    """Inside a trace for `get_concrete_function`, which traces again if this makes a variable."""
    graph = tf.compat.v1.get_default_graph()

    def note(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        variable = create(**options)
        if tf.compat.v1.get_default_graph() is graph and internals.forces_a_retrace(variable):
            _DRAFTS.add(graph)
        return variable

    with tf.variable_creator_scope(note):
        yield


def is_draft() -> bool:
    """Whether the graph that is being traced will never run."""
    return tf.inside_function() and tf.compat.v1.get_default_graph() in _DRAFTS


def interceptor(optimizer: Optimizer, method: str) -> types.MethodType:
    """A bound method, which copying or pickling binds to the copy and not to the original."""

    @unconverted
    def intercept(self: Optimizer, *args: Any, **kwargs: Any) -> Applied:
        hook = Hook.find(self)
        if hook is None or id(self) not in hook.adapters:
            return getattr(type(self), method)(self, *args, **kwargs)
        return _intercept(hook, hook.adapters[id(self)], args, kwargs)

    intercept.__name__ = method
    return types.MethodType(intercept, optimizer)


def _intercept(
    hook: Hook, adapter: Adapter, args: Sequence[Any], kwargs: dict[str, Any]
) -> Applied:
    if hook.is_inside:
        return adapter.original(*args, **kwargs)
    call = adapter.parse(*args, **kwargs)
    if instead := _DIVERSION.get():
        return _divert(hook, adapter, call, instead)
    hook.saw_no_gradient |= any(gradient is None for gradient, _ in call.pairs)
    if not any(gradient is not None for gradient, _ in call.pairs):
        return _unrecorded(hook, adapter, call)
    adapter.build(call)
    names = tuple(hook.names.of([variable for _, variable in call.pairs]))
    if obstacle := _obstacle(names, call):
        hook.advice.on_obstacle(obstacle, refuse=bool(hook.chain))
        return _unrecorded(hook, adapter, call)
    layout = hook.layout(adapter, names)
    hook.advice.before_step(layout, hook.settings.watched)
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy():
        return _step(hook, layout, call, names, None)

    def merged(
        strategy: tf.distribute.Strategy,
        own: list[Gradient],
        summed: list[Gradient],
        clipped: dict[str, Gradient],
    ) -> Applied:
        summed, clipped = tf.nest.map_structure(
            lambda value: strategy.experimental_local_results(value)[0], (summed, clipped)
        )
        return _step(hook, layout, call, names, Replicas(strategy, own, summed, clipped))

    return context.merge_call(merged, args=tuple(sum_over_replicas(layout, call, names)))


def _divert(
    hook: Hook, adapter: Adapter, call: Call, instead: Callable[[Layout, Gradients], None]
) -> None:
    variables = [_whole(variable) for _, variable in call.pairs]
    names = tuple(hook.names.of(variables))
    scale = adapter.loss_scale() if adapter.takes_scaled_gradients else None
    grads = Gradients.measure(
        dict(zip(names, variables, strict=True)),
        dict(zip(names, (gradient for gradient, _ in call.pairs), strict=True)),
        None if scale is None else tf.cast(scale, tf.float64),
    )
    instead(hook.layout(adapter, names), grads)


def _unrecorded(hook: Hook, adapter: Adapter, call: Call) -> Applied:
    hook.is_inside = True
    try:
        return adapter.apply(call, call.pairs, Adjustments())
    finally:
        hook.is_inside = False


def _step(
    hook: Hook, layout: Layout, call: Call, names: tuple[str, ...], replicas: Replicas | None
) -> Applied:
    call = call.with_variables([_whole(variable) for _, variable in call.pairs])
    variables = {name: variable for name, (_, variable) in zip(names, call.pairs, strict=True)}
    if hook.state is None or hook.state.memory.graph is not current_graph():
        device = first_copy(call.pairs[0][1]).device
        support.check_device(device)
        hook.state = State(device, hook.settings)
    state = hook.state
    if is_draft() and not hook.chain:  # a user's stage may make variables, and only now
        return _unrecorded(hook, layout.adapter, call)
    # A graph is built before its session exists, so before anyone can say that they watch.
    records = hook.settings.watched or state.memory.graph is not None
    buffer = state.buffer(layout, names, hook.settings) if records else None
    accumulators, guard = state.accumulators(layout, variables), state.guard(layout)
    hook.is_inside = True
    try:
        latch = hook.settings.latch if buffer and not replicas else None
        keeper = latch.keeper(state.memory, [*variables.values()]) if latch else None
        return Step(
            layout, state, call, variables, accumulators, guard, buffer, replicas, keeper
        ).run()
    finally:
        hook.is_inside = False
        hook.advice.on_dropped(layout.chain, layout.seen_dropped)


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
