"""Runs one stage of a chain on any backend's gradients, users' own functions included."""

import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from gradwatch.chain import processors as p
from gradwatch.chain.arrays import Array, Gradients
from gradwatch.chain.plan import Stage, complaints, is_builtin, make_plan
from gradwatch.chain.problems import warn

_Gradients = TypeVar("_Gradients", bound=Gradients)
_NEED_AN_OPTIMIZER = (
    p.CheckGradient, p.SkipSpikes, p.ScaleUpdate, p.SummaryGradient, p.PrintGradient,
)  # fmt: skip


def run_stage(processor: p.GradientProcessor, stage: Stage, grads: _Gradients) -> _Gradients:
    if not is_builtin(processor):
        return _custom(processor, grads)
    grads = grads.without([name for rule in stage.rules for name in rule.dropped])
    if isinstance(processor, p.MapGradient):
        func, present = _with_variable(processor.func), grads.present
        results = {name: grads.given_to(func, name) for name in stage.hits if name in present}
        return _with_results(grads, results, "MapGradient's function")
    return cast(_Gradients, processor._act(grads, stage))


def run_alone(processor: p.GradientProcessor, grads: Gradients) -> p.GradsAndVars:
    """For `GradientProcessor.process`."""
    if is_builtin(processor) and isinstance(processor, _NEED_AN_OPTIMIZER):
        raise TypeError(
            f"{type(processor).__name__} does more than map gradients, so it needs an optimizer: "
            "attach it with apply_grad_processors(optimizer, [...])."
        )
    names = list(grads.variables)
    plan = make_plan([processor], names)
    for complaint in complaints(plan, names):
        warn(complaint)
    grads = run_stage(processor, plan[0], grads)
    return [(gradient, grads.variables[name]) for name, gradient in grads.by_name.items()]


def newly_dropped(stage: Stage, before: Gradients, after: Gradients) -> frozenset[str]:
    """What a stage has dropped, which must not be all that there was."""
    dropped = frozenset(before.by_name.keys() - after.by_name.keys())
    if dropped and before.present and not after.present:
        raise ValueError(
            f"{stage} dropped every gradient, so nothing would train. "
            "gradwatch.explain(chain, model) shows what each pattern matches."
        )
    return dropped


def wrong_shape(who: str, name: str, given: object, expected: object) -> ValueError:
    return ValueError(
        f"{who} returned shape {given} for {name!r}, whose shape is {expected}. "
        "Return a gradient of the variable's shape, or None to drop it."
    )


def _with_variable(func: Callable[..., Array]) -> Callable[[Array, Array], Array]:
    """A second parameter gets the variable, unless it has a default, as `tf.sign`'s `name` has."""
    try:
        parameters = list(inspect.signature(func).parameters.values())
    except ValueError:
        parameters = []
    positional = [q for q in parameters if q.kind in (q.POSITIONAL_ONLY, q.POSITIONAL_OR_KEYWORD)]
    if len(positional) > 1:
        second = positional[1]
        if second.default is second.empty or second.name in ("var", "variable"):
            return func
    return lambda gradient, variable: func(gradient)


def _custom(processor: p.GradientProcessor, grads: _Gradients) -> _Gradients:
    who = f"{type(processor).__name__}._process"
    result = processor._process([grads.given_to(lambda *pair: pair, n) for n in grads.by_name])
    if result is None:
        raise TypeError(f"{who} returned None: return the list of (gradient, variable) pairs.")
    names = {grads.identity(grads.variables[name]): name for name in grads.by_name}
    new = {names.get(grads.identity(variable), ""): gradient for gradient, variable in result}
    if not new.keys() <= grads.by_name.keys():
        raise ValueError(
            f"{who} returned a variable that it was not given. "
            "Return (gradient, variable) pairs, in that order."
        )
    return _with_results(grads.without(grads.by_name.keys() - new.keys()), new, who)


def _with_results(grads: _Gradients, results: Mapping[str, Array], who: str) -> _Gradients:
    """A gradient that became `None` is a drop."""
    dropped = {name for name in grads.present if results.get(name, True) is None}
    kept = {name: grads.checked(g, name, who) for name, g in results.items() if g is not None}
    return grads.without(dropped).changed(kept)
