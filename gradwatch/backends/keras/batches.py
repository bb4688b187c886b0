"""Each batch's info under `fit`. The compiled step notes it, since one call may run many."""

import time
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from gradwatch.backends.keras.aliases import Logs
from gradwatch.backends.keras.losses import LossListener, Weighted
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Gradient, Nested, Optimizer
from gradwatch.backends.tensorflow.buffers.ring import Ring
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.inspection.batches import Program
from gradwatch.backends.tensorflow.inspection.inspector import Inspector
from gradwatch.backends.tensorflow.inspection.wrapping import under_fit
from gradwatch.backends.tensorflow.internals import unconverted
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.step_info import StepInfo

_LEAST_CAPACITY = 8192
# For each optimizer: its calls so far, whether the loss is known, and the loss.
_COLUMNS = 3


class BatchNotes:
    """Wraps `train_step` so that it pushes a row for each batch. It lives as long as the trace."""

    def __init__(
        self, optimizers: Mapping[str, Optimizer], least_room: int, inspector: Inspector | None
    ) -> None:
        self.listener, self.inspector = LossListener(), inspector
        self._optimizers = optimizers
        self._memory = Memory(None)
        self.ring = Ring(self._memory, _COLUMNS * len(optimizers), max(_LEAST_CAPACITY, least_room))

    def wrap(self, train_step: Callable[[Nested], Logs], *, xla: bool) -> Callable[[Nested], Logs]:
        begin, end = unconverted(self.listener.begin), unconverted(self._end)
        # A `train_step` that is itself a `tf.function` would keep its trace, and so the chain of
        # one `fit` for all others. A new one takes its place.
        body = getattr(train_step, "python_function", train_step)

        # Left open to AutoGraph, which `tf_keras` applies to the model's layers through this.
        def noted_train_step(data: Nested) -> Logs:
            begin()
            logs = body(data)
            end(logs)
            return logs

        noted = (
            noted_train_step if body is train_step else internals.like(train_step, noted_train_step)
        )
        if self.inspector is None:
            return noted
        program = Program(body, xla, internals.uses_autograph(train_step))
        return under_fit(self.inspector, program, noted)

    def _end(self, logs: Logs) -> None:
        losses = self.listener.end(logs, self._optimizers)
        context = tf.distribute.get_replica_context()
        if not tf.distribute.has_strategy():
            self._push([None if loss is None else loss[0] for loss in losses])
            return

        def push_once(strategy: tf.distribute.Strategy, means: list[Gradient | None]) -> None:
            self._push([strategy.experimental_local_results(mean)[0] for mean in means])

        context.merge_call(push_once, args=([_over_replicas(context, loss) for loss in losses],))

    def _push(self, losses: Sequence[tf.Tensor | None]) -> None:
        row = []
        for optimizer, loss in zip(self._optimizers.values(), losses, strict=True):
            hook = Hook.find(optimizer)
            calls = 0.0
            if hook and hook.state:
                # Only now is the device known, since the model may have been unbuilt until now.
                calls, self._memory.device = hook.state.calls.read_value(), hook.state.memory.device
            row += [calls, float(loss is not None), 0.0 if loss is None else loss]
        known = [loss for loss in losses if loss is not None]
        if self.inspector and known:
            self.inspector.latch.close_if(~tf.math.is_finite(tf.add_n(known)))
        self.ring.allocate()
        self.ring.push(tf.stack([tf.convert_to_tensor(value, tf.float64) for value in row]))


def _over_replicas(
    context: tf.distribute.ReplicaContext, loss: Weighted | None
) -> tf.Tensor | None:
    if loss is None:
        return None
    value, weight = loss
    weighted = tf.stack([tf.math.multiply_no_nan(value, weight), weight])
    total = context.all_reduce(tf.distribute.ReduceOp.SUM, weighted)
    return total[0] / total[1]


class FitSteps:
    """Adds what the host knows to the notes: the epoch, the batch and the time."""

    describes_every_call = True

    def __init__(self, notes: BatchNotes, batches_per_call: int) -> None:
        self._ring = notes.ring
        self._ring.fetch()
        self._batches_per_call = batches_per_call
        self.begin_epoch(UNKNOWN)

    def begin_epoch(self, epoch: int, batch: int = 0) -> None:
        """The epoch before must be drained."""
        self._epoch, self._batch = epoch, batch
        # When each call of the train function ended, from that with the next batch on.
        self._times: list[float] = []
        self._calls_forgotten = batch // self._batches_per_call

    def after_call(self) -> None:
        self._times.append(time.time())

    def collect(self) -> Sequence[list[StepInfo]]:
        rows = self._ring.fetch()
        infos: list[list[StepInfo]] = [[] for _ in range(rows.shape[1] // _COLUMNS)]
        for row in rows.reshape(len(rows), len(infos), _COLUMNS).tolist():
            call = self._batch // self._batches_per_call - self._calls_forgotten
            when = self._times[call] if call < len(self._times) else time.time()
            for own, (calls, known, loss) in zip(infos, row, strict=True):
                own.append(
                    StepInfo(int(calls), when, loss if known else None, self._epoch, self._batch)
                )
            self._batch += 1
        done = min(self._batch // self._batches_per_call - self._calls_forgotten, len(self._times))
        del self._times[:done]
        self._calls_forgotten += done
        return infos
