"""One call of the optimizer: reduce, measure, run the chain, guard, update, and record."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from gradwatch.chain.wrappers import AfterUpdate
from gradwatch.events.block import Outcome
from gradwatch.training import tensors
from gradwatch.training.accumulation import Accumulator
from gradwatch.training.flow import Flow
from gradwatch.training.front import Call
from gradwatch.training.guard import Guard, Verdict
from gradwatch.training.layout import Layout
from gradwatch.training.logic import Condition, both, choose, either, negate, operations, run_if
from gradwatch.training.passage import Runner
from gradwatch.training.state import State
from gradwatch.training.tape import Facts, Tape
from gradwatch.training.update import Update


@dataclass(frozen=True)
class Replicas:
    strategy: tf.distribute.Strategy
    # Each replica's own gradients, and their sum.
    own: list[Any]
    summed: list[Any]
    # The sum after each replica has clipped its own, if the optimizer does that.
    clipped: Mapping[str, Any] | None


def sum_over_replicas(layout: Layout, call: Call, names: tuple[str, ...]) -> list[Any]:
    """Runs on each replica. Returns `Replicas`' `own`, `summed` and `clipped`."""
    context = tf.distribute.get_replica_context()

    def summed(gradients: list[Any]) -> list[Any]:
        present = [gradient for gradient in gradients if gradient is not None]
        if call.already_reduced or not present:
            return gradients
        results = iter(context.all_reduce(tf.distribute.ReduceOp.SUM, present))
        return [None if gradient is None else next(results) for gradient in gradients]

    own = [gradient for gradient, _ in call.pairs]
    front = layout.front
    if not (layout.only_observes and layout.clippers and front.clips_before_summing):
        return [own, summed(own), None]
    scale = front.loss_scale()
    present = {
        name: pair for name, pair in zip(names, call.pairs, strict=True) if pair[0] is not None
    }
    variables = [variable for _, variable in present.values()]
    clipped = [g if scale is None else tensors.multiply(g, 1 / scale) for g, _ in present.values()]
    for clipper in layout.clippers.values():
        clipped = front.clipped(clipper, list(zip(clipped, variables, strict=True)))
    return [own, summed(own), dict(zip(present, summed(clipped), strict=True))]


@dataclass(frozen=True)
class Step:
    layout: Layout
    state: State
    call: Call
    variables: Mapping[str, Any]
    accumulators: Mapping[int, Accumulator]
    guard: Guard | None
    tape: Tape | None
    replicas: Replicas | None

    def run(self) -> Any:
        with tf.control_dependencies(self.state.memory.initializers):
            return self._run()

    def _run(self) -> Any:
        front = self.layout.front
        watched, detail_every, offset = tf.unstack(self.state.settings.read_value())
        watched = tf.cast(watched, tf.bool) if self.tape else False
        loss_scale = front.loss_scale()
        loss_scale = None if loss_scale is None else tf.cast(loss_scale, tf.float64)
        raw = self._measure(loss_scale if front.takes_scaled_gradients else None)

        held = self.guard.holding(watched) if self.guard else False
        overflow = both(~raw.finite(), negate(held)) if front.skips_overflow else False
        ignored = either(held, overflow)
        clipped = self.replicas.clipped if self.replicas else None
        passage = Runner(self.layout, self.accumulators, clipped).run(raw, negate(ignored))
        verdict = self.guard.judge(passage, ignored) if self.guard else Verdict()
        allowed = both(negate(held), verdict.passed)
        due = passage.reached[-1]
        # Keras's own accumulation needs every micro-batch. Ours keeps them from the optimizer.
        wanted = True if self.layout.own_accumulation else due
        runs = True if self.layout.only_observes else either(overflow, both(allowed, wanted))

        call_number = self.state.calls.read_value()
        before, rate = self._iterations(), front.learning_rate()
        rate = math.nan if rate is None else tf.cast(tf.convert_to_tensor(rate), tf.float64)
        first = [before, rate, loss_scale, *passage.effects, *verdict.effects]
        if self.tape:
            measured, record = self.tape.before_update(
                passage, call_number, call_number + offset, detail_every
            )
            first += measured

        update = Update(self.layout, self.call, passage, overflow)
        if self.replicas:
            update = replace(update, strategy=self.replicas.strategy, by_replica=self.replicas.own)
        if self.layout.own_accumulation and not self.layout.only_observes:
            first += run_if(both(allowed, negate(overflow)), update.accumulate_dropped)
        call_optimizer, results = update.prepare(), []

        def apply() -> list[Any]:
            results.append(call_optimizer())
            return results

        def skip() -> list[Any]:
            return self.guard.complain(passage, verdict, watched) if self.guard else []

        with tf.control_dependencies(operations(first)):
            done = run_if(runs, apply, skip)
        with tf.control_dependencies(done):
            after = self._iterations()
            refused: Condition = False
            if front.skips_overflow:
                finite = both(negate(overflow), passage.flows[self.layout.handover].finite())
                refused = both(runs, front.refused_update(before, after, finite))
            taken = both(allowed, negate(refused))
            if self.layout.indices_of(AfterUpdate):
                done = done + run_if(both(taken, due), update.after)

        if self.tape:
            outcome = choose(due, int(Outcome.APPLIED), int(Outcome.ACCUMULATED))
            outcome = choose(allowed, outcome, int(Outcome.SKIPPED))
            outcome = choose(refused, int(Outcome.OVERFLOW), outcome)
            scale = math.nan if loss_scale is None else loss_scale
            check = verdict.check, verdict.streak, verdict.tripped
            with tf.control_dependencies(done):
                done = record(Facts(call_number, before, after, outcome, rate, scale, *check))
            with tf.control_dependencies(done):
                done = operations([self.state.calls.assign(call_number + 1, read_value=False)])
        result = results[0] if results and (runs is True or tf.executing_eagerly()) else None
        return front.finish(self.call, result, both(taken, negate(due)), done)

    def _measure(self, loss_scale: tf.Tensor | None) -> Flow:
        gradients = self.replicas.summed if self.replicas else [g for g, _ in self.call.pairs]
        flow = Flow.measure(
            self.variables, dict(zip(self.variables, gradients, strict=True)), loss_scale
        )
        sparse = {name for name, g in flow.present.items() if isinstance(g, tf.IndexedSlices)}
        self.layout.sparse = self.layout.sparse | sparse
        return flow

    def _iterations(self) -> tf.Tensor | int:
        counter = self.layout.front.counter(self.call)
        # A cast, unlike a plain read, is a copy even of one of TF1's reference variables.
        return 0 if counter is None else tf.cast(counter.read_value(), tf.float64)
