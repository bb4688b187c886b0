"""Processors and stats on plain `(gradient, variable)` pairs, with no optimizer."""

from collections.abc import Iterable

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Pair
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.internals import unconverted
from gradwatch.backends.tensorflow.names import Names, backing
from gradwatch.chain import processors as p
from gradwatch.chain.running import run_alone


@unconverted
def process(processor: p.GradientProcessor, grads_and_vars: p.GradsAndVars) -> p.GradsAndVars:
    internals.check_backend()
    variables = [variable for _, variable in grads_and_vars]
    names = Names().of(variables)
    gradients = {name: pair[0] for name, pair in zip(names, grads_and_vars, strict=True)}
    return run_alone(
        processor, Gradients.measure(dict(zip(names, variables, strict=True)), gradients)
    )


@unconverted
def compute_mean_abs_norm(grads_and_vars: Iterable[Pair]) -> tuple[tf.Tensor, tf.Tensor]:
    internals.check_backend()
    pairs = [(g, backing(v)) for g, v in grads_and_vars if g is not None]
    pairs = [(g, weight) for g, weight in pairs if weight.shape.num_elements()]

    def mean_abs(values: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        total = tf.reduce_sum(tf.cast(tf.abs(values), tf.float64))
        return total / weight.shape.num_elements()

    of_gradients = [mean_abs(tensors.elements(tensors.as_gradient(g, w), w), w) for g, w in pairs]
    of_weights = [mean_abs(w, w) for _, w in pairs]
    dtype = tf.float64 if any(w.dtype.base_dtype == tf.float64 for _, w in pairs) else tf.float32
    return tf.cast(tf.reduce_mean(of_gradients), dtype), tf.cast(tf.reduce_mean(of_weights), dtype)
