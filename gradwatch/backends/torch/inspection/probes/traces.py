"""What a probe knows of each tensor: what last changed its values, and what it depends on."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.nests import tensors_in
from gradwatch.backends.torch.inspection.probes import cuts
from gradwatch.events.inspections import Origin

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
_PRODUCTS = ("linear", "bilinear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum")
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "softplus", "softsign"),
    *("sigmoid", "hardsigmoid", "tanh", "softmax", "log_softmax", "exp"),
}
# A probe has these under the names that the checks know.
_RENAMED = {"hardsigmoid": "hard_sigmoid", "exp": "exponential"}
_CLIPS = {(0, 6): "relu6", (-1, 1): "hard_tanh"}
_ONLY_MOVE = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("transpose", "permute", "movedim", "t", "T", "mT", "getitem", "contiguous", "clone"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "detach", "requires_grad"),
}
_CHANNELS_FIRST = {*_CONVOLUTIONS, "batch_norm", "group_norm", "instance_norm"}
_CHANNELS_LAST = {*_PRODUCTS, "layer_norm", "embedding", "lstm", "gru"}


@dataclass(eq=False)
class Trace:
    order: int = -1
    parents: tuple["Trace", ...] = ()
    # The parameter that it is, and whether it depends on any.
    parameter: torch.Tensor | None = None
    is_learned: bool = False
    # If its op passes no gradient back to the parents.
    cut: Origin | None = None
    # The axis of its units.
    units: int = -1
    activation: str | None = None
    # The nearest layer that it came from, and whether these are that layer's very values.
    layer: str | None = None
    is_output: bool = False


class Traces:
    def __init__(self, trained: Collection[torch.Tensor]) -> None:
        self._trained = trained
        self._traces, self._orders = WeakIdKeyDictionary(), itertools.count()
        # The latest value that left torch, which a tensor of unknown birth may be made from.
        self._escaped: tuple[Trace, ...] = ()

    def now(self) -> int:
        return next(self._orders)

    def of(self, tensor: torch.Tensor) -> Trace:
        if (trace := self._traces.get(tensor)) is None:
            if self._is_parameter(tensor):
                trace = Trace(parameter=tensor, is_learned=True)
            else:
                trace = Trace(parents=self._escaped, units=1 if tensor.ndim > 3 else -1)
            self._traces[tensor] = trace
        found: Trace = trace
        return found

    def note(self, name: str, args: Any, kwargs: Any, result: Any, layer: str | None) -> None:
        """After a function of torch's has run, within `layer`."""
        outputs = tensors_in(args[0] if name == "setitem" else result)
        if not outputs and name not in cuts.ESCAPES:
            return
        inputs = tensors_in((args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):  # these take only a shape
            inputs = []
        inputs = inputs[:1] if name.endswith("_as") else inputs
        parents, is_tracked = tuple(map(self.of, inputs)), any(t.requires_grad for t in inputs)
        if is_tracked and not outputs:
            self._escaped = (Trace(parents=parents, cut=cuts.cut_at(name, None, layer)),)
        for output in outputs:
            if self._is_parameter(output):
                continue
            trace = self._traces[output] = self._made(name, args, kwargs, inputs, parents, output)
            is_lost = not output.requires_grad and not internals.is_in_custom_function()
            trace.parents = parents or self._escaped
            trace.cut = cuts.cut_at(name, output, layer) if is_tracked and is_lost else None

    def _is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or tensor in self._trained

    def _made(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        inputs: list[torch.Tensor],
        parents: tuple[Trace, ...],
        output: torch.Tensor,
    ) -> Trace:
        if not parents:
            return Trace(self.now())
        units = _units(name, inputs[0], parents[0].units, output)
        if name in _ONLY_MOVE:
            return replace(parents[0], parameter=None, units=units)
        activation = _RENAMED.get(name, name) if name in _ACTIVATIONS else None
        if name == "hardtanh":
            activation = _CLIPS.get((*args[1:3], kwargs.get("min_val"), kwargs.get("max_val"))[:2])
        elif name == "log" and parents[0].activation == "softmax":
            activation = "log_softmax"
        elif weights_in(name, inputs):
            activation = "linear"
        layer = next((parent.layer for parent in parents if parent.layer), None)
        is_learned = any(parent.is_learned for parent in parents)
        return Trace(
            self.now(), is_learned=is_learned, units=units, activation=activation, layer=layer
        )


def weights_in(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters with which a function mixes its input's features."""
    if name not in _PRODUCTS and name not in _CONVOLUTIONS:
        return []
    bases = map(internals.base_of, inputs)
    return [base for base in bases if isinstance(base, torch.nn.Parameter)]


def _units(name: str, given: torch.Tensor, axis: int, output: torch.Tensor) -> int:
    if name in _CHANNELS_FIRST or name in _CHANNELS_LAST or output.ndim < 3:
        return 1 if name in _CHANNELS_FIRST and output.ndim > 2 else -1
    if name in ("transpose", "permute", "movedim", "mT") and output.layout == torch.strided:
        places = list(zip(output.shape, output.stride(), strict=True))
        return places.index((given.shape[axis], given.stride(axis)))
    return axis if output.ndim == given.ndim else -1
