"""The seam: what the host asks of a framework, and the rows that it gets back.

A *call* is one call of the optimizer. A backend counts them from 0, and the host numbers the steps.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gradwatch._version import VERSION
from gradwatch.chain.plan import make_plan
from gradwatch.chain.processors import GradientProcessor
from gradwatch.events.block import Floats, Records
from gradwatch.events.manifest import Audit, Manifest, OptimizerInfo, Tap, VariableInfo

# One for each call. What a call does not have, such as a loss scale, is NaN.
FACTS = np.dtype(
    [
        ("call", "f8"),
        ("iterations_before", "f8"),  # the optimizer's own counter
        ("iterations", "f8"),
        ("outcome", "f8"),
        ("learning_rate", "f8"),
        ("loss_scale", "f8"),
        ("check", "f8"),  # the stage of the failed check that is nearest its limit, or -1
        ("streak", "f8"),  # its failures in a row
        ("tripped", "f8"),  # whether this call brought it to the limit
    ]
)
SUMMARY_BUCKETS = 16
# Down at this loss scale, a gradient that is not finite is a failure, and no ordinary overflow.
LEAST_SCALE = 1.0


class Summary(NamedTuple):
    """What a `SummaryGradient` measured on one call."""

    stage: int
    call: int
    # By variable: its least element, greatest element, sum and norm, and then the buckets.
    values: Mapping[str, Floats]


@dataclass(frozen=True)
class Rows:
    """Calls of one chain on one list of variables, in order."""

    # The same object for all rows of one chain. It may list more variables than these calls had.
    manifest: Manifest
    names: Sequence[str]
    facts: Records  # FACTS [calls]
    norms: Floats  # [calls, positions, variables]
    detail_calls: Floats
    # The total of each of `stats.WEIGHT_STATS`: [detail calls, variables, stats].
    weights: Floats
    # The same for `stats.GRADIENT_STATS`, then the histogram's top exponent and its bins:
    # [detail calls, tapped positions, variables, columns].
    gradients: Floats
    summaries: Sequence[Summary] = ()


class Store(NamedTuple):
    """The key-value store through which several workers found each other."""

    set: Callable[[str, str], object]
    # Waits for a key for that many seconds, and then raises.
    get: Callable[[str, float], str]


class Backend(Protocol):
    """One optimizer. Once it has started, any of this may be called from the drain's thread."""

    # Only their identity matters: it tells a new phase from a new run.
    optimizer: object
    model: object
    # Of several workers only the chief writes. In lockstep, all must raise on the same step.
    is_chief: bool
    in_lockstep: bool

    def start(self, detail_every: int) -> None:
        """Record from the next call on."""

    def number_steps(self, offset: int) -> None:
        """A step's number is that of its call plus `offset`. Detail steps go by it."""

    def variables(self) -> Mapping[str, object]:
        """Those that the optimizer is known to train, by name."""

    def calls(self) -> int:
        """How many have finished."""

    def iterations(self) -> int | None:
        """The counter that the optimizer saves in checkpoints, if it has one of its own."""

    def room(self) -> float:
        """How many calls may pass between two fetches before rows are lost."""

    def fetch(self, before: int) -> Sequence[Rows]:
        """The rows of calls below `before`, each only once."""

    def audit(self, step: int) -> Audit:
        """Which weights are not finite now."""

    def is_holding(self) -> bool:
        """Whether a check has reached its limit, and so holds every update."""

    def release(self) -> None:
        """Let updates through again."""

    def store(self) -> Store | None:
        """The one that all workers share, if there are several. Only `stop_on` asks for it."""


def make_manifest(
    chain: Sequence[GradientProcessor],
    variables: Sequence[VariableInfo],
    optimizer: OptimizerInfo,
    detail_every: int,
    versions: Mapping[str, str],
    dropped: Mapping[int, Collection[str]] | None = None,
) -> Manifest:
    """`dropped` holds, by stage, what users' functions have dropped. The host adds id and phase."""
    names = [variable.name for variable in variables]
    taps = [Tap("raw", 0)]
    for position, stage in enumerate(make_plan(chain, names)):
        if stage.tap:
            hits = set(stage.hits)
            chosen = tuple(column for column, name in enumerate(names) if name in hits)
            taps.append(Tap(stage.tap, position, None if len(chosen) == len(names) else chosen))
    taps.append(Tap("applied", len(chain)))
    plan, versions = make_plan(chain, names, dropped), {"gradwatch": VERSION, **versions}
    return Manifest(0, 0, tuple(variables), tuple(taps), plan, optimizer, detail_every, versions)
