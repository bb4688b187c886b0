"""A block: everything recorded for a stretch of steps, as arrays with named columns."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gradwatch.events.stats import GRADIENT_STATS, WEIGHT_STATS

Floats = NDArray[np.float64]
# An array of any other type: records with named fields, steps or a mask.
Records = NDArray[Any]

# In place of a norm: the variable had no gradient here. NaN and Inf mean that an element was so.
ABSENT = -1.0
# In place of an epoch or a batch outside `fit`.
UNKNOWN = -1
HISTOGRAM_BINS = 32
HISTOGRAM_SAMPLE = 4096


class Outcome(enum.IntEnum):
    APPLIED = 0
    ACCUMULATED = 1
    SKIPPED = 2
    OVERFLOW = 3


# One for each step. A float that was not measured is NaN, and the flags tell that from a true NaN.
STEP = np.dtype(
    [
        ("step", "<i8"),
        ("wall_time", "<f8"),
        ("iterations", "<i8"),  # the optimizer's own counter, after the step
        ("epoch", "<i4"),
        ("batch", "<i4"),
        ("outcome", "u1"),
        ("finite", "?"),  # of the raw gradients
        ("detail", "?"),
        ("has_loss", "?"),
        ("loss", "<f8"),
        ("learning_rate", "<f8"),
        ("loss_scale", "<f8"),
        ("global_norm", "<f8"),
        ("applied_norm", "<f8"),  # ABSENT on a step that only accumulated
        ("mean_abs_grad", "<f8"),
        ("mean_abs_weight", "<f8"),
    ]
)

# One for each detail step and variable, at each tap. It means nothing where the norm is ABSENT.
HISTOGRAM_FIELDS = [("top_exponent", "<i2"), ("histogram", "<u2", (HISTOGRAM_BINS,))]
GRADIENT_DETAIL = np.dtype([*((s.name, s.dtype) for s in GRADIENT_STATS), *HISTOGRAM_FIELDS])
# The same for the weights. A value is ABSENT where it was not measured.
WEIGHT_DETAIL = np.dtype([(stat.name, stat.dtype) for stat in WEIGHT_STATS])


@dataclass(frozen=True)
class Block:
    manifest_id: int
    steps: Records  # STEP [steps]
    norms: Sequence[Floats]  # for each position in the chain: [steps, variables]
    gradient_details: Mapping[int, Records]  # by a tap's position: [detail steps, variables]
    weight_details: Records  # [detail steps, variables]

    def part(self, start: int, stop: int) -> "Block":
        """The rows from `start` up to `stop`."""
        details = slice(*(np.count_nonzero(self.steps["detail"][:row]) for row in (start, stop)))
        return Block(
            self.manifest_id,
            self.steps[start:stop],
            [norms[start:stop] for norms in self.norms],
            {position: table[details] for position, table in self.gradient_details.items()},
            self.weight_details[details],
        )


def histogram_edges(top_exponent: Records) -> Floats:
    """The edges of the magnitude bins, along a new last axis.

    The first bin holds exact zeros, and the second all that is too small for the others. Each of
    those spans a factor of two, up to `2 ** top_exponent`. Non-finite elements are in none.
    """
    exponents = top_exponent[..., None].astype(np.int32) + np.arange(-HISTOGRAM_BINS, 1)
    with np.errstate(over="ignore"):
        edges: Floats = np.ldexp(1.0, exponents)
    edges[..., :2] = 0
    return edges


def scaled(norms: Floats, factors: Floats) -> Floats:
    """`norms * factors`, which leaves ABSENT as it is."""
    with np.errstate(all="ignore"):
        product = norms * factors
    product[norms == ABSENT] = ABSENT
    return product


def global_norm(norms: Floats) -> Floats:
    """The norm over the last axis, without overflow. ABSENT where no variable has a gradient."""
    present = np.where(norms == ABSENT, 0.0, norms)
    largest = present.max(axis=-1, initial=0.0)
    unit = np.where(np.isfinite(largest) & (largest > 0), largest, 1.0)
    with np.errstate(over="ignore"):
        total = unit * np.sqrt(np.square(present / unit[..., None]).sum(axis=-1))
    return np.where((norms == ABSENT).all(axis=-1), ABSENT, total)


def joined(parts: Iterable[Records], dtype: DTypeLike) -> Records:
    """`np.concatenate`, of parts that have this `dtype`. There may be none."""
    if not np.dtype(dtype).names:
        return np.concatenate([np.empty(0, dtype), *parts])
    # As plain bytes, records are not copied field by field, which is slow.
    raw = f"V{np.dtype(dtype).itemsize}"
    return np.concatenate([np.empty(0, raw), *(part.view(raw) for part in parts)]).view(dtype)
