"""`explain`: what a chain would do, before any training."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from gradwatch._lazy import framework_of, load_reading, load_training
from gradwatch.chain.advice import hidden_spikes
from gradwatch.chain.plan import complaints, make_plan
from gradwatch.chain.problems import warn
from gradwatch.chain.processors import GradientProcessor, check_processors

if TYPE_CHECKING:
    import pandas as pd


def explain(processors: Iterable[GradientProcessor], model_or_names: Any) -> "pd.DataFrame":
    """The `rules()` table for a model, or for a list of names, which needs no framework."""
    tables = load_reading("chain.table", "gradwatch.explain")
    if isinstance(model_or_names, str):
        raise TypeError(f"explain takes a model or a list of names: try [{model_or_names!r}].")
    names = _names_in(model_or_names)
    plan = make_plan(check_processors(processors), names)
    for complaint in (*complaints(plan, names), *hidden_spikes(plan)):
        warn(complaint)
    table: pd.DataFrame = tables.rules_table(plan)
    return table


def _names_in(given: Any) -> list[str]:
    is_model, framework = "trainable_variables" in dir(given), framework_of(given)
    if isinstance(given, Mapping) and _holds_jax_arrays(given):
        framework = "jax"
    if framework in ("torch", "jax") or (framework == "keras" and is_model):
        standalone = load_training(f"{framework}.standalone", "Explaining a model")
        return list(standalone.variable_names(given))
    if not is_model and not isinstance(given, Iterable):
        raise TypeError(f"explain takes a model or a list of names, not {given!r}.")
    names = [] if is_model else list(given)
    if is_model or not all(isinstance(name, str) for name in names):
        naming = load_training("tensorflow.names", "Explaining a model")
        names = naming.trainable_names(given if is_model else names)
    return names


def _holds_jax_arrays(tree: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
