"""One call of the optimizer: reduce, measure, run the chain, guard, update, and record."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Applied, Effects, Variable
from gradwatch.backends.tensorflow.buffers.buffer import Buffer
from gradwatch.backends.tensorflow.conditions import (
    Condition,
    after_all,
    both,
    choose,
    either,
    negate,
    operations,
    run_if,
)
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.inspection.latch import Keeper
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.optimizers.adapter import Call
from gradwatch.backends.tensorflow.stats import sizes
from gradwatch.backends.tensorflow.stats.details import with_details
from gradwatch.backends.tensorflow.step.accumulation import Accumulator, drop_own_total
from gradwatch.backends.tensorflow.step.chain import ChainResult, Runner
from gradwatch.backends.tensorflow.step.guard import Guard, Verdict
from gradwatch.backends.tensorflow.step.replicas import Replicas
from gradwatch.backends.tensorflow.step.spikes import SpikeJudge
from gradwatch.backends.tensorflow.step.state import State
from gradwatch.backends.tensorflow.step.update import Update
from gradwatch.chain.processors import SkipSpikes
from gradwatch.chain.wrappers import AfterUpdate
from gradwatch.events.block import Outcome
from gradwatch.recording.backend import LEAST_SCALE


@dataclass(frozen=True)
class _Decision:
    """The chain's result, and whether the update may happen."""

    chained: ChainResult
    verdict: Verdict
    # The raw gradients overflowed, and the loss scaler must see that.
    overflow: Condition
    # No check failed or is holding the updates, and there is no spike.
    allowed: Condition
    spiked: Condition

    @property
    def due(self) -> Condition:
        """False while a total is still being gathered."""
        return self.chained.reached[-1]

    def outcome(self, refused: Condition) -> tf.Tensor | float:
        outcome = choose(self.due, float(Outcome.APPLIED), float(Outcome.ACCUMULATED))
        outcome = choose(self.allowed, outcome, float(Outcome.SKIPPED))
        return choose(refused, float(Outcome.OVERFLOW), outcome)


@dataclass(frozen=True)
class Step:
    layout: Layout
    state: State
    call: Call
    variables: Mapping[str, Variable]
    accumulators: Mapping[int, Accumulator]
    guard: Guard | None
    buffer: Buffer | None
    replicas: Replicas | None
    keeper: Keeper | None

    def run(self) -> Applied:
        memories = self.state.spike_memories(self.layout)
        with tf.control_dependencies(self.state.memory.initializers):
            judges = {
                index: SpikeJudge(stage, memories[index], memories[index].read_value())
                for index, stage in enumerate(self.layout.chain)
                if isinstance(stage, SkipSpikes)
            }
            return self._run(judges)

    def _run(self, judges: Mapping[int, SpikeJudge]) -> Applied:
        """The control dependencies are for graph mode, where nothing else gives an order."""
        adapter = self.layout.adapter
        watched, detail_every, offset = tf.unstack(self.state.settings.read_value())
        watched = tf.cast(watched, tf.bool) if self.buffer else False
        call = self.state.calls.read_value()
        before, rate = self._iterations(), _as_float64(adapter.learning_rate())
        scale = _as_float64(adapter.loss_scale())
        raw, details = self._measure(scale if adapter.takes_scaled_gradients else None), None
        if self.buffer and sizes.measures_every_step(raw, has_chain=bool(self.layout.chain)):
            measured, details = with_details(raw.compact())
            raw = replace(raw, norms=measured.norms)
        decision = self._decide(raw, watched, judges)
        chained, verdict = decision.chained, decision.verdict

        first = [before, rate, scale, *chained.effects, *verdict.effects]
        if self.state.memory.graph is not None and self.layout.needs_watcher:
            first += run_if(both(negate(watched), tf.equal(call, 0)), _say_unwatched)
        gate = None
        if self.buffer:
            routine = scale is not None and adapter.skips_overflow and scale > LEAST_SCALE
            awaited, gate, record = self.buffer.before_update(
                chained, details, call, call + offset, detail_every, self.keeper, routine
            )
            first += awaited
        update = Update(self.layout, self.call, chained, decision.overflow, self.replicas, gate)
        with after_all([] if self._may_overlap(raw) else first):
            ran, result, done = self._update(update, decision, watched)

        with tf.control_dependencies(done):
            after = self._iterations()
            refused: Condition = False
            if adapter.skips_overflow:
                handed_over = chained.positions[self.layout.handover]
                finite = both(negate(decision.overflow), handed_over.finite())
                refused = both(ran, adapter.refused_update(before, after, finite))
            taken = both(decision.allowed, negate(refused))
            if self.layout.indices_of(AfterUpdate):
                done = done + run_if(both(taken, decision.due), update.after)

        if self.buffer:
            with tf.control_dependencies(done):
                facts = {
                    "call": call,
                    "iterations_before": before,
                    "iterations": after,
                    "outcome": decision.outcome(refused),
                    "learning_rate": rate,
                    "loss_scale": scale,
                }
                done = record(facts | vars(verdict))
            with tf.control_dependencies(done):
                done = operations([self.state.calls.assign(call + 1, read_value=False)])
        return adapter.finish(self.call, result, both(taken, negate(decision.due)), done)

    def _may_overlap(self, raw: Gradients) -> bool:
        """Whether the optimizer may start on each gradient as it comes, as it does unwatched.

        Only its writes then wait, so its results pile up. And TensorFlow optimizes its ops together
        with those of any stage, even of its own clip, which changes how they round.
        """
        is_free = internals.in_xla() or sizes.is_modest(raw)
        return internals.keeps_order() and not self.layout.chain and is_free

    def _decide(
        self, raw: Gradients, watched: Condition, judges: Mapping[int, SpikeJudge]
    ) -> _Decision:
        held = self.guard.holding(watched) if self.guard else False
        overflow = (
            both(~raw.finite(), negate(held)) if self.layout.adapter.skips_overflow else False
        )
        ignored = either(held, overflow)
        clipped = self.replicas.clipped if self.replicas else None
        chained = Runner(self.layout, self.accumulators, judges, clipped).run(raw, negate(ignored))
        verdict = self.guard.judge(chained, ignored) if self.guard else Verdict()
        spiked: Condition = False
        for index, judge in judges.items():
            counts = both(chained.reached[index], both(negate(ignored), verdict.passed))
            is_spike, noted = judge.decide(chained.positions[index], counts)
            verdict, spiked = verdict.with_spike(index, is_spike, noted), either(spiked, is_spike)
        return _Decision(chained, verdict, overflow, both(negate(held), verdict.passed), spiked)

    def _update(
        self, update: Update, decision: _Decision, watched: Condition
    ) -> tuple[Condition, Applied, Effects]:
        """Whether the optimizer is called, its result if that can leave here, and the ops."""
        layout, runs = self.layout, decision.allowed
        dropped: Effects = []
        if not layout.own_accumulation:
            runs = both(runs, decision.due)  # Keras's own accumulation needs every micro-batch
        elif not layout.only_observes:
            run_if(both(runs, negate(decision.overflow)), update.accumulate_dropped)
            dropped = run_if(decision.spiked, lambda: drop_own_total(layout.adapter.inner))
        runs = True if layout.only_observes else either(runs, decision.overflow)
        call_optimizer, results = update.prepare(), []

        def apply() -> Effects:
            results.append(call_optimizer())
            return results

        def skip() -> Effects:
            if self.guard is None:
                return []
            return self.guard.complain(decision.chained, decision.verdict, watched)

        done = run_if(runs, apply, skip)
        usable = results and (runs is True or tf.executing_eagerly())
        return runs, results[0] if usable else None, done + dropped

    def _measure(self, loss_scale: tf.Tensor | None) -> Gradients:
        gradients = self.replicas.summed if self.replicas else [g for g, _ in self.call.pairs]
        if self.layout.only_observes and not self.replicas:
            gradients = [tensors.twin(gradient) for gradient in gradients]
        grads = Gradients.measure(
            self.variables, dict(zip(self.variables, gradients, strict=True)), loss_scale
        )
        sparse = {name for name, g in grads.present.items() if isinstance(g, tf.IndexedSlices)}
        self.layout.sparse = self.layout.sparse | sparse
        self.layout.sampled = self.layout.sampled.union(sizes.strides(grads))
        return grads

    def _iterations(self) -> tf.Tensor | int:
        counter = self.layout.adapter.counter(self.call)
        # A cast, unlike a plain read, is a copy even of one of TF1's reference variables.
        return 0 if counter is None else tf.cast(counter.read_value(), tf.float64)


def _say_unwatched() -> Effects:
    """A graph is built before its session, so only its first step can tell that no one watches."""
    message = (
        "gradwatch: SummaryGradient and PrintGradient have no effect, because nothing is "
        "recording. Run the steps inside gradwatch.watch(logdir, optimizer, session=session). "
        "For tensorpack's Trainer, docs/porting.md has a callback that does so."
    )
    with tf.device("CPU:0"):  # a GPU has no strings
        return [tf.raw_ops.PrintV2(input=message)]


def _as_float64(value: tf.Tensor | float | None) -> tf.Tensor | None:
    return None if value is None else tf.cast(tf.convert_to_tensor(value), tf.float64)
