"""A probe: one batch's way through the layers and into the loss."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import keras
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.inspection.activations import (
    activation_of,
    producer,
    summarise_layer,
)
from gradwatch.backends.tensorflow.inspection.batches import Snapshot, as_array
from gradwatch.backends.tensorflow.inspection.evaluation import (
    Evaluation,
    UnsupportedError,
    Value,
    ancestors,
)
from gradwatch.backends.tensorflow.inspection.listening import Heard
from gradwatch.backends.tensorflow.inspection.tracing import located
from gradwatch.events.block import Records
from gradwatch.events.inspections import Head, LayerOutput, Origin, Probe, Values
from gradwatch.recording.measuring.summaries import constant_guess, number, summarise

_SECONDS = 30.0
# Of a larger tensor, only the first rows go to the host.
_MOST_ELEMENTS = 1 << 20
_OP_LOSSES = {
    "SoftmaxCrossEntropyWithLogits": "categorical_crossentropy",
    "SparseSoftmaxCrossEntropyWithLogits": "sparse_categorical_crossentropy",
}


@dataclass(frozen=True)
class _Loss:
    name: str
    from_logits: bool | None
    targets: tf.Tensor
    outputs: tf.Tensor
    # Only if it gives the value that training saw.
    function: keras.Loss | None = None


class Prober:
    """Probes batches through one trace of the step, or looks at one eager run of it."""

    def __init__(self, heard: Heard, xla: bool) -> None:
        self._heard, self._xla = heard, xla
        self._graph = heard.inputs[0].graph if heard.inputs else None
        ops = self._graph.get_operations() if self._graph else []
        self._layer_of: dict[tf.Operation, str] = {}
        for call in heard.layers:
            if not isinstance(call.layer, keras.layers.Softmax):
                for op in ops[call.ops]:
                    self._layer_of.setdefault(op, call.path)
        self._losses = list(self._loss_calls()) or list(self._loss_ops(ops))
        heads = {producer(loss.outputs) for loss in self._losses} if self._graph else set()
        self._logits = [
            (path, op.inputs[0])
            for op, path in self._layer_of.items()
            if op.type == "Softmax" and (op.inputs[0].shape.rank or 0) > 2 and op not in heads
        ]
        self._broadcast = next(filter(None, map(self._broadcasts, ops)), None)

    def fits(self, batch: Sequence[tf.Tensor]) -> bool:
        inputs = self._heard.inputs
        return len(inputs) == len(batch) and all(
            given.dtype == taken.dtype and taken.shape.is_compatible_with(given.shape)
            for given, taken in zip(batch, inputs, strict=True)
        )

    def probe(
        self,
        probe: Probe,
        batch: Sequence[tf.Tensor],
        before: Snapshot,
    ) -> Probe:
        """`probe`, with the layers and the heads. `before` stands in for variables."""
        weights = {id(variable.handle): value for variable, value in before}
        layers: dict[str, LayerOutput] = {}
        logits: dict[str, float | None] = {}
        by_tensor: dict[int, list[int]] = {}
        for index, call in enumerate(self._heard.layers):
            by_tensor.setdefault(id(call.output), []).append(index)
        wanted = {id(t) for loss in self._losses for t in (loss.targets, loss.outputs)}
        attention = {id(tensor): path for path, tensor in self._logits}
        kept: dict[int, tf.Tensor] = {}

        def see(tensor: tf.Tensor, value: tf.Tensor) -> None:
            if path := attention.get(id(tensor)):
                logits[path] = number(float(tf.reduce_max(value)))
            for call in (self._heard.layers[index] for index in by_tensor.get(id(tensor), ())):
                layers[call.path] = summarise_layer(call, value, weights, logits.get(call.path))
            if id(tensor) in wanted:
                kept[id(tensor)] = value

        tensors = [call.output for call in self._heard.layers]
        tensors += [t for loss in self._losses for t in (loss.targets, loss.outputs)]
        if self._graph is None:
            for tensor in {id(tensor): tensor for tensor in tensors}.values():
                see(tensor, tensor)
        else:
            self._evaluate(tensors, batch, before, see)
        heads = [
            self._head(loss, kept[id(loss.targets)], kept[id(loss.outputs)])
            for loss in self._losses
            if id(loss.targets) in kept and id(loss.outputs) in kept
        ]
        in_order = [layers[call.path] for call in self._heard.layers if call.path in layers]
        targets = () if heads else probe.targets
        return replace(
            probe, targets=targets, layers=(*in_order,), heads=(*heads,), broadcast=self._broadcast
        )

    def _evaluate(
        self,
        tensors: Sequence[tf.Tensor],
        batch: Sequence[tf.Tensor],
        before: Snapshot,
        see: Callable[[tf.Tensor, tf.Tensor], None],
    ) -> None:
        def observe(
            op: tf.Operation, inputs: Sequence[Value], outputs: Sequence[tf.Tensor]
        ) -> list[None]:
            for tensor, value in zip(op.outputs, outputs, strict=False):
                see(tensor, value)
            return [None] * len(outputs)

        for tensor, value in zip(self._heard.inputs, batch, strict=True):
            see(tensor, value)
        feeds = {t.name: Value(value) for t, value in zip(self._heard.inputs, batch, strict=True)}
        evaluation = Evaluation(self._graph, observe, before, seconds=_SECONDS, xla=self._xla)
        # The layers before an op that must not run twice are all that can be had.
        with contextlib.suppress(UnsupportedError):
            evaluation.visit(feeds, tensors)

    def _loss_calls(self) -> Iterator[_Loss]:
        for call in self._heard.losses:
            function = getattr(call.loss, "fn", type(call.loss).call)
            if type(call.loss).__name__ == "CompileLoss":
                continue
            is_builtin = getattr(function, "__module__", "").startswith("keras.")
            name = getattr(function, "__name__", "") if is_builtin else "custom"
            options = internals.loss_options(call.loss)
            from_logits = bool(options.get("from_logits")) if "crossentropy" in name else None
            if options.get("ignore_class") is not None or options.get("axis", -1) != -1:
                name = "custom"
            yield _Loss(
                name,
                from_logits,
                call.targets,
                call.outputs,
                call.loss if name != "custom" and not call.is_weighted else None,
            )

    def _loss_ops(self, ops: Sequence[tf.Operation]) -> Iterator[_Loss]:
        for op in ops:
            if op.type in _OP_LOSSES:
                yield _Loss(_OP_LOSSES[op.type], True, op.inputs[1], op.inputs[0])

    def _head(self, loss: _Loss, targets: tf.Tensor, outputs: tf.Tensor) -> Head:
        calls = [call for call in self._heard.layers if call.output is loss.outputs]
        path = calls[0].path if calls else None
        if self._graph is not None:
            path = self._layer_of.get(producer(loss.outputs), path)
        layer = next((call.layer for call in self._heard.layers if call.path == path), None)
        value = None
        if loss.function is not None:
            with contextlib.suppress(tf.errors.InvalidArgumentError):  # a label is out of range
                pair = (tf.cast(tensor, loss.function.dtype) for tensor in (targets, outputs))
                value = number(float(tf.reduce_mean(loss.function.call(*pair))))
        return Head(
            path,
            activation_of(loss.outputs, layer),
            loss.name,
            loss.from_logits,
            summary_of(outputs),
            summary_of(targets),
            value,
            constant_guess(loss.name, _first_rows(targets)) if loss.function else None,
        )

    def _broadcasts(self, op: tf.Operation) -> Origin | None:
        """Targets of shape [rows] against outputs of shape [rows, 1], or the reverse."""
        if op.type not in ("Sub", "SquaredDifference") or op in self._layer_of:
            return None
        shapes = [tuple(t.shape) if t.shape.rank in (1, 2) else () for t in op.inputs]
        rows = next((shape[0] for shape in shapes if len(shape) == 1), 1)
        if rows == 1 or set(shapes) != {(rows,), (rows, 1)}:
            return None
        learned = [not self._layer_of.keys().isdisjoint(ancestors([t])) for t in op.inputs]
        if learned[0] == learned[1]:
            return None
        cause = f"a difference of shapes {shapes[0]} and {shapes[1]}, which pairs each row with all"
        advice = "Give outputs and targets the same shape, with reshape or squeeze."
        return located(Origin("loss", None, op.type, cause=cause, advice=advice), op)


def summary_of(tensor: tf.Tensor) -> Values:
    return summarise(_first_rows(tensor), tuple(tensor.shape))


def _first_rows(tensor: tf.Tensor) -> Records:
    size = tensor.shape.num_elements()
    if size > _MOST_ELEMENTS:
        tensor = tensor[: max(1, tensor.shape[0] * _MOST_ELEMENTS // size)]
    return as_array(tensor)
