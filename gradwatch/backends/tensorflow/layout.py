"""A chain on one optimizer: its stages, with the optimizer's own, and the variables seen so far."""

from collections.abc import Sequence

from gradwatch.backends.tensorflow.aliases import Optimizer
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter
from gradwatch.chain import processors as p
from gradwatch.chain.plan import Stage, is_builtin, make_plan
from gradwatch.chain.wrappers import OwnClip

_OBSERVERS = (p.SummaryGradient, p.PrintGradient)


class Layout:
    """The user's chain, between the optimizer's own accumulation and its own clip."""

    def __init__(self, adapter: Adapter, attached: Sequence[p.GradientProcessor]) -> None:
        self.adapter = adapter
        self.own_accumulation = adapter.own_accumulation()
        clips = adapter.own_clips()
        self.clippers: dict[OwnClip, Optimizer] = dict(clips)
        first = [self.own_accumulation] if self.own_accumulation else []
        self.chain = (*first, *attached, *self.clippers)
        # Then the optimizer gets the very gradients that it was given.
        self.only_observes = all(isinstance(s, _OBSERVERS) and is_builtin(s) for s in attached)
        self.needs_watcher = any(isinstance(stage, _OBSERVERS) for stage in attached)
        self.columns: list[str] = []
        self.plan: tuple[Stage, ...] = ()
        self.sparse: set[str] = set()
        # Those whose update is measured on a sample.
        self.sampled: set[str] = set()
        # By stage. Only running shows what a user's function drops.
        self.seen_dropped: dict[int, frozenset[str]] = {}

    def extend(self, names: Sequence[str]) -> None:
        columns = [*self.columns, *names]
        self.plan = make_plan(self.chain, columns)
        self.columns = columns

    def indices_of(self, kind: type[p.GradientProcessor]) -> list[int]:
        return [index for index, processor in enumerate(self.chain) if isinstance(processor, kind)]

    @property
    def tap_positions(self) -> list[int]:
        return sorted({0, *self.indices_of(p.SummaryGradient), len(self.chain)})

    @property
    def handover(self) -> int:
        """The position whose gradients the optimizer gets: that before its own clip."""
        return len(self.chain) - len(self.clippers)
