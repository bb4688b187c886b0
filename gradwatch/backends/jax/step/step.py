"""One call of the optimizer: measure, run the chain, guard, update, and make the row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step import details as d
from gradwatch.backends.jax.step.branches import for_a_branch
from gradwatch.backends.jax.step.gradients import Gradients
from gradwatch.backends.jax.step.guard import Verdict, is_holding, judge
from gradwatch.backends.jax.step.histograms import summary
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.step.rows import REAL_FACTS, WHOLE_FACTS, Form, Row
from gradwatch.chain.arrays import Array
from gradwatch.chain.processors import SummaryGradient
from gradwatch.chain.running import newly_dropped, run_stage
from gradwatch.chain.wrappers import Accumulate, OwnClip
from gradwatch.events.block import ABSENT, Outcome
from gradwatch.recording.backend import LEAST_SCALE


class Gathering(NamedTuple):
    """Where an accumulation stands, with this call's micro-batch."""

    is_complete: Array = True
    batches: Array = 1


@dataclass(frozen=True)
class Handover:
    """What a chain that does more than observe asks of the optimizer."""

    # A variable that is not here is dropped. If the chain accumulates, these are of the total.
    gradients: Mapping[str, Array | None]
    # What is to be accumulated, if stages came before that.
    micro_batch: Mapping[str, Array | None] | None
    factors: Mapping[str, float]
    # True itself if there is no guard.
    allowed: Array
    # Though the update is not allowed, the accumulation starts afresh. False itself if it never is.
    discards_total: Array


@dataclass(frozen=True)
class Applied:
    result: Any
    changes: Mapping[str, d.Change]
    # The counter that checkpoints hold, before and after.
    iterations: tuple[Array, Array] | None
    learning_rate: Array
    # Whether the optimizer left this call out by its own rule.
    refused: Array = False


class Call(Protocol):
    """One call of an Optax or a Keras optimizer. Names are in the order of the layout."""

    layout: Layout
    variables: Mapping[str, Array]
    gradients: Mapping[str, Array | None]
    # What the gradients are multiplied by, and whether a call that overflows is left out.
    loss_scale: Array | None
    skips_overflow: bool

    def gathering(self) -> Gathering: ...

    def total(self, micro_batch: Mapping[str, Array]) -> Mapping[str, Array]:
        """The accumulated gradients, once this micro-batch is added."""

    def apply(self, handover: Handover | None) -> Applied: ...


class Step:
    """Makes the call. `memory` is that of the guards, before it."""

    def __init__(self, call: Call, memory: Array) -> None:
        self._call, self._layout = call, call.layout
        layout, raw = call.layout, Gradients.measure(call.variables, call.gradients)
        if call.loss_scale is not None:
            raw = raw.lazily_scaled(1 / call.loss_scale)
        self._gathering = call.gathering()
        self.positions = [raw]
        for index in range(len(layout.chain)):
            self.positions.append(self._stage(index, self.positions[-1].settled()))
        self._overflow = np.False_
        if call.skips_overflow:
            self._overflow = ~raw.finite() & ~is_holding(layout.chain, memory)
        self.verdict: Verdict = judge(layout, self.positions, self._reached, memory, self._overflow)
        self._applied = call.apply(None if layout.only_observes else self._handover())
        self.result = self._applied.result

    def _stage(self, index: int, grads: Gradients) -> Gradients:
        layout, processor = self._layout, self._layout.chain[index]
        if isinstance(processor, Accumulate):
            return grads.changed(self._call.total(grads.present))
        if isinstance(processor, OwnClip) and (clipper := layout.own[processor]):
            return clipper(grads)
        result = run_stage(processor, layout.plan[index], grads)
        if dropped := newly_dropped(layout.plan[index], grads, result):
            layout.dropped = layout.dropped | {index: dropped}
        return result

    def _handover(self) -> Handover:
        layout, gather = self._layout, self._layout.accumulation
        final = self.positions[layout.handover].settled().by_name
        micro_batch = (
            self.positions[gather].by_name if gather and gather < layout.handover else None
        )
        # An overflow is allowed, for the loss scaler to see.
        allowed, discards = self.verdict.allowed, self.verdict.discards_total
        return Handover(final, micro_batch, layout.update_factors, allowed, discards)

    def _reached(self, position: int) -> Array:
        gather = self._layout.accumulation
        return True if gather is None or position <= gather else self._gathering.is_complete

    def row(self, settings: Array) -> tuple[Form, Row, Array]:
        """`settings` are this step's number, the first one's, and `detail_every`.

        The last result says whether the step failed, in a way that deserves a replay.
        """
        layout, applied = self._layout, self._applied
        norms = [grads.norms for grads in self.positions]
        roots = [jnp.where(self._reached(i), n.roots, ABSENT) for i, n in enumerate(norms)]
        shifts = [jnp.where(self._reached(i), n.shifts, 0) for i, n in enumerate(norms)]
        failed = ~jnp.all(jnp.isfinite(jnp.concatenate(roots)))
        # If the first call of a period only accumulates, its first update is due too.
        due = self._is_due(settings, settings[2], 0) | self._is_due(settings, settings[2], None)

        # Positions with the same norms have the same gradients, which are measured at the first.
        first: dict[int, int] = {}
        taps = [first.setdefault(id(self.positions[i].norms), i) for i in layout.tap_positions]
        tapped = {at: _tap(self.positions[at], layout.names) for at in first.values()}
        subjects, found = d.details(due, failed, layout.variables, tapped, applied.changes)
        summarised, flags, summaries = self._summaries(settings)
        facts = self._facts()
        whole = _joined([*(facts[name] for name in WHOLE_FACTS), due, *flags, *shifts], np.int32)
        real = _joined([*(facts[name] for name in REAL_FACTS), *roots], roots[0].dtype)
        routine = self._overflow & (facts["loss_scale"] > LEAST_SCALE)
        head = jnp.concatenate([whole, real.view(np.int32)])
        form = Form(layout, applied.iterations is not None, real.dtype, taps, subjects, summarised)
        row = jax.lax.stop_gradient(Row(head, found, summaries))
        return form, row, failed & ~routine

    def _is_due(self, settings: Array, every: Array, position: int | None) -> Array:
        """Whether this is the period's first call to reach `position`, by default the last."""
        step, first = settings[0], settings[1]
        reached = self._reached(len(self._layout.chain) if position is None else position)
        calls = 1 if reached is True else self._gathering.batches
        return reached & ((step % every < calls) | (step - first < calls))

    def _summaries(self, settings: Array) -> tuple[dict[int, list[str]], list[Array], list[Array]]:
        summarised, flags, summaries = {}, [], []
        for index, stage in enumerate(self._layout.chain):
            if isinstance(stage, SummaryGradient):
                tap = _tap(self.positions[index], self._layout.plan[index].hits)
                if tap.arrays:
                    summarised[index] = list(tap.arrays)
                    flags.append(self._is_due(settings, stage.every, index))
                    summaries.append(summary(flags[-1], tap.source(tap.arrays)))
        return summarised, flags, summaries

    def _facts(self) -> dict[str, Array]:
        applied, scale = self._applied, self._call.loss_scale
        outcome = jnp.where(self._gathering.is_complete, Outcome.APPLIED, Outcome.ACCUMULATED)
        outcome = jnp.where(self.verdict.allowed, outcome, Outcome.SKIPPED)
        outcome = jnp.where(applied.refused, Outcome.SKIPPED, outcome)
        before, after = applied.iterations or (0, 0)
        return self.verdict._asdict() | {
            "iterations_before": before,
            "iterations": after,
            "outcome": jnp.where(self._overflow, Outcome.OVERFLOW, outcome),
            "learning_rate": applied.learning_rate,
            "loss_scale": np.nan if scale is None else scale,
        }


def _tap(grads: Gradients, names: Sequence[str]) -> d.Tap:
    present = grads.present
    chosen = [name for name in names if name in present and grads.size(name)]
    arrays = for_a_branch([present[name] for name in chosen])
    return d.Tap(dict(zip(chosen, arrays, strict=True)), grads.pending)


def _joined(parts: Sequence[Array], dtype: Any) -> Array:
    return jnp.concatenate([jnp.ravel(jnp.asarray(part).astype(dtype)) for part in parts])
