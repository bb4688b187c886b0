"""Traces a step once more with no optimizer in it, runs that, and finds its loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from gradwatch.backends.jax.hook import Hook, listening
from gradwatch.backends.jax.inspection import flax
from gradwatch.backends.jax.inspection.arguments import Batch, Given
from gradwatch.backends.jax.inspection.evaluation import Evaluation, Node, ancestors
from gradwatch.backends.jax.inspection.sites import Site, site_of
from gradwatch.backends.jax.optimizers.call import OptaxCall
from gradwatch.chain.arrays import Array

# Their derivatives use their own result.
_SELF_USING = ("sqrt", "exp", "tanh", "logistic")
_OF_LAYERS = ("dot_general", "conv_general_dilated", "gather")


@dataclass
class _Overhearer:
    """Notes the watched optimizer's gradients, and keeps every optimizer from running."""

    hook: Hook
    gradients: list[Array] = field(default_factory=list)
    trace: object = field(default_factory=core.get_opaque_trace_state)

    def take(self, hook: Hook, call: OptaxCall, state: Any) -> Any:
        if hook is self.hook and core.get_opaque_trace_state() == self.trace:
            self.gradients += [g for g in call.gradients.values() if g is not None]
        return call.tree({}), state


class Rerun:
    """`given` has types for leaves, and `leaves` holds arrays by place. The rest are zeros."""

    def __init__(self, hook: Hook, given: Given, batch: Batch, leaves: Mapping[int, Array]) -> None:
        def step(*flat: Array) -> tuple[list[Array], list[Array]]:
            args, kwargs = given.rebuilt(flat)
            overhearer = _Overhearer(hook)
            with listening(overhearer), flax.naming_layers((args, kwargs)):
                result = given.arguments.function(*args, **kwargs)
            count.append(len(overhearer.gradients))
            return overhearer.gradients, jax.tree.leaves(result)

        count: list[int] = []
        trace = jax.make_jaxpr(step)(*given.leaves)
        evaluation, inputs = Evaluation(), []
        for place, kind in enumerate(given.leaves):
            array = leaves[place] if place in leaves else jnp.zeros_like(kind)
            of_batch = place in batch.names
            inputs.append(
                evaluation.given(array, leaf=place, of_batch=of_batch, of_model=not of_batch)
            )
        outputs = [value.node for value in evaluation.run(trace, inputs)]
        self.gradients, self._returned = outputs[: count[0]], set(outputs[count[0] :])
        self.nodes = evaluation.nodes
        self._sites: dict[tuple[int, ...], Site] = {}

    def site(self, node: Node) -> Site:
        key = tuple(map(id, node.equations))
        if key not in self._sites:
            self._sites[key] = site_of(node.equations)
        return self._sites[key]

    @cached_property
    def forward(self) -> list[Node]:
        """What was computed for the gradients before their backward pass."""
        sites = ((node, self.site(node)) for node in self.nodes if node.equations)
        return [node for node, site in sites if site.is_differentiated and not site.is_backward]

    @cached_property
    def losses(self) -> list[Node]:
        """The numbers at which a forward pass ends, other than metrics made on the side."""
        children: dict[Node, list[Node]] = {}
        for node in self.nodes:
            for parent in node.parents:
                children.setdefault(parent, []).append(node)

        def is_an_end(node: Node) -> bool:
            sites = [self.site(child) for child in children.get(node, ()) if child.equations]
            if node in self._returned or not all(site.is_differentiated for site in sites):
                return True
            own = node.op in _SELF_USING and all(s.calls == self.site(node).calls for s in sites)
            return own or node not in children

        ends = [
            n for n in self.forward if n.is_real and not n.shape and n.of_model and is_an_end(n)
        ]
        # The backward pass sets out from an op of the loss.
        backward = (n for n in sorted(ancestors(self.gradients), key=_order) if n.equations)
        start = next((self.site(n).calls for n in backward if self.site(n).is_backward), None)
        last = {node for node in self.forward if self.site(node).calls == start}
        return [end for end in ends if not last.isdisjoint(ancestors([end]))]

    @cached_property
    def primal(self) -> set[Node]:
        """All that the loss needs. The rest of the forward pass serves only derivatives."""
        return ancestors(self.losses)

    @cached_property
    def layer_ops(self) -> list[Node]:
        """Where a weight meets the batch."""
        return [
            node
            for node in self.forward
            if node.op in _OF_LAYERS
            and node.of_batch
            and any(parent.of_model and not parent.of_batch for parent in node.parents)
        ]


def _order(node: Node) -> int:
    return node.order
