"""Follows a NaN or an Inf back to the op that made it, and puts that op's fault into words."""

import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax import internals
from gradwatch.backends.jax.inspection.evaluation import Node
from gradwatch.backends.jax.names import is_real
from gradwatch.recording.faults import DOMAINS, HARMLESS, STEEP, Fault, Wording, overflow

WORDING = Wording(
    prefix="jnp.",
    at_least="jnp.maximum(x, {})",
    from_logits="jax.nn.log_softmax, or one of Optax's losses",
    instead_of_exp="jax.nn's softplus, softmax or logsumexp",
    finite_mask="a finite number such as -1e4, and leave out examples that are all padding",
    safe_division="Add a small number to the denominator.",
    of_norms="jnp.linalg.norm and jnp.std take such a root where they are exactly 0, which "
    "optax.safe_norm avoids.",
)


def culprit(failed: Node, meant: set[Node]) -> Node:
    """Go back for as long as repairing an op's inputs would have repaired the op."""
    node = failed
    while suspects := [parent for parent in node.parents if parent.failed and parent not in meant]:
        suspects.sort(key=lambda parent: (not parent.has_nan, parent.order))
        if node.equations and _fails(node, None):
            # Values that are too large overflow in one op after another.
            suspects = [parent for parent in suspects if not parent.has_nan and not node.has_nan]
        elif node.equations:
            suspects = [parent for parent in suspects if _fails(node, parent)] or suspects
        if not suspects:
            break
        node = suspects[0]
    return node


def meant_ones(nodes: list[Node]) -> set[Node]:
    """What the program spells out as NaN or Inf, as a mask does, and each Inf that comes of it."""
    meant: set[Node] = set()
    for node in (node for node in nodes if node.failed):
        sources = [parent for parent in node.parents if parent.failed]
        if not (node.of_batch or node.of_model):
            meant.add(node)
        elif node.leaf is not None and not (node.has_nan or np.any(node.array == np.inf)):
            meant.add(node)  # a mask that was given
        elif sources and not node.has_nan and meant.issuperset(sources) and not _fails(node, None):
            meant.add(node)
    return meant


def _fails(node: Node, spared: Node | None) -> bool:
    """Whether the op still fails in the same way once all its inputs but `spared` are finite."""
    if not node.equations:
        return False
    inputs = [
        jnp.where(jnp.isfinite(array), array, HARMLESS).astype(parent.array.dtype)
        if parent.array is not None and parent is not spared
        else array
        for parent, array in zip(node.parents, node.inputs, strict=True)
    ]
    result = np.asarray(internals.evaluate(node.equations[-1], inputs)[node.index])
    return bool(np.isnan(result).any() if node.has_nan else not np.isfinite(result).all())


def forward_fault(node: Node) -> Fault:
    op, is_nan = node.op or "", node.has_nan
    first, last = (np.asarray(node.inputs[i]) if node.inputs else np.ones(()) for i in (0, -1))
    if op in ("log", "log1p"):
        return WORDING.log(is_nan)
    if op in ("sqrt", "rsqrt"):
        return WORDING.root(is_nan)
    if op in ("div", "rem") and (last == 0).any():
        return WORDING.division(is_nan)
    if op == "pow" and is_nan:
        return WORDING.power(has_nan=True)
    if op in ("pow", "integer_pow") and (first == 0).any() and np.any(_power(node) < 0):
        return WORDING.power(has_nan=False)
    if op in DOMAINS:
        return WORDING.outside_domain(op)
    if is_nan and any(parent.failed for parent in node.parents):
        return WORDING.meant_inf(op, op)
    if op in ("exp", "expm1", "exp2", "sinh", "cosh"):
        return WORDING.exponential(op, node.array.dtype.name)  # type: ignore[union-attr]
    return _overflow(op, node)


def backward_fault(op: str, node: Node) -> Fault:
    """The derivative of `op` failed at `node`, though its value was finite."""
    if op in STEEP and (node.has_nan or min(_magnitudes(node, np.min), default=1) < 1e-6):
        return WORDING.derivative(op)
    return _overflow(f"the derivative of {op}", node)


def _power(node: Node) -> np.ndarray:
    return np.asarray(node.equations[-1].params.get("y", node.inputs[-1]))


def _magnitudes(node: Node, pick: object) -> list[float]:
    arrays = (np.asarray(array) for array in node.inputs if is_real(array) and np.size(array))
    return [float(pick(np.abs(array).astype(np.float64))) for array in arrays]  # type: ignore[operator]


def _overflow(subject: str, node: Node) -> Fault:
    assert node.array is not None
    dtype, largest = node.array.dtype, max(_magnitudes(node, np.max), default=0.0)
    return overflow(subject, node.has_nan, largest, dtype.name, float(jnp.finfo(dtype).max))
