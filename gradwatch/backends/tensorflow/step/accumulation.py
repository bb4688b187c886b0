"""Sums of micro-batches: `AccumGradOptimizer`'s, and a look into Keras's own."""

from collections.abc import Mapping

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Effects, Gradient, Optimizer, Variable
from gradwatch.backends.tensorflow.conditions import Condition, both, run_if
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.names import backing
from gradwatch.chain.wrappers import Accumulate


class Accumulator:
    """`AccumGradOptimizer`'s state for one set of variables."""

    def __init__(
        self, memory: Memory, stage: Accumulate, variables: Mapping[str, Variable]
    ) -> None:
        self._stage = stage
        self._count = memory.variable([], tf.int64)
        self._sums = {
            name: memory.variable(weight.shape.as_list(), _sum_dtype(weight))
            for name, weight in ((name, backing(v)) for name, v in variables.items())
        }
        # A variable may have a gradient in only some of the micro-batches.
        self._fed: set[str] = set()

    def add(self, grads: Gradients, usable: Condition) -> tuple[tf.Tensor, Effects]:
        """Add the micro-batch if it is `usable`. Returns whether that completes the total."""
        self._fed.update(grads.present)

        def add_all() -> Effects:
            added = [add_to(self._sums[name], g) for name, g in grads.present.items()]
            return [*added, self._count.assign_add(1, read_value=False)]

        done = run_if(usable, add_all)
        with tf.control_dependencies(done):
            return both(usable, self._count.read_value() >= self._stage.niter), done

    def total(self, grads: Gradients) -> tuple[Gradients, Effects]:
        """The total in place of `grads`'s gradients, and the ops that start the next one."""
        names = [name for name in grads.by_name if name in self._fed]
        totals = {name: self._sums[name].read_value() for name in names}
        with tf.control_dependencies(list(totals.values())):
            sums = [self._count, *(self._sums[name] for name in names)]
            resets = [s.assign(tf.zeros(s.shape, s.dtype), read_value=False) for s in sums]
        if tf.executing_eagerly():
            self._fed.clear()
        for name, total in totals.items():
            total = total / self._stage.niter if self._stage.reduce == "mean" else total
            totals[name] = tf.cast(total, backing(grads.variables[name]).dtype.base_dtype)
        return grads.changed(totals), resets


def own_mean(optimizer: Optimizer, grads: Gradients) -> Gradients:
    """The mean that Keras is about to form from its accumulators and this micro-batch."""
    steps = optimizer.gradient_accumulation_steps
    means = {}
    for name, gradient in grads.present.items():
        variable = grads.variables[name]
        so_far = backing(internals.accumulator(optimizer, variable))
        means[name] = (tensors.dense(gradient, backing(variable)) + so_far) / steps
    return grads.changed(means)


def drop_own_total(optimizer: Optimizer) -> Effects:
    """Take Keras back to the start of this total. Any of its micro-batches may hold the spike."""
    sums = [internals.accumulator(optimizer, v) for v in internals.built_variables(optimizer)]
    resets = [
        s.assign(tf.zeros(s.shape, s.dtype)) for s in (backing(s) for s in sums if s is not None)
    ]
    taken = backing(internals.calls_taken(optimizer))
    return [*resets, taken.assign_sub(optimizer.gradient_accumulation_steps - 1)]


def add_to(total: tf.Variable, gradient: Gradient) -> tf.Operation:
    gradient = tensors.map_values(gradient, lambda values: tf.cast(values, total.dtype))
    if isinstance(gradient, tf.IndexedSlices):
        return tf.raw_ops.ResourceScatterAdd(
            resource=total.handle, indices=gradient.indices, updates=gradient.values
        )
    return total.assign_add(gradient, read_value=False)


def _sum_dtype(weight: tf.Variable) -> tf.DType:
    return tf.float32 if weight.dtype.size < 4 else weight.dtype.base_dtype
