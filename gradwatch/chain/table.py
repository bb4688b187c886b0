"""A plan as the `rules()` table."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from gradwatch.chain.plan import Stage

_COLUMNS = {
    "stage": "int64",
    "processor": "object",
    "pattern": "object",
    "variable": "object",
    "status": "object",
    "factor": "float64",
    "steps_seen": "int64",
    "steps_changed": "int64",
    "mean_factor": "float64",
}


class Effect(NamedTuple):
    """What a stage did to a variable: on how many steps it saw it, and how it changed the norm."""

    steps_seen: int = 0
    steps_changed: int = 0
    mean_factor: float = math.nan


def rules_table(
    plan: Sequence[Stage], effects: Mapping[tuple[int, str], Effect] | None = None
) -> pd.DataFrame:
    """A row for each stage, pattern and variable. `effects` is keyed by stage and variable.

    With no `effects`, as before training, `mean_factor` is the factor that was asked for.
    """
    rows = []
    for index, stage in enumerate(plan):
        for rule in stage.rules:
            factor = math.nan if rule.factor is None else rule.factor
            for variable, status in rule.rows():
                effect = Effect()
                if variable is not None and status != "shadowed":
                    planned = Effect(mean_factor=factor)
                    effect = planned if effects is None else effects.get((index, variable), effect)
                rows.append(
                    (index, stage.processor, rule.pattern, variable, status, factor, *effect)
                )
    return pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)
