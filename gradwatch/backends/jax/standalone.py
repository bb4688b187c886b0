"""Processors and stats on plain `(gradient, variable)` pairs, with no optimizer."""

import sys
from typing import Any

import jax.numpy as jnp

from gradwatch.backends.jax import names
from gradwatch.backends.jax.step.gradients import Gradients, distinct
from gradwatch.backends.jax.step.sources import measurable, measuring_dtype
from gradwatch.chain import processors as p
from gradwatch.chain.arrays import Array
from gradwatch.chain.running import run_alone


def process(processor: p.GradientProcessor, grads_and_vars: p.GradsAndVars) -> p.GradsAndVars:
    """An array has no name, so patterns see its place in the list: `0`, `1` and so on."""
    given = {str(place): variable for place, (_, variable) in enumerate(grads_and_vars)}
    gradients = dict(zip(given, (gradient for gradient, _ in grads_and_vars), strict=True))
    return run_alone(processor, Gradients.measure(distinct(given), gradients))


def compute_mean_abs_norm(pairs: p.GradsAndVars) -> tuple[Array, Array]:
    dtype = measuring_dtype([weight for _, weight in pairs])
    means = jnp.array([[jnp.abs(measurable(a, dtype)).mean() for a in pair] for pair in pairs])
    of_gradients, of_weights = means.mean(axis=0)
    return of_gradients, of_weights


def variable_names(tree_or_module: Any) -> list[str]:
    """Those of a tree of weights, of Linen's variables, or of an NNX module's `Param`s."""
    tree, nnx = tree_or_module, sys.modules.get("flax.nnx")
    if nnx and isinstance(tree, nnx.Module):
        tree = nnx.state(tree, nnx.Param)
    elif hasattr(tree, "apply_gradients"):  # a `TrainState`
        tree = tree.params
    elif hasattr(tree, "keys") and hasattr(tree.get("params"), "keys"):
        tree = tree["params"]
    leaves = {name: leaf for name, leaf in names.flattened(tree)[0].items() if names.is_real(leaf)}
    if not leaves:
        raise ValueError(
            f"A {type(tree_or_module).__name__} holds no weights. Pass the tree of parameters, "
            "which for Linen is what model.init returns."
        )
    return names.forward_order(leaves, {}, names.declared(tree))
