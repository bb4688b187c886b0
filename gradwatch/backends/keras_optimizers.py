"""What a Keras optimizer shows of itself, on any of Keras's backends. This imports none of them."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from gradwatch.chain.plan import Setting
from gradwatch.chain.wrappers import OWN_CLIPS, Accumulate, OwnClip
from gradwatch.events.manifest import OptimizerInfo

_Optimizer: TypeAlias = Any


def innermost(optimizer: _Optimizer) -> _Optimizer:
    """The one inside a loss scaler, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizers_in(model: object, is_optimizer: Callable[[Any], object]) -> dict[str, _Optimizer]:
    """The optimizers among a model's attributes, by name. A loss scaler hides its inner one."""
    found: dict[str, _Optimizer] = {}
    for name, value in vars(model).items():
        if isinstance(value, Mapping | list | tuple):
            if not name.startswith("_"):
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                found |= {f"{name}_{key}": item for key, item in items if is_optimizer(item)}
        elif is_optimizer(value):
            found[name] = value
    names: dict[int, str] = {}
    for name, optimizer in sorted(found.items(), key=lambda item: innermost(item[1]) is item[1]):
        names.setdefault(id(innermost(optimizer)), name)
    return {name: optimizer for name, optimizer in found.items() if name in names.values()}


def own_accumulation(optimizer: _Optimizer) -> Accumulate | None:
    steps = optimizer.gradient_accumulation_steps
    return Accumulate(steps, "mean", "gradient_accumulation_steps") if steps else None


def own_clip(optimizer: _Optimizer) -> OwnClip | None:
    limits = ((option, getattr(optimizer, option, None)) for option in OWN_CLIPS)
    return next((OwnClip(option, float(at)) for option, at in limits if at and at > 0), None)


def is_overwritten(variable: object) -> bool:
    """Such a variable, a float8 scale for one, gets a new value in place of a gradient."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def settings_of(optimizer: _Optimizer) -> Mapping[str, Setting]:
    try:
        # Keras warns of saving a rate that is a lambda, and nothing is being saved.
        with warnings.catch_warnings(action="ignore"):
            return dict(optimizer.get_config())
    except (NotImplementedError, TypeError, ValueError, RuntimeError):
        # A schedule of the user's own need not have a config.
        return {key: value for key, value in vars(optimizer).items() if not key.startswith("_")}


def describe(optimizer: _Optimizer, settings: Mapping[str, Setting]) -> OptimizerInfo:
    plain = {key: value for key, value in settings.items() if key != "name" and _is_plain(value)}
    return OptimizerInfo(type(optimizer).__name__, plain)


def _is_plain(value: object) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
