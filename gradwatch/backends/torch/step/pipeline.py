"""Runs the chain on one call's gradients, decides on the update, and tells the journal.

It knows nothing of `torch.optim`: it is given gradients, and says which to apply. Like the journal,
it is called under `torch.no_grad`.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.backends.torch.step.journal import Entry
from gradwatch.backends.torch.step.stages import Accumulator, Guard, SpikeJudge
from gradwatch.chain import processors as p
from gradwatch.chain.advice import Advice, Chain
from gradwatch.chain.plan import Stage, make_plan
from gradwatch.chain.running import newly_dropped, run_stage
from gradwatch.chain.wrappers import Accumulate, AfterUpdate
from gradwatch.events.block import Outcome

_TO_WATCH = "Run the steps inside gradwatch.watch(logdir, optimizer, model=model)."


@dataclass
class Decision:
    outcome: Outcome
    # What the optimizer is to get, if the outcome is APPLIED.
    gradients: Gradients
    # For `ScaleUpdate`: each weight that it hits, its factor, and a copy from before the update.
    rescaled: list[tuple[Tensor, float, Tensor]] = field(default_factory=list)
    # Each function to call after the update, with the variables that reached it.
    afterwards: list[tuple[AfterUpdate, list[Tensor]]] = field(default_factory=list)
    # On the device: the first stage that found a spike, or -1. `outcome` may not yet allow for it.
    spike: Tensor | None = None

    def note_spike(self, stage: int, is_spike: Tensor) -> None:
        earlier = -1 if self.spike is None else self.spike
        self.spike = torch.where(is_spike & (earlier < 0), stage, earlier)

    def skips_spike(self) -> bool:
        """Wait for the device to tell, and mend the outcome."""
        if self.spike is None or self.spike.tolist() < 0:
            return False
        self.outcome, self.rescaled = Outcome.SKIPPED, []
        return True


class Pipeline:
    """One chain, with what its stages remember. `names` has all that its patterns may hit."""

    def __init__(self, chain: Chain, names: Sequence[str], advice: Advice) -> None:
        self.chain, self._advice = chain, advice
        self.match(names)
        self.guard = Guard(chain)
        self._accumulators = {
            index: Accumulator(s) for index, s in enumerate(chain) if isinstance(s, Accumulate)
        }
        self._judges = {
            index: SpikeJudge(s) for index, s in enumerate(chain) if isinstance(s, p.SkipSpikes)
        }
        self.skips_spikes = bool(self._judges)
        # By stage: the variables that it has been seen to drop.
        self.dropped: dict[int, frozenset[str]] = {}

    def match(self, names: Sequence[str]) -> None:
        self._plan = make_plan(self.chain, names)

    @functools.cached_property
    def _must_know_overflow(self) -> bool:
        """Whether a stage counts or acts on the host, and so cannot leave that to the device."""
        return any(isinstance(s, p.CheckGradient | Accumulate | AfterUpdate) for s in self.chain)

    @property
    def will_update(self) -> bool:
        return all(accumulator.lacks_one for accumulator in self._accumulators.values())

    def decide(self, grads: Gradients, entry: Entry | None, overflow: Tensor | bool) -> Decision:
        """Before the update. With no `entry`, nothing is recording, and a check raises here.

        `overflow` is a tensor where a fused optimizer skips such a step by itself.
        """
        if not self.chain:
            return Decision(Outcome.OVERFLOW if overflow is True else Outcome.APPLIED, grads)
        if self._must_know_overflow:
            overflow = bool(overflow)
        held = self.guard.is_holding
        decision, usable = Decision(Outcome.APPLIED, grads), not (held or overflow is True)
        counts = usable
        failed: list[tuple[int, Gradients]] = []
        grads = handed = grads.unscaled()
        for index, (processor, stage) in enumerate(zip(self.chain, self._plan, strict=True)):
            if entry:
                entry.before_stage(index, processor, stage, grads)
            else:
                self._advice.on_unwatched(processor, _TO_WATCH)
            if isinstance(processor, Accumulate):
                usable = usable and not decision.skips_spike()
                if not usable or (total := self._accumulators[index].add(grads)) is None:
                    decision.outcome = Outcome.ACCUMULATED
                    break
                grads = total
            elif isinstance(processor, p.CheckGradient):
                if counts and not self.guard.passes(index, grads):
                    usable, failed = False, [*failed, (index, grads)]
                if counts and entry:
                    entry.positions[-1].is_finite = grads.is_finite
            elif isinstance(processor, p.SkipSpikes):
                unclipped = entry.unclipped if entry and grads is handed else None
                if counts:
                    norms = grads.row if unclipped is None else unclipped
                    decision.note_spike(index, self._judges[index].is_spike(norms, overflow))
            elif isinstance(processor, AfterUpdate):
                variables = [grads.variables[name] for name in grads.by_name]
                decision.afterwards.insert(0, (processor, variables))
            else:
                grads = self._run(index, processor, stage, grads)
            if entry:
                entry.add_position(grads)
        decision.gradients = grads
        if entry and decision.spike is not None:
            entry.spike = decision.spike
        if not usable:
            decision.outcome = (
                Outcome.OVERFLOW if overflow is True and not held else Outcome.SKIPPED
            )
        if failed:
            self.guard.report(failed, entry)
        if decision.outcome == Outcome.APPLIED:
            decision.rescaled = self._rescaled(grads.present, grads.variables)
        return decision

    def again(self, grads: Gradients) -> Gradients | None:
        """For a closure's later calls within one step, which count for nothing. None skips."""
        for index, (processor, stage) in enumerate(zip(self.chain, self._plan, strict=True)):
            if isinstance(processor, p.CheckGradient) and not grads.is_finite:
                return None
            grads = self._run(index, processor, stage, grads)
        return grads

    def finish(self, decision: Decision) -> None:
        """After the update, or in its place."""
        for weight, factor, before in decision.rescaled:
            weight.copy_(before.lerp_(weight, factor))
        for stage, variables in decision.afterwards if decision.outcome == Outcome.APPLIED else ():
            for variable in variables:
                if (value := stage.func(variable)) is not None and stage.assigns:
                    variable[...] = value

    def _run(
        self, index: int, processor: p.GradientProcessor, stage: Stage, grads: Gradients
    ) -> Gradients:
        result = run_stage(processor, stage, grads)
        dropped, known = newly_dropped(stage, grads, result), self.dropped.get(index, frozenset())
        if not dropped <= known:
            self.dropped = self.dropped | {index: known | dropped}
            self._advice.on_dropped(self.chain, self.dropped)
        return result

    def _rescaled(
        self, updated: Mapping[str, Tensor], variables: Mapping[str, Tensor]
    ) -> list[tuple[Tensor, float, Tensor]]:
        factors: dict[str, float] = {}
        for stage in (stage for stage in self._plan if stage.acts_on == "update"):
            for name, factor in stage.factors.items():
                factors[name] = factors.get(name, 1) * factor
        chosen = [name for name, factor in factors.items() if name in updated and factor != 1]
        return [(variables[name], factors[name], variables[name].clone()) for name in chosen]
