"""The rings of one chain on one list of variables. `step` fills them, and `backend` fetches."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Effects
from gradwatch.backends.tensorflow.buffers.pace import DetailPace, Periodic, extra_details
from gradwatch.backends.tensorflow.buffers.ring import Ring
from gradwatch.backends.tensorflow.conditions import Condition, both, negate
from gradwatch.backends.tensorflow.inspection.latch import Keeper
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.names import enclosing_graphs
from gradwatch.backends.tensorflow.stats.details import gradient_details
from gradwatch.backends.tensorflow.stats.summaries import summary_rows
from gradwatch.backends.tensorflow.stats.weights import WeightProbe
from gradwatch.backends.tensorflow.step.chain import ChainResult
from gradwatch.chain import processors as p
from gradwatch.events.manifest import Manifest
from gradwatch.events.stats import WEIGHT_STATS
from gradwatch.recording.backend import FACTS, Rows, Summary
from gradwatch.recording.measuring.samples import GRADIENT_WIDTH, SUMMARY_WIDTH

_FACTS = FACTS.names or ()
_RING_BYTES = 8 << 20
_CAPACITY_RANGE = (64, 4096)


class Recording(NamedTuple):
    """Of one call, around its update."""

    # What the update must wait for.
    awaited: Effects
    # 1, once the weights are kept. XLA orders ops by their data, so this multiplies the gradients.
    gate: tf.Tensor | None
    # Takes the call's facts, after the update.
    finish: Callable[[Mapping[str, object]], Effects]


class Buffer:
    def __init__(
        self, memory: Memory, layout: Layout, names: Sequence[str], detail_every: int, least: int
    ) -> None:
        self.layout = layout
        self.graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self.names = names
        self._detail_every = detail_every
        step_width = len(_FACTS) + (len(layout.chain) + 1) * len(names)
        taps = len(layout.tap_positions)
        detail_width = 1 + len(names) * (len(WEIGHT_STATS) + taps * GRADIENT_WIDTH)
        affordable = _RING_BYTES // 8 // (step_width + 2 * detail_width // detail_every)
        capacity = max(least, int(np.clip(affordable, *_CAPACITY_RANGE)))
        details = 2 * (capacity // detail_every + 1) + extra_details(capacity)
        self._steps = Ring(memory, step_width, capacity)
        self._details = Ring(memory, detail_width, min(capacity, details))
        self._pace = DetailPace(memory)
        self._summaries: dict[int, tuple[list[str], Periodic, Ring]] = {}
        for index, stage in enumerate(layout.chain):
            hits = set(layout.plan[index].hits) if isinstance(stage, p.SummaryGradient) else set()
            if isinstance(stage, p.SummaryGradient) and (chosen := [n for n in names if n in hits]):
                ring = Ring(memory, 1 + len(chosen) * SUMMARY_WIDTH, capacity // stage.every + 2)
                self._summaries[index] = chosen, Periodic(memory, stage.every), ring

    def room(self, detail_every: int) -> int:
        """In calls. A compiled step outlives its first watcher, and the next may want more."""
        return self._steps.capacity * min(detail_every, self._detail_every) // self._detail_every

    @property
    def in_use(self) -> bool:
        return bool(self.graphs) or self._steps.eager_backlog > 0

    def prepare(self) -> None:
        self.graphs.update(enclosing_graphs())
        for ring in self._rings():
            ring.allocate()

    def restart(self) -> None:
        """Forget what ran with no watcher, and make the next step a detail step."""
        self._pace.restart()
        for ring in self._rings():
            ring.fetch()

    def _rings(self) -> list[Ring]:
        return [self._steps, self._details, *(ring for *_, ring in self._summaries.values())]

    def before_update(
        self,
        chained: ChainResult,
        raw_details: tf.Tensor | None,
        call: tf.Tensor,
        step: tf.Tensor,
        detail_every: tf.Tensor,
        keeper: Keeper | None,
        may_overflow: Condition,
    ) -> Recording:
        """`raw_details` are given if every step measures the details."""
        norms = tf.concat([grads.norms for grads in chained.positions], 0)
        failed = ~tf.reduce_all(tf.math.is_finite(norms))
        period = step // detail_every
        is_detail, is_regular, paced = self._pace.decide(period, chained.reached[-1], failed)
        kept: Effects = []
        gate = None
        if keeper:
            due = keeper.is_due(both(failed, negate(may_overflow)))
            is_detail |= due
            kept, gate = keeper.copy_if(due, is_detail)
        raw, stamp, every_step = chained.positions[0], call[None], raw_details is not None
        taps = [chained.positions[position].compact() for position in self.layout.tap_positions]
        probe = WeightProbe(raw)
        snapshot = probe.before(is_detail, is_regular, every_step=every_step)
        if snapshot.gate is not None:
            gate = snapshot.gate if gate is None else gate * snapshot.gate
        summarised = self._summarise(chained, stamp, step)

        def measure() -> tf.Tensor:
            # An unchanged tap is measured once.
            details = {id(raw.norms): raw_details} if every_step else {}
            for grads in taps:
                if id(grads.norms) not in details:
                    details[id(grads.norms)] = gradient_details(grads)
            parts = [probe.after(snapshot), *(details[id(grads.norms)] for grads in taps)]
            return tf.concat([stamp, *(tf.reshape(part, [-1]) for part in parts)], 0)

        def after_update(facts: Mapping[str, object]) -> Effects:
            start = tf.stack([_fact(facts[name]) for name in _FACTS])
            if every_step:
                pushed = self._details.push(measure(), is_detail)
            else:
                pushed = self._details.push_if(is_detail, measure)
            return pushed + self._steps.push(tf.concat([start, norms], 0)) + summarised + paced

        return Recording(snapshot.awaited + kept, gate, after_update)

    def _summarise(self, chained: ChainResult, stamp: tf.Tensor, step: tf.Tensor) -> Effects:
        def one(index: int, names: list[str], periodic: Periodic, ring: Ring) -> Effects:
            due, noted = periodic.decide(step, chained.reached[index])

            def measure() -> tf.Tensor:
                rows = summary_rows(chained.positions[index].unscaled(), names)
                return tf.concat([stamp, tf.reshape(rows, [-1])], 0)

            return ring.push_if(due, measure) + noted

        return [op for index, parts in self._summaries.items() for op in one(index, *parts)]

    def fetch(self, limit: int, manifest: Manifest) -> Rows:
        """The rows of calls before `limit`."""
        steps, details = self._steps.fetch(limit), self._details.fetch(limit)
        count, facts = len(self.names), len(_FACTS)
        gradients_at = 1 + count * len(WEIGHT_STATS)
        taps = len(self.layout.tap_positions)
        return Rows(
            manifest,
            self.names,
            np.ascontiguousarray(steps[:, :facts]).view(FACTS)[:, 0],
            steps[:, facts:].reshape(len(steps), len(self.layout.chain) + 1, count),
            details[:, 0],
            details[:, 1:gradients_at].reshape(len(details), count, len(WEIGHT_STATS)),
            details[:, gradients_at:].reshape(len(details), taps, count, GRADIENT_WIDTH),
            [
                Summary(
                    index,
                    int(row[0]),
                    dict(zip(names, row[1:].reshape(len(names), -1), strict=True)),
                )
                for index, (names, _, ring) in self._summaries.items()
                for row in ring.fetch(limit)
            ],
        )


def _fact(value: object) -> tf.Tensor:
    """As float64, with NaN for None."""
    if value is None or isinstance(value, bool | int | float):
        return tf.constant(np.nan if value is None else float(value), tf.float64)
    return tf.cast(value, tf.float64)
