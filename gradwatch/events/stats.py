"""Every stat of a variable: its name, what it means, how it is measured and where it is stored.

A row here is all that a new stat needs. Backends, the file, `Run.stats` and the pages follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gradwatch.chain.arrays import Array, Math

_Totals = NDArray[np.float64]


@dataclass(frozen=True)
class Stat:
    name: str
    label: str
    meaning: str
    # What a detail step measures it of. None for a stat that follows from others.
    of: Literal["gradient", "weight", "update"] | None = None
    # How the device makes one total of the elements. A `rare_count` is of what is not finite.
    total: Literal["sum", "count", "rare_count", "largest", "norm"] = "sum"
    # What a sum or a count does to each element first. It must take 0 to 0, or to false.
    each: Callable[[Math, Array], Array] = lambda xp, x: xp.abs(x)
    # The stat, from the total and the number of elements.
    finish: Callable[[_Totals, _Totals], _Totals] = lambda total, size: total
    # The kind of section that holds it in a block. A released section never changes, so a new
    # stat takes a new kind, which older releases pass over.
    section: int = 0
    dtype: str = "<f8"
    # Whether it lies between 0 and 1, and so is never drawn on a logarithmic scale.
    is_share: bool = False

    @property
    def sample_power(self) -> float:
        """A sample's total is the whole's, times its share of the elements to this power."""
        return {"norm": 0.5, "largest": 0}.get(self.total, 1)


def _mean(total: _Totals, size: _Totals) -> _Totals:
    return total / np.maximum(size, 1)


_TABLE = (
    Stat("norm", "Gradient norm", "The L2 norm, on every step"),
    Stat("rms", "Gradient RMS", "The norm over the square root of the size, on every step"),
    Stat(
        "mean_abs", "Mean absolute gradient", "The mean magnitude of the elements",
        "gradient", finish=_mean, section=6,
    ),
    Stat(
        "max_abs", "Largest absolute gradient", "The largest magnitude among the elements",
        "gradient", "largest", section=6,
    ),
    Stat(
        "zero_fraction", "Share of zeros", "The share of elements that are exactly zero",
        "gradient", "count", lambda xp, x: xp.not_equal(x, 0),
        lambda others, size: _mean(size - others, size), section=6, is_share=True,
    ),
    Stat(
        "nan_count", "NaN elements", "How many elements are NaN",
        "gradient", "rare_count", lambda xp, x: xp.isnan(x), section=6, dtype="<i8",
    ),
    Stat(
        "inf_count", "Inf elements", "How many elements are infinite",
        "gradient", "rare_count", lambda xp, x: xp.isinf(x), section=6, dtype="<i8",
    ),
    Stat(
        "weight_norm", "Weight norm", "The L2 norm of the weight, before the update",
        "weight", "norm", section=8,
    ),
    Stat(
        "weight_mean_abs", "Mean absolute weight", "The mean magnitude, before the update",
        "weight", finish=_mean, section=8,
    ),
    Stat(
        "update_norm", "Update norm", "The L2 norm of the change to the weight",
        "update", "norm", section=8,
    ),
    Stat("update_ratio", "Update-to-weight ratio", "The update's norm over the weight's, if not 0"),
)  # fmt: skip

STATS = {stat.name: stat for stat in _TABLE}
NORM_STATS = ("norm", "rms")
# It is no column of `Run.stats`.
UPDATE_RATIO = "update_ratio"
# Measured on detail steps. Those of the weights are the same at every tap.
GRADIENT_STATS = tuple(stat for stat in _TABLE if stat.of == "gradient")
WEIGHT_STATS = tuple(stat for stat in _TABLE if stat.of in ("weight", "update"))
OF_WEIGHTS = tuple(stat for stat in WEIGHT_STATS if stat.of == "weight")
OF_UPDATES = tuple(stat for stat in WEIGHT_STATS if stat.of == "update")
DETAIL_STATS = tuple(stat.name for stat in GRADIENT_STATS + WEIGHT_STATS)
