"""Runs a failed step again, and says where its NaN was born."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradwatch.backends.jax.hook import Hook
from gradwatch.backends.jax.inspection import blame
from gradwatch.backends.jax.inspection.arguments import Batch, Given
from gradwatch.backends.jax.inspection.evaluation import LimitError, Node, ancestors
from gradwatch.backends.jax.inspection.tracing import Rerun
from gradwatch.chain.arrays import Array
from gradwatch.chain.dialects import JAX
from gradwatch.events.inspections import Origin, Where
from gradwatch.recording.faults import MOST_ROWS, STEEP, in_batch, in_weight, unknown


def replay(hook: Hook, given: Given, batch: Batch, leaves: Mapping[int, Array]) -> Origin:
    try:
        rerun = Rerun(hook, given, batch, leaves)
    except LimitError as error:
        return unknown(f"the step could not be replayed, since {error}")
    if not rerun.gradients:
        advice = "Call the optimizer in the step itself, outside any scan, cond or inner jit."
        return unknown("the replay met no call of the optimizer", advice)
    for suspects in (rerun.losses, rerun.gradients):
        if failed := [node for node in suspects if node.failed]:
            node = blame.culprit(min(failed, key=lambda n: n.order), blame.meant_ones(rerun.nodes))
            return _Describer(rerun, given, batch).origin(node, suspects is rerun.losses)
    advice = "The failure depends on XLA's own rounding, or on a value from outside the step."
    return unknown("the step came out finite when it was replayed", advice)


@dataclass(frozen=True)
class _Describer:
    rerun: Rerun
    given: Given
    batch: Batch

    def origin(self, node: Node, in_loss: bool) -> Origin:
        if node.leaf in self.batch.names:
            part = self._kind({node.leaf})
            return in_batch(part, self._rows(node), has_nan=node.has_nan, reached_loss=in_loss)
        if node.leaf is not None:
            return in_weight(*self.given.weight_at(node.leaf), "any other code that sets it")
        if node.op is None:
            return unknown("a constant of the step holds NaN or Inf")
        rerun, site = self.rerun, self.rerun.site(node)
        if node.op == "gather" and not any(parent.failed for parent in node.parents):
            return site.placing(self._of_index(node))
        where: Where = "backward"
        if in_loss or not site.is_differentiated:
            where, op, fault = self._part(node), node.op, blame.forward_fault(node)
        elif node in rerun.primal:
            op, fault = node.op, blame.WORDING.guarded(blame.forward_fault(node))
        else:
            forward = self._differentiated_at(node)
            op, site = forward.op or node.op, rerun.site(forward)
            fault = blame.backward_fault(op, node)
            if forward.failed and forward is not node:
                fault = blame.WORDING.guarded(blame.forward_fault(forward))
        return site.placing(Origin(where, op=op, rows=self._rows(node), **fault._asdict()))

    def _differentiated_at(self, node: Node) -> Node:
        """The forward op whose derivative `node` is part of. One call may have made several."""
        site, steep = self.rerun.site(node), list(STEEP)
        made = [n for n in self.rerun.primal if n.equations and n.order < node.order]
        alike = [
            n
            for n in made
            if (s := self.rerun.site(n)).calls == site.calls and s.layer == site.layer
        ]

        def likelihood(other: Node) -> tuple[object, ...]:
            rank = steep.index(other.op) if other.op in steep else len(steep)
            return -rank, other.op == node.op, other.order

        return max(alike, key=likelihood, default=node)

    def _part(self, node: Node) -> Where:
        """It is in the loss if it follows the last layer, in a function that calls no layer."""
        rerun, site = self.rerun, self.rerun.site(node)
        if not site.is_differentiated and node not in rerun.primal:
            made_of = ancestors([node])
            if any(n.equations and rerun.site(n).is_backward for n in made_of):
                return "backward"  # the user's own work on the gradients
        if site.layer or not rerun.layer_ops or node in ancestors(rerun.layer_ops):
            return "forward"
        of_model = set().union(*(rerun.site(op).functions for op in rerun.layer_ops))
        of_loss = set().union(*(rerun.site(loss).functions for loss in rerun.losses))
        return "forward" if site.functions & (of_model - of_loss) else "loss"

    def _kind(self, leaves: set[int | None]) -> Where:
        """An input is what reaches a layer."""
        if not self.rerun.layer_ops:
            return "targets" if leaves & self.batch.targets else "inputs"
        inputs = {node.leaf for node in ancestors(self.rerun.layer_ops)}
        return "inputs" if leaves & inputs & set(self.batch.names) else "targets"

    def _of_index(self, node: Node) -> Origin:
        """Where an index is out of range, JAX reads a NaN."""
        rows, operand = self._rows(node), node.parents[0]
        if node in self.rerun.layer_ops:
            cause = f"an index outside the table's {operand.shape[0]:,} rows"
            advice = "Give the embedding a row for every id, padding and special tokens included."
            return Origin("inputs", op=node.op, rows=rows, cause=cause, advice=advice)
        if node.parents[1].of_model or not node.parents[1].of_batch:
            cause, advice = "an index that is out of range", "Clip the index, or give it a mode."
            return Origin(self._part(node), op=node.op, rows=rows, cause=cause, advice=advice)
        advice = (
            "Number the classes from 0, and give the last layer a unit for each. For padding, "
            f"{JAX.skip_padding}."
        )
        cause = f"a label outside 0 to {operand.shape[-1] - 1}"
        return Origin("targets", op=node.op, rows=rows, cause=cause, advice=advice)

    def _rows(self, node: Node) -> list[int]:
        """A first axis may also hold the positions of each row, one row after the other."""
        size = self.batch.size
        if (
            node.array is None
            or not (size and node.of_batch and node.shape)
            or node.shape[0] % size
        ):
            return []
        failed = np.isnan(node.array) if node.has_nan else np.isinf(node.array)
        rows: list[int] = np.flatnonzero(failed.reshape(size, -1).any(axis=1)).tolist()
        return rows[:MOST_ROWS]
