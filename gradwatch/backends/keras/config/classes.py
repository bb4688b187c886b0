"""Which Keras optimizer a config asks for, and with which arguments."""

import inspect
import re
from collections.abc import Mapping

import keras

from gradwatch.backends.keras.aliases import Optimizer
from gradwatch.backends.keras.config.values import (
    Section,
    Value,
    as_count,
    as_flag,
    as_number,
    is_flag,
    suggestion,
)
from gradwatch.chain.problems import warn

FLAGS = ("adam", "nadam", "adadelta", "adagrad", "rmsprop")

_TF1_SPELLINGS = {"beta1": "beta_1", "beta2": "beta_2", "use_nesterov": "nesterov"}
_TF1_CLASSES = {"GradientDescent": keras.optimizers.SGD, "Momentum": keras.optimizers.SGD}
# TF1's Momentum has no default, and Keras's, which is 0, would make it plain SGD.
_USUAL_MOMENTUM = 0.9


def choose(
    config: Section, name: object, options: Mapping[str, Value]
) -> tuple[Optimizer, dict[str, Value]]:
    """The class, and all its arguments but the rate. `name` and `options` are the `optimizer`'s."""
    flag = _raised_flag(config)
    cls = _class_named(name or flag or "sgd")
    arguments = _arguments(cls, options)
    fillers: dict[str, float] = {}
    if flag and _class_named(flag) is not cls:
        warn(f"The config's {flag!r} has no effect, since it names an optimizer: remove one.")
    elif flag and not is_flag(config.get(flag)):
        fillers["rho"] = config.number(flag)
    if "optimizer_epsilon" in config:
        fillers["epsilon"] = config.number("optimizer_epsilon")
    if "momentum" in config:
        fillers["momentum"] = config.number("momentum")
    elif _plain(name) == "momentum":
        fillers["momentum"] = _USUAL_MOMENTUM
    taken = defaults(cls)
    if fillers.get("momentum") and "momentum" not in taken:
        fix = "Its 'beta_1' plays that part." if "beta_1" in taken else "SGD and RMSprop do."
        raise ValueError(f"{cls.__name__} takes no 'momentum': remove it from the config. {fix}")
    return cls, {key: value for key, value in fillers.items() if key in taken} | arguments


def defaults(cls: Optimizer) -> dict[str, Value]:
    """The arguments that `cls` takes, itself or through `**kwargs`, each with its default."""
    found: dict[str, Value] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found = {p.name: None if p.default is p.empty else p.default for p in named} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


def _raised_flag(config: Section) -> str | None:
    def is_raised(flag: str) -> bool:
        if flag in ("rmsprop", "adadelta") and not is_flag(config.get(flag, False)):
            if config.number(flag) > 1:
                raise ValueError(f"{config.name(flag)} must be true, or a decay between 0 and 1.")
            return True
        return config.flag(flag)

    raised = [flag for flag in FLAGS if is_raised(flag)]
    if len(raised) > 1:
        raise ValueError(
            f"The config turns on {' and '.join(map(repr, raised))}, "
            "but there is only one optimizer: keep one of them."
        )
    return raised[0] if raised else None


def _class_named(name: object) -> Optimizer:
    if _is_optimizer_class(name):
        return name
    if not isinstance(name, str):
        raise TypeError(
            f"'optimizer' must be a name such as 'adam', or a dict with a 'class', not {name!r}. "
            "To attach a chain to an optimizer that you have, use apply_grad_processors."
        )
    classes = _TF1_CLASSES | {
        known: cls
        for known, cls in vars(keras.optimizers).items()
        # The suffix marks the base class, and wrappers that need another optimizer.
        if _is_optimizer_class(cls) and not known.endswith("Optimizer")
    }
    spellings = {_plain(known): cls for known, cls in classes.items()}
    if _plain(name) not in spellings:
        raise ValueError(f"Unknown optimizer {name!r}. {suggestion(_plain(name), spellings)}")
    return spellings[_plain(name)]


def _is_optimizer_class(value: Value) -> bool:
    return isinstance(value, type) and issubclass(value, keras.optimizers.Optimizer)


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name).lower()).removesuffix("optimizer")


def _arguments(cls: Optimizer, options: Mapping[str, Value]) -> dict[str, Value]:
    taken = defaults(cls)
    del taken["learning_rate"]
    spellings = {old: new for old, new in _TF1_SPELLINGS.items() if new in taken}
    if issubclass(cls, keras.optimizers.RMSprop):
        spellings["decay"] = "rho"
    keys = [*taken, *spellings, "use_locking", "learning_rate_multiplier"]
    section = Section.of(options, f"the options of {cls.__name__}", keys)
    arguments = {}
    for key, value in section.values.items():
        argument = spellings.get(key, key)
        if argument != key and argument in section:
            raise ValueError(f"{key!r} is TF1's spelling of {argument!r}: give only one of them.")
        if argument in taken:
            arguments[argument] = _converted(value, argument, taken[argument], section.name(key))
    return arguments


def _converted(value: Value, argument: str, default: Value, what: str) -> Value:
    """Keras checks few of its arguments, and text in place of a number fails only mid-step."""
    if isinstance(default, bool):
        return as_flag(value, what)
    if argument.endswith(("_steps", "_frequency")):
        return as_count(value, what)
    if argument == "name" or isinstance(default, str) or callable(value):
        return value
    if isinstance(value, list | tuple) and not isinstance(default, int | float):
        return list(value)
    return as_number(value, what)
