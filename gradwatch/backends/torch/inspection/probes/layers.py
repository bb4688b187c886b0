"""The layers of a probe: each module's first output, and the activations that are no modules."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwatch.backends.torch.inspection.nests import tensors_in
from gradwatch.backends.torch.inspection.probes.activations import (
    activation_within,
    own_weight,
    summarise_layer,
    summary_of,
    units_last,
)
from gradwatch.backends.torch.inspection.probes.attention import largest_logit
from gradwatch.backends.torch.inspection.probes.traces import Trace, Traces, weights_in
from gradwatch.events.inspections import LayerOutput, Values
from gradwatch.recording.measuring.summaries import number

# The activations whose units can get stuck.
_DYING, _FLATTENING = ("relu", "relu6"), ("sigmoid", "tanh")
# How many inputs a probe summarises.
MOST_ARRAYS = 8


class Layers:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._layers: dict[str, LayerOutput] = {}
        # By the order of their trace: the names of those that are functions, such as `fc1.relu`.
        self._functions: dict[int, str] = {}
        # The order of each softmax's trace, its layer, and its largest logit.
        self._logits: list[tuple[int, str, float]] = []
        self._mixing: set[Tensor] = set()
        # What enters the first layers that have weights, after any scaling in the step.
        self.inputs: list[Values] = []
        self._fed: set[Trace] = set()

    def begin(self, module: Module, args: Any) -> int:
        is_leaf = not any(True for _ in module.children())
        has_weights = any(True for _ in module.parameters(recurse=False))
        if has_weights and (is_leaf or isinstance(module, torch.nn.MultiheadAttention)):
            for given in tensors_in(args)[:1]:
                if not (trace := self._traces.of(given)).is_learned and trace not in self._fed:
                    self._fed.add(trace)
                    if len(self._fed) <= MOST_ARRAYS:
                        self.inputs.append(summary_of(given))
        return self._traces.now()

    def end(self, module: Module, path: str | None, began: int, result: Any) -> None:
        output = next(filter(_is_activations, tensors_in(result)), None)
        if output is None or "parametrizations" in (path or ""):
            return
        trace = self._traces.of(output)
        is_maker = trace.order > began and not trace.is_output
        if is_maker and (path or not any(True for _ in module.children())):
            trace.layer, trace.is_output = path, True
        if path is None or path in self._layers:
            return
        if is_maker:
            self._layers.pop(self._functions.pop(trace.order, ""), None)
        values = units_last(output, trace.units)
        if getattr(module, "batch_first", True) is False and values.ndim == 3:
            values = values.transpose(0, 1)
        activation = activation_within(module) or (trace.activation if is_maker else None)
        layer = summarise_layer(path, type(module).__name__, activation, values)
        self._layers[path] = replace(layer, **own_weight(module, self._mixing, values.shape[-1]))

    def note(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        result: Any,
        attending: str | None,
        layer: str | None,
    ) -> None:
        """After a function of torch's has run, within `layer`."""
        inputs = tensors_in(args)
        follows_layer = (
            bool(inputs) and name in _FLATTENING and self._traces.of(inputs[0]).is_output
        )
        self._traces.note(name, args, kwargs, result, layer)
        self._mixing.update(weights_in(name, inputs))
        if not (isinstance(result, Tensor) and _is_activations(result)):
            return
        trace = self._traces.of(result)
        is_dying = trace.activation in _DYING and name in (*_DYING, "hardtanh")
        path = f"{trace.layer}.{trace.activation}"
        if (is_dying or follows_layer) and trace.layer and path not in self._layers:
            values = units_last(result, trace.units)
            self._functions[trace.order] = path
            self._layers[path] = summarise_layer(path, name, trace.activation, values)
        if (holder := attending or trace.layer) and name.endswith(("softmax", "attention")):
            with torch.autocast(result.device.type, enabled=False):
                if (logit := largest_logit(name, args, kwargs)) is not None:
                    self._logits.append((trace.order, holder, logit))

    def given(self, heads: Collection[int]) -> tuple[LayerOutput, ...]:
        """`heads` has the orders of their traces. A head that is sure is not stuck."""
        layers = dict(self._layers)
        weighted = [path for path, layer in layers.items() if (layer.fan_in or 0) > 1]
        after_all = list(layers)[list(layers).index(weighted[-1]) :] if weighted else []
        for order, path in self._functions.items():
            if (order in heads or path in after_all) and layers[path].activation in _FLATTENING:
                del layers[path]
        for order, path, logit in sorted(self._logits, key=lambda found: found[2]):
            if order not in heads and path in layers:
                layers[path] = replace(layers[path], max_logit=number(logit))
        return tuple(layers.values())


def _is_activations(tensor: Tensor) -> bool:
    """A scalar is a loss, which a model may return before its logits."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.is_floating_point() and tensor.ndim > 0 and tensor.itemsize > 1
