"""What a step needs to know of a Keras optimizer, and each variable's name."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence

import keras

from gradwatch.backends.keras.aliases import Model, Optimizer, Variable
from gradwatch.backends.keras.others import internals
from gradwatch.backends.patches import Patches
from gradwatch.chain.arrays import Array
from gradwatch.chain.wrappers import OWN_CLIPS, Accumulate, OwnClip
from gradwatch.events.manifest import OptimizerInfo


def innermost(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizers_in(model: Model) -> dict[str, Optimizer]:
    """Those among a model's attributes, by name. A loss scaler hides its inner one."""
    found = {k: v for k, v in vars(model).items() if isinstance(v, keras.optimizers.Optimizer)}
    hidden = {id(innermost(v)) for v in found.values() if innermost(v) is not v}
    names = {id(v): name for name, v in reversed(found.items()) if id(v) not in hidden}
    return {name: optimizer for name, optimizer in found.items() if name in names.values()}


def own_stages(inner: Optimizer) -> tuple[list[Accumulate], list[OwnClip]]:
    """What Keras does by itself, before a chain and after it."""
    steps = inner.gradient_accumulation_steps
    limits = [(option, getattr(inner, option)) for option in OWN_CLIPS]
    return (
        [Accumulate(steps, "mean", "gradient_accumulation_steps")] if steps else [],
        [OwnClip(option, float(limit)) for option, limit in limits if limit and limit > 0][:1],
    )


def clipped(inner: Optimizer, gradients: Mapping[str, Array]) -> dict[str, Array]:
    """By Keras's own code."""
    results = getattr(inner, internals.CLIP)(list(gradients.values()))
    return dict(zip(gradients, results, strict=True))


def loss_scale(optimizer: Optimizer) -> Array | None:
    is_scaled = innermost(optimizer) is not optimizer or optimizer.loss_scale_factor is not None
    return keras.ops.convert_to_tensor(optimizer.scale_loss(1.0), "float32") if is_scaled else None


def is_overwritten(variable: Variable) -> bool:
    """Such a variable, a float8 scale for one, gets a new value in place of a gradient."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def handing_over(inner: Optimizer, pairs: Sequence[tuple[Array | None, Variable]]) -> Patches:
    """In the block, the optimizer takes these in place of the gradients that it has worked out.

    So its loss scaler and its accumulation still see what the step gave it. None drops a variable.
    """
    clip, update, decay = (
        getattr(inner, n) for n in (internals.CLIP, internals.UPDATE, internals.DECAY)
    )
    kept = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
    ids, patches = {id(variable) for _, variable in kept}, Patches()
    patches.set(inner, internals.CLIP, lambda own: clip([gradient for gradient, _ in kept]))
    patches.set(inner, internals.DECAY, lambda own: decay([v for v in own if id(v) in ids]))
    patches.set(
        inner, internals.UPDATE, lambda grads, _, rate: update(grads, [v for _, v in kept], rate)
    )
    return patches


def describe(inner: Optimizer) -> OptimizerInfo:
    try:
        with warnings.catch_warnings(action="ignore"):  # of saving a rate that is a lambda
            config = inner.get_config()
    except (NotImplementedError, TypeError, ValueError, RuntimeError):
        config = {k: v for k, v in vars(inner).items() if not k.startswith("_")}
    plain = {
        key: value
        for key, value in config.items()
        if value is None
        or type(value) in (bool, int, str)
        or (type(value) is float and math.isfinite(value))
    }
    return OptimizerInfo(type(inner).__name__, {k: v for k, v in plain.items() if k != "name"})


class Names:
    """As on TensorFlow: the path of layers below the model, or with no model the variable's own."""

    def __init__(self, model: Model) -> None:
        if model is not None and not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras model, but got {model!r}.")
        self._model = model
        self.variables: dict[str, Variable] = {}
        self._by_id: dict[int, str] = {}

    def of(self, variables: Sequence[Variable]) -> list[str]:
        if any(id(variable) not in self._by_id for variable in variables):
            known = () if self._model is None else _paths(self._model, "")
            for variable, path in (*known, *((variable, variable.path) for variable in variables)):
                self._add(variable, path)
        return [self._by_id[id(variable)] for variable in variables]

    def _add(self, variable: Variable, path: str) -> None:
        name, count = path, 1
        while id(variable) not in self._by_id and name in self.variables:
            count += 1
            name = f"{path}#{count}"
        self.variables.setdefault(self._by_id.setdefault(id(variable), name), variable)


def _paths(layer: Model, prefix: str) -> Iterator[tuple[Variable, str]]:
    """Sublayers come first, so what is left of a layer's weights is its own."""
    for sublayer in internals.sublayers(layer):
        yield from _paths(sublayer, f"{prefix}{sublayer.name}/")
    yield from ((variable, prefix + variable.name) for variable in layer.weights)
