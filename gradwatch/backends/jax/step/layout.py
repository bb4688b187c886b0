"""A chain on one list of variables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gradwatch.backends.jax.step.details import large_ones
from gradwatch.backends.jax.step.gradients import Gradients
from gradwatch.chain import processors as p
from gradwatch.chain.plan import is_builtin, make_plan
from gradwatch.chain.wrappers import Accumulate
from gradwatch.events.manifest import VariableInfo

# Measures what the optimizer's own clip will do.
Clipper = Callable[[Gradients], Gradients]
_OBSERVERS = (p.SummaryGradient, p.PrintGradient, Accumulate)


class Layout:
    def __init__(
        self,
        attached: Sequence[p.GradientProcessor],
        own: Mapping[p.GradientProcessor, Clipper | None],
        variables: Sequence[VariableInfo],
    ) -> None:
        """`own` are the stages that the optimizer then does by itself."""
        self.chain, self.own = (*attached, *own), own
        large = set(large_ones(variables))
        self.variables = [replace(v, estimated_update=v.name in large) for v in variables]
        self.names = [variable.name for variable in variables]
        self.plan = make_plan(self.chain, self.names)
        # Then the optimizer gets the very gradients that it was given.
        self.only_observes = all(isinstance(s, _OBSERVERS) and is_builtin(s) for s in attached)
        # The position whose gradients the optimizer gets.
        self.handover = len(attached)
        # The stage that gathers micro-batches. There is at most one.
        self.accumulation = next(iter(self.stages_of(Accumulate)), None)
        self.tap_positions = sorted({0, *self.stages_of(p.SummaryGradient), len(self.chain)})
        # By stage. Only running shows what a user's function drops.
        self.dropped: dict[int, frozenset[str]] = {}

    def stages_of(self, kind: type[p.GradientProcessor]) -> list[int]:
        return [index for index, processor in enumerate(self.chain) if isinstance(processor, kind)]

    @property
    def update_factors(self) -> dict[str, float]:
        factors: dict[str, float] = {}
        for index in self.stages_of(p.ScaleUpdate):
            for name, factor in self.plan[index].factors.items():
                factors[name] = factors.get(name, 1.0) * factor
        return {name: factor for name, factor in factors.items() if factor != 1}
