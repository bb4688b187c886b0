"""Work that only some steps need. On a CPU it is in a branch.

On any other device the host would have to wait for the branch's condition. So there it is done on
every step, which `totals` keeps to one reduction of each array.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gradwatch.backends.jax import internals
from gradwatch.chain.arrays import Array

# XLA stores what these make, whoever reads it.
_STORED = ("dot_general", "conv_general_dilated", "reduce_sum", "scatter-add", "scan", "while")


def on_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


def if_due(due: Array, measure: Callable[[], Any], blank: float) -> Any:
    """What `measure` gives. If it is not `due`, its arrays may be filled with `blank` instead."""
    if not on_cpu():
        # Fused with their readers, these would keep all that they measure until the step's end.
        return jax.lax.optimization_barrier(measure())
    traced = jax.jit(measure)  # so that asking for its shapes does not trace it twice
    shapes = traced.eval_shape()
    return jax.lax.cond(
        due, traced, lambda: jax.tree.map(lambda s: np.full(s.shape, blank, s.dtype), shapes)
    )


def replaced_if(due: Array, new: list[Array], old: list[Array]) -> list[Array]:
    """`old` is donated, and the result takes its place."""
    if not on_cpu():
        return [jnp.where(due, a, b) for a, b in zip(new, old, strict=True)]
    # A branch would copy them on every step. A loop of one turn or none does not.
    looped: tuple[Array, list[Array]] = jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.zeros_like(due), new), (due, old)
    )
    return looped[1]


def for_a_branch(arrays: Sequence[Array]) -> list[Array]:
    """Each array, or if XLA may not have stored it, one that is computed again.

    XLA folds the last elementwise ops of a gradient into the optimizer's, unless a branch reads it
    too. Which products it then fuses with which sums changes, and with that the update's last bit.
    """
    equations, _ = internals.equations_so_far(arrays)
    makers = {variable: equation for equation in equations for variable in equation.outvars}

    def maker_of_input(equation: Any) -> Any:
        first = equation.invars[0]
        return None if isinstance(first, Literal) else makers.get(first)

    def is_stored(array: Array) -> bool:
        maker = makers.get(internals.variable_of(array))
        while maker and maker.primitive.name == "reshape":
            maker = maker_of_input(maker)
        # A dense kernel's gradient. On one device, XLA transposes it within the product.
        is_matrix = array.ndim == 2 and 1 not in array.shape and jax.device_count() == 1
        if maker and maker.primitive.name == "transpose" and is_matrix:
            maker = maker_of_input(maker)
        return maker is None or maker.primitive.name in _STORED

    stored = list(map(is_stored, arrays))
    one = None if all(stored) else jax.lax.optimization_barrier(np.float32(1))
    pairs = zip(arrays, stored, strict=True)
    return [array if kept else array * one.astype(array.dtype) for array, kept in pairs]  # type: ignore[union-attr]
