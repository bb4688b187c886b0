"""Shows probes and replay the training step: see `gradwatch.recording.inspections.Inspector`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from gradwatch.backends.keras_optimizers import innermost
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model, Nested, Optimizer
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.inspection import cuts, replay, tracing
from gradwatch.backends.tensorflow.inspection.backlog import Backlog
from gradwatch.backends.tensorflow.inspection.batches import (
    Batch,
    Program,
    Snapshot,
    specs_of,
    tensors_in,
)
from gradwatch.backends.tensorflow.inspection.evaluation import UnsupportedError
from gradwatch.backends.tensorflow.inspection.latch import MOST_KEPT_UNDER_XLA, Latch
from gradwatch.backends.tensorflow.inspection.listening import Heard, listening
from gradwatch.backends.tensorflow.inspection.probing import Prober, summary_of
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.names import Names, backing, weights_of
from gradwatch.events.inspections import Cut, Probe
from gradwatch.recording.faults import empty_batch, unknown
from gradwatch.recording.inspections import Replayed
from gradwatch.recording.measuring.summaries import number

# A probe takes the second moment of this many variables, and of none that is larger than this.
_MOMENTS, _LARGEST_MOMENT = 16, 1 << 22


class Inspector:
    """It lives as long as the step's traces do, which is often longer than one session."""

    def __init__(self, model: Model, optimizers: Sequence[Optimizer], *, in_fit: bool) -> None:
        self._model, self._optimizers, self._in_fit = model, optimizers, in_fit
        self.latch = Latch()
        self.backlog = Backlog(model, self.latch)
        # The step, and the specs of its arguments, as it was last traced or run eagerly.
        self._traced: tuple[Program, Nested] | None = None
        # One for each trace. A `Heard` becomes a `Prober` once a probe needs it.
        self._probers: list[Prober | Heard] = []
        self._eager: Heard | None = None
        self._scales_loss: bool | None = None
        # The initial weights, until the first probe.
        self._initial: Snapshot | None = None
        self._replayed: Replayed | None = None

    def begin(self, *, probing: bool) -> None:
        """Before the first step: its probe is of the weights as they are now."""
        self._initial = [] if probing else None
        self.keep_initial_weights()

    def keep_initial_weights(self) -> None:
        """Call it again if the first step has built the model, but has not yet updated it."""
        if self._initial is None:
            return
        weights, kept = self._trainable(), {id(weight) for weight, _ in self._initial}
        if sum(weight.shape.num_elements() for weight in weights) <= MOST_KEPT_UNDER_XLA:
            with tf.init_scope():
                self._initial += [(w, w.read_value()) for w in weights if id(w) not in kept]

    def end(self) -> None:
        self.arm(False)
        self.backlog.clear()
        self._initial = self._eager = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[Heard]:
        """Around the step's own code. The caller then passes what was heard to `remember`."""
        self._eager = None
        with listening(self._model, self._optimizers) as heard:
            yield heard

    def remember(self, heard: Heard, inputs: list[tf.Tensor]) -> None:
        """`inputs` are the tensors of the batch in a trace, and none for an eager run."""
        if heard.layers or heard.losses or heard.scales_loss:
            self._scales_loss = heard.scales_loss
        heard = replace(heard, inputs=inputs).only(inputs[0].graph if inputs else None)
        if inputs:
            self._probers.append(heard)
        else:
            self._eager = heard

    def note_specs(self, program: Program, arguments: Nested) -> None:
        """All that it takes to trace the step, even if this trace is about to fail."""
        self._traced = program, specs_of(arguments)

    def arm(self, armed: bool) -> None:
        self.latch.arm(armed)
        self._replayed = None

    def is_open(self) -> bool:
        """False while a failed step is kept. This waits for the step before."""
        return self.backlog.kept() is None or self.latch.is_open()

    def probe(self, step: int) -> Probe | None:
        is_late = self._initial is not None and len(self._initial) < len(self._trainable())
        initial, self._initial = self._initial or [], None
        if (batch := self.backlog.kept()) is None:
            return None
        tensors = batch.tensors
        is_target = self._targets(batch) or [index > 0 for index in range(len(tensors))]
        inputs, targets = (
            tuple(summary_of(t) for t, flag in zip(tensors, is_target, strict=True) if flag == side)
            for side in (False, True)
        )
        scaled = any(isinstance(o, keras.optimizers.LossScaleOptimizer) for o in self._optimizers)
        scales_loss = self._scales_loss if scaled else None
        probe = Probe(step, inputs, targets, scales_loss=scales_loss, is_late=is_late)
        probe = replace(probe, second_moment=self._second_moment())
        if self._eager is not None:
            return Prober(self._eager, False).probe(probe, tensors, initial)
        xla = batch.program.xla
        self._probers = [Prober(p, xla) if isinstance(p, Heard) else p for p in self._probers]
        fitting = (p for p in reversed(self._probers) if isinstance(p, Prober) and p.fits(tensors))
        prober = next(fitting, None)
        return prober.probe(probe, tensors, [*initial, *batch.state]) if prober else probe

    def replay(self) -> Replayed:
        if self._replayed is None:
            batch = self.backlog.kept()
            assert batch is not None
            found = self._replay(batch)
            self._replayed = replace(found, batch=batch.in_numpy(), arrays=batch.arrays())
        return self._replayed

    def cuts(self) -> list[tuple[object, Cut]]:
        if self._traced is None or not any(hook.saw_no_gradient for hook in self._hooks()):
            return []
        with listening(self._model, ()) as heard:
            trace = tracing.trace(*self._traced, self._model)
        loss = heard.losses[-1].value if heard.losses else None
        return [
            (step.optimizer, cut) for step in trace.steps for cut in cuts.cuts(trace, step, loss)
        ]

    def _replay(self, batch: Batch) -> Replayed:
        weights = weights_of(self._model)
        known = dict(zip(Names(self._model).of(weights), weights, strict=True))
        for hook in self._hooks():
            known |= hook.names.variables
        failed = replay.Failed(
            batch.tensors,
            self._targets(batch),
            [*self.latch.kept(), *batch.state],
            {id(backing(variable).handle): name for name, variable in known.items()},
            batch.program.xla,
        )
        if failed.size == 0:
            return Replayed(empty_batch())
        try:
            trace = tracing.trace(batch.program, specs_of(batch.arguments), self._model)
            return replay.replay(trace, failed)
        except (UnsupportedError, tf.errors.ResourceExhaustedError) as error:
            reason = error if isinstance(error, UnsupportedError) else "it needs too much memory"
            return Replayed(unknown(f"the step cannot be replayed: {reason}"))

    def _hooks(self) -> Iterator[Hook]:
        return filter(None, map(Hook.find, self._optimizers))

    def _targets(self, batch: Batch) -> list[bool] | None:
        """Under `fit`, whatever follows `x`."""
        data = batch.arguments[0][0] if self._in_fit else None
        if not isinstance(data, tuple):
            return None
        return [index > 0 for index, part in enumerate(data) for _ in tensors_in(part)]

    def _trainable(self) -> list[tf.Variable]:
        return [backing(weight) for weight in weights_of(self._model) if weight.trainable]

    def _second_moment(self) -> float | None:
        moments = [m for o in self._optimizers for m in internals.second_moments(innermost(o))]
        chosen = moments[:: max(1, len(moments) // _MOMENTS)]
        small = [moment for moment in chosen if math.prod(moment.shape) <= _LARGEST_MOMENT]
        means = [float(tf.reduce_mean(moment.value)) for moment in small]
        return number(math.sqrt(np.median(means))) if means else None


def can_inspect(optimizers: Sequence[Optimizer]) -> bool:
    """Only Keras 3's, on one replica, and outside graph mode."""
    plain = tf.distribute.get_strategy() if not tf.distribute.has_strategy() else None
    return current_graph() is None and all(
        isinstance(o, keras.Optimizer) and internals.strategy_of(innermost(o)) is plain
        for o in optimizers
    )
