"""Whether an op made its NaN or Inf, or passed on that of an input, and of which.

The first op with an Inf is often innocent, as a mask is. So an op whose inputs are not finite is
asked whether it still fails once they are repaired.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.replay.faults import Failure
from gradwatch.backends.torch.inspection.replay.ops import Op
from gradwatch.recording.faults import HARMLESS, Fault


@dataclass(frozen=True, eq=False)
class Birth:
    op: Op
    has_nan: bool
    rows: list[int] = field(default_factory=list)
    # None for a tensor from outside the step, which is then `source`.
    fault: Fault | None = None
    source: torch.Tensor | None = None
    # Whether it is an Inf that the program spells out.
    is_meant: bool = False


class Tainted(NamedTuple):
    """An input that is not finite."""

    tensor: torch.Tensor
    birth: Birth
    is_learned: bool


# Runs the op again with these inputs repaired. None if it cannot, as with random numbers.
Repeat = Callable[[Collection[torch.Tensor]], torch.Tensor | None]


def is_finite(tensor: torch.Tensor) -> bool:
    values = internals.stored_values(tensor)
    is_plain = values.layout == torch.strided and not values.is_nested and not values.is_meta
    is_inexact = values.is_floating_point() or values.is_complex()
    if not (is_plain and is_inexact and values.element_size() > 1):
        return True
    return bool(values.sum().isfinite() or values.isfinite().all())


def has_nan(tensor: torch.Tensor) -> bool:
    return bool(internals.stored_values(tensor).isnan().any())


def repaired(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(HARMLESS, HARMLESS, HARMLESS)


def source_of(failure: Failure, inputs: Sequence[Tainted], repeat: Repeat) -> Birth | None:
    """None if the op fails by itself. A meant Inf is the source only if there is no other."""
    if not inputs:
        return None
    suspects = list(dict.fromkeys(each.birth for each in sorted(inputs, key=_rank)))
    if len(suspects) == 1 and suspects[0].has_nan:
        return suspects[0]
    if failure.is_masked_row and not any(birth.has_nan for birth in suspects):
        return None

    def fails_with(spared: Birth | None) -> bool | None:
        output = repeat([each.tensor for each in inputs if each.birth is not spared])
        return None if output is None else not is_finite(output)

    # Values that are too large overflow in one op after another, each of which fails alone.
    is_chain = any(
        b.has_nan or (b.fault and b.fault.overflowed and b.op.is_learned) for b in suspects
    )
    if not is_chain and fails_with(None):
        return None
    unmeant = [birth for birth in suspects if not birth.is_meant]
    harmful = (birth for birth in unmeant if len(suspects) == 1 or fails_with(birth))
    return next(harmful, (unmeant or suspects)[0])


def _rank(each: Tainted) -> tuple[bool, bool, bool, int]:
    """A NaN among the targets may be a gap that a mask will hide, but not one in the outputs."""
    birth = each.birth
    is_learned = each.is_learned if birth.has_nan else birth.op.is_learned
    return birth.is_meant, not is_learned, not birth.has_nan, birth.op.order
