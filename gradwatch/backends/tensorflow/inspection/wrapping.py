"""Shows an inspector each run of a training step: a custom loop's, or the one under `fit`."""

import inspect
from collections.abc import Callable

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Nested
from gradwatch.backends.tensorflow.inspection.batches import Program, tensors_in
from gradwatch.backends.tensorflow.inspection.inspector import Inspector
from gradwatch.backends.tensorflow.intercepting import is_draft, noting_drafts
from gradwatch.backends.tensorflow.internals import unconverted

INNER = "_gradwatch_wraps"


class Wrapped:
    """The function of a custom loop's step, compiled or not."""

    def __init__(self, step: Callable[..., Nested]) -> None:
        # Another watcher may have wrapped it first.
        self._step = step
        self.inner: tf.types.experimental.PolymorphicFunction = getattr(step, INNER, step)
        self._python = getattr(self.inner, "python_function", self.inner)
        self._signature = inspect.signature(self._python)
        self._program = Program(
            self._python,
            internals.is_compiled_by_xla(self.inner),
            internals.uses_autograph(self.inner),
        )
        self._shapes: set[object] = set()

    def run(self, inspector: Inspector, args: Nested, kwargs: Nested) -> Nested:
        bound, step = self._signature.bind(*args, **kwargs), self.inner
        arguments = bound.args, bound.kwargs
        inspector.backlog.add(self._program, arguments)
        is_compiled = step is not self._python and not tf.config.functions_run_eagerly()
        shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(arguments))
        if is_compiled and shapes in self._shapes:
            return self._step(*args, **kwargs)
        self._shapes.add(shapes if is_compiled else None)
        inspector.note_specs(self._program, arguments)
        with inspector.listening() as heard:
            result = self._step(*args, **kwargs)
        if not is_compiled:
            inspector.remember(heard, [])
        elif heard.layers or heard.losses:
            traced = step.get_concrete_function(*args, **kwargs)
            if inputs := traced.inputs[: len(traced.inputs) - len(traced.captured_inputs)]:
                inspector.remember(heard, inputs)
        return result


def under_fit(
    inspector: Inspector, program: Program, step: Callable[[Nested], Nested]
) -> Callable[[Nested], Nested]:
    """`step`, for Keras to run outside XLA, where any batch can be kept. It compiles itself."""

    @unconverted
    def heard_step(data: Nested) -> Nested:
        inspector.note_specs(program, ((data,), {}))
        with inspector.listening() as heard, noting_drafts():
            logs = step(data)
        if not is_draft():
            inspector.remember(heard, tensors_in(data) if tf.inside_function() else [])
        return logs

    inner = tf.function(heard_step, jit_compile=program.xla, autograph=False, reduce_retracing=True)

    @unconverted
    def inspected_step(data: Nested) -> Nested:
        in_graph = tf.inside_function()
        is_compiled = in_graph or (program.xla and not tf.config.functions_run_eagerly())
        if in_graph or (is_compiled and not inner.experimental_get_tracing_count()):
            inner.get_concrete_function(data)  # which makes the latch and any variables
            inspector.keep_initial_weights()
        inspector.backlog.add(program, ((data,), {}))
        return inner(data) if is_compiled else heard_step(data)

    return inspected_step
