"""What each call measured, kept on the device until the drain asks for it."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from gradwatch.backends.torch import shards
from gradwatch.backends.torch.stats import tensors
from gradwatch.backends.torch.stats.details import GradientDetails, Summaries, WeightDetails
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.chain import processors as p
from gradwatch.chain.advice import Chain
from gradwatch.chain.plan import Stage
from gradwatch.chain.problems import warn
from gradwatch.events.block import Outcome
from gradwatch.recording.measuring.pace import Pace

_Measured = TypeVar("_Measured")


@dataclass
class Look:
    """What is known of the gradients at one position."""

    variables: Mapping[str, Tensor]
    norms: Tensor
    sparse: Sequence[str]
    details: GradientDetails | None = None
    # Only where the answer costs no wait, or someone has had to wait for it.
    is_finite: bool | None = None


@dataclass
class Entry:
    """One call. Its positions are `raw`, what the optimizer was handed, and after each stage."""

    journal: "Journal"
    chain: Chain
    positions: list[Look]
    learning_rate: Tensor | float
    loss_scale: Tensor | float
    # Whether the user's code is known to have worked on the gradients since `raw`.
    is_touched: bool = False
    # A fused optimizer decides on the device whether to skip.
    found_inf: Tensor | float = 0.0
    # The norms from before a trainer's clip, if `SkipSpikes` is to judge those.
    unclipped: Tensor | None = None
    # The stage of a `SkipSpikes` that skips this call, or -1.
    spike: Tensor | float = -1.0
    # The stage of a check that failed, its failures in a row, and whether that is its limit.
    check: tuple[int, int, bool] | None = None
    weights: WeightDetails | None = None
    summaries: dict[int, Summaries] = field(default_factory=dict)
    call: int = 0
    outcome: Outcome = Outcome.APPLIED
    dropped: Mapping[int, frozenset[str]] = field(default_factory=dict)
    # What the device has to finish before all this can be fetched.
    stream: torch.Stream | None = None
    _latest: Gradients | None = None

    @property
    def is_detail(self) -> bool:
        return self.positions[0].details is not None

    def add_position(self, grads: Gradients) -> None:
        is_same = grads is self._latest
        self.positions.append(self.positions[-1] if is_same else _look(grads))
        self._latest = grads

    def before_stage(
        self, index: int, processor: p.GradientProcessor, stage: Stage, grads: Gradients
    ) -> None:
        if isinstance(processor, p.SummaryGradient):
            self.tap()
            is_due = self.journal.pace.is_first_in_period(processor, processor.every)
            if is_due and (found := self.journal.measured(Summaries, grads, stage.hits)):
                self.summaries[index] = found

    def tap(self) -> None:
        """On a detail step, give the latest position its details."""
        look = self.positions[-1]
        if self.is_detail and look.details is None:
            look.details = self.journal.measured(GradientDetails, self._latest)
            if look.details is None:
                self.positions[0].details = None

    def failure(self) -> Tensor | float:
        """A number that is finite unless a gradient failed at some position. This never waits."""
        raw = self.positions[0]
        if raw.is_finite is False:
            return math.nan
        looks = {id(look): look for look in self.positions if not look.is_finite}
        norms = [look.norms.to(raw.norms.device) for look in looks.values()]
        return torch.cat(norms).amax() if norms else 0.0


class Journal:
    """`look` at the raw gradients, `open` an entry, `seal` it before the update, and `close` it."""

    def __init__(self, detail_every: int) -> None:
        self.entries: deque[Entry] = deque()
        self.pace = Pace(detail_every)
        # On a GPU a change through `.data` leaves no trace. Until the drain has seen one, gradients
        # that show none share their details with `raw`, except on the first detail step.
        self.is_wary = False
        self._has_detailed = False
        self.harmless = _Harmless()

    def look(self, grads: Gradients, *, will_update: bool = True, may_wait: bool = False) -> Look:
        """On a CPU, or if it `may_wait` for the device, a step that fails is a detail step too."""
        look = _look(grads, [name for name, g in grads.present.items() if g.is_sparse])
        look.is_finite = grads.is_finite if may_wait or tensors.is_on_host(look.norms) else None
        if self.pace.is_detail(will_update=will_update, failed=look.is_finite is False):
            look.details = self.measured(GradientDetails, grads)
        return look

    def open(
        self,
        chain: Chain,
        raw: Look,
        grads: Gradients,
        learning_rate: Tensor | float,
        loss_scale: Tensor | None = None,
        *,
        is_touched: bool = False,
    ) -> Entry:
        """`grads` are those that the optimizer was handed."""
        scale = math.nan if loss_scale is None else loss_scale
        entry = Entry(self, chain, [raw], learning_rate, scale, is_touched, _latest=grads)
        if raw.norms is grads.row:
            entry.positions.append(raw)
            return entry
        entry.positions.append(look := _look(grads))
        if entry.is_detail and self._has_detailed and not (is_touched or self.is_wary):
            # Processes that share a model must make the same calls, whatever their drains saw.
            is_sharded = any(map(shards.is_sharded, grads.variables.values()))
            look.details = None if is_sharded else raw.details
        return entry

    def seal(self, entry: Entry) -> None:
        """The chain has run, and the weights are still as they were."""
        if len(entry.positions) == len(entry.chain) + 2:
            entry.tap()
        if entry.is_detail:
            self._has_detailed = True
            entry.weights = self.measured(WeightDetails, entry._latest)
        entry._latest = None

    def close(self, entry: Entry, outcome: Outcome, dropped: Mapping[int, frozenset[str]]) -> None:
        raw = entry.positions[0]
        if entry.weights:
            self.measured(entry.weights.finish, raw.variables)
        if not raw.norms.is_cpu and not raw.norms.is_meta:
            entry.stream = torch.accelerator.current_stream(raw.norms.device)
        entry.call, entry.outcome, entry.dropped = self.pace.calls, outcome, dropped
        self.entries.append(entry)
        updated, failed = outcome in (Outcome.APPLIED, Outcome.SKIPPED), raw.is_finite is False
        self.pace.count(was_detail=entry.is_detail, updated=updated, failed=failed)

    def measured(self, measure: Callable[..., _Measured], *arguments: object) -> _Measured | None:
        with self.harmless:
            return measure(*arguments)
        return None


class _Harmless:
    """Whatever goes wrong with observing, training must go on. This warns of the first error."""

    _has_warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Warning):
            return False
        if not self._has_warned:
            self._has_warned = True
            warn(f"gradwatch could not measure a step in full, and training goes on: {error!r}")
        return True


def _look(grads: Gradients, sparse: Sequence[str] = ()) -> Look:
    return Look(grads.variables, grads.row, sparse)
