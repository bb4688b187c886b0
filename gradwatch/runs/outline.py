"""What a run holds, short of the numbers: variables, phases, restarts. See `overview.outline`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradwatch.chain.dialects import KERAS, Dialect
from gradwatch.chain.plan import Stage
from gradwatch.events.inspections import Cut, Replay
from gradwatch.events.manifest import Audit, OptimizerInfo, Tap

RAW, APPLIED = "raw", "applied"


class Variable(NamedTuple):
    """Another tool's log gives at most the size."""

    name: str
    shape: tuple[int, ...] | None = None
    size: int | None = None
    dtype: str | None = None
    sparse: bool = False


class Restart(NamedTuple):
    """Training was taken up again at `step`, by `attempt`."""

    step: int
    attempt: int


class Overlap(NamedTuple):
    """Two attempts that were written at the same time, and both hold steps from `step` on."""

    step: int
    earlier: int
    later: int


@dataclass(frozen=True)
class Phase:
    """The steps that one attempt took with one optimizer. Another tool's attempt has one phase."""

    attempt: int
    phase: int
    first_step: int
    last_step: int
    # True only if every one of its steps is.
    superseded: bool
    variables: tuple[Variable, ...]
    # Position 0 is before `chain[0]`, and position i + 1 is after `chain[i]`.
    chain: tuple[Stage, ...] = ()
    taps: tuple[Tap, ...] = ()
    optimizer: OptimizerInfo | None = None
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outline:
    # False if another tool wrote the run.
    ours: bool
    # From the input side to the output side; for another tool's run, in the order logged.
    variables: tuple[Variable, ...] = ()
    # Those that hold per-variable stats. The first is the default.
    taps: tuple[str, ...] = ()
    # Those that the run holds, `size_stat` first.
    stats: tuple[str, ...] = ()
    # Whether some of the stats are estimates.
    estimated: bool = False
    # The variables whose update is known only from a sample.
    estimated_updates: frozenset[str] = frozenset()
    # In the order written. A phase with no steps is left out.
    phases: tuple[Phase, ...] = ()
    restarts: tuple[Restart, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    # By attempt.
    audits: Mapping[int, tuple[Audit, ...]] = field(default_factory=dict)
    replays: Mapping[int, tuple[Replay, ...]] = field(default_factory=dict)
    cuts: Mapping[int, tuple[Cut, ...]] = field(default_factory=dict)
    # Another tool's tags for `Run.scalars`. Each global norm comes with its tap.
    global_norm_tags: Mapping[str, str] = field(default_factory=dict)
    loss_tag: str | None = None
    learning_rate_tag: str | None = None
    loss_scale_tag: str | None = None
    # What the `step` of `Run.steps` counts: epochs only if the tool logged nothing by step.
    step_unit: Literal["step", "epoch"] = "step"
    # Plain sentences that a viewer should show: what is missing, and what is estimated.
    notices: tuple[str, ...] = ()
    # The words of the framework that trained it.
    dialect: Dialect = KERAS

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(variable.name for variable in self.variables)

    @property
    def size_stat(self) -> str:
        """What best shows a gradient's size: "norm", unless the tool logged only the RMS."""
        return self.stats[0] if self.stats else "norm"

    @property
    def overlapping(self) -> set[int]:
        """The attempts that were written at the same time as another."""
        return {attempt for _, *attempts in self.overlaps for attempt in attempts}

    def restarted_from(self, attempt: int) -> float:
        """Before this step, what tables call superseded was only overlapped by another writer."""
        if attempt not in self.overlapping:
            return -math.inf
        return min((r.step for r in self.restarts if r.attempt > attempt), default=math.inf)

    @property
    def steps(self) -> range:
        """From the first step to the last, superseded or not."""
        first = min((phase.first_step for phase in self.phases), default=0)
        return range(first, max((phase.last_step for phase in self.phases), default=-1) + 1)
