"""Shows probes and replay the training step: see `gradwatch.recording.inspections.Inspector`."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model, Nested, Optimizer
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.inspection import cuts, replay, tracing
from gradwatch.backends.tensorflow.inspection.backlog import Backlog
from gradwatch.backends.tensorflow.inspection.evaluation import UnsupportedError
from gradwatch.backends.tensorflow.inspection.latch import MOST_KEPT_UNDER_XLA, Latch, LatestValues
from gradwatch.backends.tensorflow.inspection.listening import Heard, layers_by_path, listening
from gradwatch.backends.tensorflow.inspection.probing import Prober, summary_of
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.names import Names, backing, weights_of
from gradwatch.backends.tensorflow.optimizers.adapter import innermost
from gradwatch.events.inspections import Cut, Probe
from gradwatch.recording.faults import empty_batch, unknown
from gradwatch.recording.inspections import Replayed
from gradwatch.recording.measuring.summaries import number

# Seeds, counters and the like, which a step changes before anything is known to have failed.
_SMALL_STATE = 1 << 16
_MOMENT_SAMPLE = 16

Stood = list[tuple[tf.Variable, tf.Tensor]]


@dataclass(frozen=True)
class Batch:
    """The arguments of one step, `(args, kwargs)`, and the small state from before it."""

    arguments: Nested
    state: Stood

    @property
    def tensors(self) -> list[tf.Tensor]:
        return tensors_in(self.arguments)


class Program(NamedTuple):
    """The step as plain Python, and how it is compiled."""

    step: Callable[..., Nested]
    xla: bool
    autograph: bool


class Inspector:
    """It lives as long as the step's traces do, which is often longer than one session."""

    def __init__(self, model: Model, optimizers: Sequence[Optimizer], *, in_fit: bool) -> None:
        self.latch = Latch()
        self.model, self._optimizers, self._in_fit = model, optimizers, in_fit
        # That of the batch which is kept.
        self._program: Program | None = None
        self._backlog: Backlog[tuple[Program, Batch]] = Backlog(self.latch)
        self._probers: list[Prober | Heard] = []
        self._eager: Heard | None = None
        self._scales_loss: bool | None = None
        self._batch: Callable[[], Batch] | None = None
        self._specs: Nested = None
        self._latest: LatestValues | None = None
        self._initial: Stood = []
        self._is_first = False
        self._small: list[tf.Variable] = []
        self._keeps = 0
        self._replayed: Replayed | None = None

    def begin(self, *, probing: bool) -> None:
        """Before the first step: its probe is of the weights as they are now."""
        self._initial, self._is_first, self._keeps = [], probing, 0
        self.keep_initial_weights()

    def keep_initial_weights(self) -> None:
        """Call it again if the first step has built the model, but has not yet updated it."""
        weights = self._trainable() if self._is_first else []
        if sum(weight.shape.num_elements() for weight in weights) <= MOST_KEPT_UNDER_XLA:
            kept = {id(weight) for weight, _ in self._initial}
            with tf.init_scope():
                self._initial += [(w, w.read_value()) for w in weights if id(w) not in kept]

    def end(self) -> None:
        self.arm(False)
        self._settle()
        self._initial, self._is_first, self._eager = [], False, None
        if self._latest is None:
            self._batch = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[Heard]:
        """Around the step's own code. The caller then passes what was heard to `remember`."""
        self._eager = None
        with listening(self.model, self._optimizers) as heard:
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
        self._program = self._program or program
        self._specs = tf.nest.map_structure(
            lambda part: tf.type_spec_from_value(part) if _is_data(part) else part, arguments
        )

    def is_open(self) -> bool:
        """False while a failed step is kept. This waits for the step before."""
        self._settle()
        return self._batch is None or self.latch.is_open()

    def keep(self, program: Program, arguments: Nested) -> None:
        """Before each step, from the host or from the graph around the step."""
        self._keeps += 1
        if self._keeps <= 2 or tf.inside_function():  # the first step may build the model
            self._small = self._small_state()
        state = [(variable, variable.read_value()) for variable in self._small]
        values = [*tensors_in(arguments), *(value for _, value in state)]
        if not tf.inside_function():
            if self._batch is None:
                self._program, self._batch = program, lambda: Batch(arguments, state)
            self._backlog.add((program, Batch(arguments, state)), values)
            if self._backlog.is_full:
                self._settle()
            return
        if self._latest is None or self._latest.dtypes != [value.dtype for value in values]:
            self._latest = LatestValues([value.dtype for value in values])
        self._latest.replace(values, self.latch)
        latest, count, variables = self._latest, len(values) - len(state), [v for v, _ in state]

        def read() -> Batch:
            found = latest.read()
            return Batch(
                _with_tensors(arguments, found), list(zip(variables, found[count:], strict=True))
            )

        self._program, self._batch = program, read

    def _settle(self) -> None:
        """Of the batches in the backlog, keep the one that failed, or else the latest."""
        if found := self._backlog.take():
            self._program, self._batch = found[0], lambda: found[1]

    def arm(self, armed: bool) -> None:
        self.latch.arm(armed)
        self._replayed = None

    def probe(self, step: int) -> Probe | None:
        is_late = self._is_first and len(self._initial) < len(self._trainable())
        initial, self._initial, self._is_first = self._initial, [], False
        self._settle()
        if self._batch is None or self._program is None:
            return None
        batch = self._batch()
        tensors = [tf.convert_to_tensor(tensor) for tensor in batch.tensors]
        is_target = self._targets(batch) or [index > 0 for index in range(len(tensors))]
        inputs, targets = (
            tuple(summary_of(t) for t, flag in zip(tensors, is_target, strict=True) if flag == side)
            for side in (False, True)
        )
        scaled = any(isinstance(o, keras.optimizers.LossScaleOptimizer) for o in self._optimizers)
        scales_loss = self._scales_loss if scaled else None
        probe = Probe(step, inputs, targets, scales_loss=scales_loss, is_late=is_late)
        probe = replace(probe, second_moment=self._moment())
        if self._eager is not None:
            return Prober(self._eager, False).probe(probe, tensors, initial)
        xla = self._program.xla
        self._probers = [Prober(p, xla) if isinstance(p, Heard) else p for p in self._probers]
        fitting = (p for p in reversed(self._probers) if isinstance(p, Prober) and p.fits(tensors))
        prober = next(fitting, None)
        return prober.probe(probe, tensors, [*initial, *batch.state]) if prober else probe

    def replay(self) -> Replayed:
        self._replayed = self._replayed or self._replay()
        return self._replayed

    def _replay(self) -> Replayed:
        self._settle()
        assert self._batch is not None
        assert self._program is not None
        batch = self._batch()
        tensors = [tf.convert_to_tensor(tensor) for tensor in batch.tensors]
        arrays = [np.asarray(tensor) for tensor in tensors]
        args, kwargs = tf.nest.map_structure(
            lambda part: np.asarray(part) if isinstance(part, tf.Tensor) else part, batch.arguments
        )
        shown = (args, kwargs) if kwargs else args[0] if len(args) == 1 else args
        saved = {
            f"arr_{i}": a.astype(bytes) if a.dtype == object else a for i, a in enumerate(arrays)
        }
        names = Names(self.model)
        known = dict(zip(names.of(weights_of(self.model)), weights_of(self.model), strict=True))
        for hook in filter(None, map(Hook.find, self._optimizers)):
            known |= hook.names.variables
        failed = replay.Failed(
            tensors,
            self._targets(batch),
            [*self.latch.kept(), *batch.state],
            {id(backing(variable).handle): name for name, variable in known.items()},
            self._program.xla,
        )
        if failed.size == 0:
            return Replayed(empty_batch(), batch=shown, arrays=saved)
        try:
            self.note_specs(self._program, _with_tensors(batch.arguments, tensors))
            found = replay.replay(self._trace(), failed)
        except (UnsupportedError, tf.errors.ResourceExhaustedError) as error:
            reason = error if isinstance(error, UnsupportedError) else "it needs too much memory"
            found = Replayed(unknown(f"the step cannot be replayed: {reason}"))
        return replace(found, batch=shown, arrays=saved)

    def cuts(self) -> list[tuple[object, Cut]]:
        hooks = filter(None, map(Hook.find, self._optimizers))
        if self._specs is None or not any(hook.saw_no_gradient for hook in hooks):
            return []
        self._settle()
        with listening(self.model, ()) as heard:
            trace = self._trace()
        loss = heard.losses[-1].value if heard.losses else None
        return [
            (step.optimizer, cut) for step in trace.steps for cut in cuts.cuts(trace, step, loss)
        ]

    def _trace(self) -> tracing.Trace:
        assert self._program is not None
        step, _, autograph = self._program
        paths = {id(layer): path for path, layer in reversed([*layers_by_path(self.model)])}
        with keeping_random_states():
            return tracing.trace(step, self._specs, paths, autograph)

    def _targets(self, batch: Batch) -> list[bool] | None:
        """Under `fit`, whatever follows `x`."""
        data = batch.arguments[0][0] if self._in_fit else None
        if not isinstance(data, tuple):
            return None
        return [index > 0 for index, part in enumerate(data) for _ in tensors_in(part)]

    def _trainable(self) -> list[tf.Variable]:
        return [backing(weight) for weight in weights_of(self.model) if weight.trainable]

    def _small_state(self) -> list[tf.Variable]:
        """Batch norm's statistics are left out, since training does not read them."""
        layers = [self.model, *(layer for _, layer in layers_by_path(self.model))]
        fixed = {
            id(weight)
            for layer in layers
            if isinstance(layer, keras.layers.BatchNormalization)
            or not getattr(layer, "trainable", True)
            for weight in layer.weights
        }
        return [
            backing(variable)
            for variable in getattr(self.model, "non_trainable_variables", ())
            if id(variable) not in fixed and math.prod(variable.shape) <= _SMALL_STATE
        ]

    def _moment(self) -> float | None:
        moments = [m for o in self._optimizers for m in internals.second_moments(innermost(o))]
        chosen = moments[:: max(1, len(moments) // _MOMENT_SAMPLE)]
        means = [float(tf.reduce_mean(m.value)) for m in chosen if math.prod(m.shape) <= 1 << 22]
        return number(math.sqrt(np.median(means))) if means else None


def can_inspect(optimizers: Sequence[Optimizer]) -> bool:
    """Only Keras 3's, on one replica, and outside graph mode."""
    plain = tf.distribute.get_strategy() if not tf.distribute.has_strategy() else None
    return current_graph() is None and all(
        isinstance(o, keras.Optimizer) and internals.strategy_of(innermost(o)) is plain
        for o in optimizers
    )


def tensors_in(arguments: Nested) -> list[tf.Tensor]:
    return [part for part in tf.nest.flatten(arguments, expand_composites=True) if _is_data(part)]


def _is_data(part: object) -> bool:
    if isinstance(part, tf.Variable):
        return False
    return isinstance(part, np.ndarray | np.generic | tf.Tensor | tf.RaggedTensor | tf.SparseTensor)


def _with_tensors(arguments: Nested, tensors: Sequence[tf.Tensor]) -> Nested:
    given = iter(tensors)
    flat = tf.nest.flatten(arguments, expand_composites=True)
    parts = [next(given) if _is_data(part) else part for part in flat]
    return tf.nest.pack_sequence_as(arguments, parts, expand_composites=True)


@contextlib.contextmanager
def keeping_random_states() -> Iterator[None]:
    """A trace runs the step's Python code, which may draw numbers."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
