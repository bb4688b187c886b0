"""Runs a failed step again, and says where its NaN was born."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Gradient
from gradwatch.backends.tensorflow.inspection import faults
from gradwatch.backends.tensorflow.inspection.batches import Snapshot
from gradwatch.backends.tensorflow.inspection.blame import Birth, Births, culprit
from gradwatch.backends.tensorflow.inspection.evaluation import Evaluation, ancestors
from gradwatch.backends.tensorflow.inspection.tracing import Step, Trace, located
from gradwatch.backends.tensorflow.names import first_copy
from gradwatch.events.inspections import Origin, Where
from gradwatch.recording.backend import LEAST_SCALE
from gradwatch.recording.faults import MOST_ROWS, SECONDS, in_batch, in_weight, unknown
from gradwatch.recording.inspections import Replayed


@dataclass(frozen=True)
class Failed:
    """A step as it was when it failed."""

    # Its tensors, and which of them are targets if the batch's structure tells.
    batch: Sequence[tf.Tensor]
    targets: Sequence[bool] | None
    variables: Snapshot
    # By the id of a variable's handle.
    names: Mapping[int, str]
    xla: bool

    @property
    def size(self) -> int | None:
        return next((int(t.shape[0]) for t in self.batch if t.shape.rank), None)


def replay(trace: Trace, failed: Failed) -> Replayed:
    for step in trace.steps:
        loss = loss_of(trace, step)
        hidden: dict[tf.Operation | None, Birth] = {}
        for fetches, stage in _suspects(step, loss):
            births = Births()
            evaluation = Evaluation(
                trace.graph, births, failed.variables, seconds=SECONDS, exact=True, xla=failed.xla
            )
            fed = enumerate(zip(trace.inputs, failed.batch, strict=True))
            feeds = {name.name: births.of_batch(index, value) for index, (name, value) in fed}
            *values, scale = evaluation.run(feeds, [*fetches, _scale(step, fetches[0])])
            in_loss = fetches[0] is loss
            if not in_loss and step.scale is not None and scale.tensor > LEAST_SCALE:
                break  # an overflow of these gradients is routine
            if found := [value.note for value in values if isinstance(value.note, Birth)]:
                birth = culprit(min(found, key=lambda b: b.order), evaluation)
                origin = _Describer(trace, failed, hidden).origin(birth, in_loss, stage)
                return Replayed(origin, step.optimizer, _read_by(trace, birth))
            hidden = births.by_op if in_loss else hidden
    if not trace.steps:
        return Replayed(unknown("the replay met no call of the optimizer"))
    advice = (
        "The failure depends on something that a replay does not repeat: random numbers with no "
        "seed, state outside the model, or XLA's own rounding."
    )
    return Replayed(unknown("the step came out finite when it was replayed", advice))


def _read_by(trace: Trace, birth: Birth) -> tf.Variable | None:
    handles = [value.tensor for value in birth.inputs[:1]]
    return next((v for v in trace.graph.variables for h in handles if v.handle is h), None)


def loss_of(trace: Trace, step: Step) -> tf.Tensor | None:
    """What the step's gradients were taken of. If they were changed after that, the nearest."""
    ops = ancestors(_tensors(step.gradients))
    targets = (trace.site(op).target for op in reversed(ops))
    found = next((target for target in targets if target is not None), None)
    return trace.losses[-1] if found is None and trace.losses else found


def _suspects(step: Step, loss: tf.Tensor | None) -> Iterator[tuple[list[tf.Tensor], str | None]]:
    """What may have failed, in the order in which it was made, and its stage if any."""
    if loss is not None:
        yield [loss], None
    earlier: set[int] = set()
    for stage, gradients in [(None, step.gradients), *step.stages]:
        if new := [tensor for tensor in _tensors(gradients) if id(tensor) not in earlier]:
            yield new, stage
            earlier.update(map(id, new))


def _scale(step: Step, otherwise: tf.Tensor) -> tf.Tensor:
    return otherwise if step.scale is None else step.scale


def _tensors(gradients: Mapping[str, Gradient | None]) -> list[tf.Tensor]:
    values = (g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients.values())
    return [value for value in values if tf.is_symbolic_tensor(value)]


@dataclass(frozen=True)
class _Describer:
    trace: Trace
    failed: Failed
    # The ops that failed on the way to a finite loss.
    hidden: Mapping[tf.Operation | None, Birth]

    def origin(self, birth: Birth, in_loss: bool, stage: str | None) -> Origin:
        op = birth.op
        if op is None:
            part: Where = "targets" if self._is_target(birth.index) else "inputs"
            return in_batch(part, self._rows(birth), has_nan=birth.has_nan, reached_loss=in_loss)
        if birth.inputs and birth.inputs[0].tensor.dtype == tf.resource:
            return self._of_weights(birth)
        if op.type == "SparseSoftmaxCrossEntropyWithLogits" and (found := self._of_labels(birth)):
            return located(found, op)
        rows, site = self._rows(birth), self.trace.site(op)
        if site.where == "chain":
            cause, advice, _ = faults.forward_fault(birth)
            cause = f"{cause}, in the chain's {stage}"
            return located(Origin("chain", None, op.type, cause=cause, advice=advice), op)
        where: Where = "backward"
        if site.where == "backward":
            fault = faults.backward_fault(site.forward or op, birth)
            if site.forward is not None and (value := self.hidden.get(site.forward)):
                fault = faults.WORDING.guarded(faults.forward_fault(value))
            # A gradient penalty has derivatives of derivatives.
            while site.forward is not None:
                op, site = site.forward, self.trace.site(site.forward)
        elif in_loss or not self._feeds_a_loss(op):
            where, fault = site.where or self._outside_layers(op), faults.forward_fault(birth)
        else:
            fault = faults.WORDING.guarded(faults.forward_fault(birth))
        rows = rows if self._depends_on_batch(op) else []
        return located(Origin(where, site.layer, op.type, rows=rows, **fault._asdict()), op)

    def _of_weights(self, birth: Birth) -> Origin:
        key = id(birth.inputs[0].tensor)
        name = self.failed.names.get(key, "a variable")
        is_kept = any(id(variable.handle) == key for variable, _ in self.failed.variables)
        if not is_kept and self._is_updated(_read_by(self.trace, birth)):
            return unknown(
                "the weights from before that step could not be kept for a replay",
                "Put CheckGradient() first in the chain, which leaves them as they were.",
            )
        layer, _, leaf = name.rpartition("/")
        return in_weight(layer, leaf, "any constraint or callback that sets this weight")

    def _is_updated(self, variable: tf.Variable) -> bool:
        trained = (v for step in self.trace.steps for v in step.variables.values())
        return any(first_copy(v) is variable for v in trained)

    def _of_labels(self, birth: Birth) -> Origin | None:
        logits, labels = (value.tensor for value in birth.inputs)
        classes = logits.shape[-1]
        if not tf.reduce_any(wrong := (labels < 0) | (labels >= classes)):
            return None
        return Origin(
            "targets",
            op="SparseSoftmaxCrossEntropyWithLogits",
            rows=self._rows_in(wrong),
            cause=f"a label outside 0 to {classes - 1}",
            advice="Number the classes from 0, and give the last layer a unit for each. For "
            "padding, pass ignore_class to the loss.",
        )

    def _is_target(self, index: int) -> bool:
        """With no structure to go by, an input is what reaches a layer, or else comes first."""
        if self.failed.targets is not None:
            return self.failed.targets[index]
        before = self._before_layers()
        return self.trace.inputs[index].op not in before if before else index > 0

    def _outside_layers(self, op: tf.Operation) -> Where:
        before = self._before_layers()
        return "loss" if before and op not in before else "forward"

    def _before_layers(self) -> list[tf.Operation]:
        """The layers' ops, and all that they need."""
        forward = (op for op, site in self.trace.sites.items() if site.where == "forward")
        return ancestors([op.outputs[0] for op in forward if op.graph is self.trace.graph])

    def _feeds_a_loss(self, op: tf.Operation) -> bool:
        return op.graph is not self.trace.graph or op in ancestors(self.trace.losses)

    def _depends_on_batch(self, op: tf.Operation) -> bool:
        inputs = {tensor.op for tensor in self.trace.inputs}
        return op.graph is not self.trace.graph or not inputs.isdisjoint(ancestors(op.outputs))

    def _rows(self, birth: Birth) -> list[int]:
        tensor = birth.tensor
        return self._rows_in(tf.math.is_nan(tensor) if birth.has_nan else tf.math.is_inf(tensor))

    def _rows_in(self, failed: tf.Tensor) -> list[int]:
        """A first axis may also hold the positions of each row, one row after the other."""
        size = self.failed.size
        if not size or not failed.shape.rank or failed.shape[0] % size:
            return []
        rows: list[int] = np.flatnonzero(failed.numpy().reshape(size, -1).any(axis=1)).tolist()
        return rows[:MOST_ROWS]
