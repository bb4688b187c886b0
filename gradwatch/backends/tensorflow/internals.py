"""Every private name of TensorFlow and Keras that gradwatch relies on.

The optimizer's are checked when attaching, so that a release which moves one gives a clear error.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.backend import Variable as _KerasVariable
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context, execute, record
from tensorflow.python.framework import config, function_def_to_graph, op_callbacks
from tensorflow.python.ops import control_flow_util

from gradwatch.backends.tensorflow.aliases import Gradient, Model, Nested, Optimizer, Variable
from gradwatch.chain.problems import wrong_backend

ALL_REDUCE = "_all_reduce_sum_gradients"
CLIP = "_clip_gradients"
JIT_COMPILE = "_jit_compile"
RUN_EAGERLY = "_run_eagerly"
DECAY = "_apply_weight_decay"
CURRENT_RATE = "_get_current_learning_rate"
_KERAS_NAMES = (
    ALL_REDUCE,
    CLIP,
    DECAY,
    CURRENT_RATE,
    "_get_variable_index",
    "_iterations",
    "_trainable_variables",
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def check_backend() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise wrong_backend(backend)


def check_keras_optimizer(optimizer: Optimizer) -> None:
    missing = [name for name in _KERAS_NAMES if not hasattr(optimizer, name)]
    if missing:
        raise RuntimeError(
            f"gradwatch cannot attach to the optimizers of Keras {keras.__version__}, which lack "
            f"{', '.join(missing)}. Upgrade gradwatch, or install Keras 3.5 to 3.16."
        )


def is_keras_variable(variable: object) -> bool:
    """In Keras 3.5, `keras.Variable` is only a subclass of the class that weights have."""
    return isinstance(variable, _KerasVariable)


def is_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def in_xla() -> bool:
    if tf.executing_eagerly():
        return False
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def keeps_order() -> bool:
    """Whether ops on one variable run in the order written, as in a `tf.function`."""
    return bool(getattr(tf.compat.v1.get_default_graph(), "_add_control_dependencies", False))


@contextlib.contextmanager
def off_the_tape() -> Iterator[None]:
    """A tape that is still open would look for the gradient of each branch and call, and fail."""
    with record.stop_recording():
        yield


def barrier(tensors: Nested) -> Nested:
    """The same tensors. XLA's optimizations do not look through this."""
    return tf.nest.pack_sequence_as(tensors, xla.optimization_barrier(*tf.nest.flatten(tensors)))


def reduce_together(
    tensors: Sequence[tf.Tensor], axes: list[int], reducer: object
) -> list[tf.Tensor]:
    """One reduction of several tensors under XLA, from zeros. `reducer` is a concrete function."""
    zeros = [tf.zeros([], tensor.dtype) for tensor in tensors]
    return list(xla.variadic_reduce(list(tensors), zeros, axes, reducer))


def keep_branch_whole(result: tf.Tensor) -> None:
    """Run the cond that gave `result` as one op, and not as switches among all of its ops.

    One switch moves the whole step onto a slower executor, which also visits each op of the way
    not taken. But a whole cond must fit on one device, which is certain only with no GPU.
    """
    cond = result.op.inputs[0].op if result.op.type == "Identity" else result.op
    if cond.type in ("If", "StatelessIf") and not has_gpu():
        cond._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def like(compiled: object, function: Callable[[Nested], Nested]) -> Callable[[Nested], Nested]:
    """`function` as a `tf.function` with the options of `compiled`."""
    twin: Callable[[Nested], Nested] = tf.function(
        function,
        jit_compile=getattr(compiled, "_jit_compile", None),
        autograph=getattr(compiled, "_autograph", True),
        reduce_retracing=getattr(compiled, "_reduce_retracing", False),
    )
    return twin


def is_compiled_by_xla(function: object) -> bool:
    """Of a `tf.function` or a Keras model."""
    return bool(getattr(function, JIT_COMPILE, False))


def unconverted(function: _Function) -> _Function:
    """Keep AutoGraph out of a function of ours, as it stays out of those of Keras."""
    wrapped: _Function = tf.autograph.experimental.do_not_convert(function)
    return wrapped


def uses_autograph(function: object) -> bool:
    return bool(getattr(function, "_autograph", False))


def forces_a_retrace(variable: tf.Variable) -> bool:
    """Whether a `tf.function` noted its making. If the class is renamed, only time is lost."""
    return type(variable).__name__ == "UnliftedInitializerVariable"


def run_op(kind: str, outputs: int, inputs: Sequence[tf.Tensor], attrs: Sequence[object]) -> Nested:
    """Run an op eagerly. `attrs` has each name followed by its value."""
    return execute.execute(kind.encode(), outputs, inputs, tuple(attrs), context.context())


def called_graph(op: tf.Operation, attr: str) -> tf.Graph:
    """The function that an attribute names: a branch, a loop's part, or what a call calls."""
    kept = {"then_branch": "true", "else_branch": "false"}.get(attr, attr)
    if (graph := getattr(op, f"_{kept}_graph", None)) is None:
        with op.graph.as_default():
            definition = op.graph._get_function(op.get_attr(attr).name).cached_definition
            graph = function_def_to_graph.function_def_to_graph(definition)
    return graph


@contextlib.contextmanager
def on_each_op(callback: Callable[..., None]) -> Iterator[None]:
    """`callback(type, inputs, attrs, outputs, op_name, graph)`, for this thread's new ops."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def has_mask(tensor: object) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def loss_options(loss: keras.Loss) -> dict[str, object]:
    return getattr(loss, "_fn_kwargs", {})


def second_moments(optimizer: Optimizer) -> list[Variable]:
    return [v for v in getattr(optimizer, "_velocities", None) or () if v is not None]


def creation_order(variable: tf.Variable) -> int:
    serial = str(getattr(variable, "_unique_id", "")).rpartition("_")[2]
    return int(serial) if serial.isdigit() else 0


def is_layer(model: Model) -> bool:
    """False for a plain `tf.Module`."""
    return hasattr(model, "_flatten_layers")


def sublayers(layer: Model) -> list[Model]:
    """The layers directly below a Keras 3 or `tf_keras` layer."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def steps_per_execution(model: Model) -> int:
    steps = getattr(model, "_steps_per_execution", None)  # a variable in `tf_keras`
    return int(getattr(model, "steps_per_execution", 1) or 1) if steps is None else int(steps)


def strategy_of(optimizer: Optimizer) -> tf.distribute.Strategy:
    return getattr(optimizer, "_distribution_strategy", None) or tf.distribute.get_strategy()


def built_variables(optimizer: Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def calls_taken(optimizer: Optimizer) -> Variable:
    """Unlike `iterations`, this counts each micro-batch of Keras's own accumulation."""
    return optimizer._iterations


def accumulator(optimizer: Optimizer, variable: Variable) -> Variable:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def legacy_loss_tracker(model: Model) -> keras.Metric | None:
    """`tf_keras` leaves this out of `model.metrics` until the first step."""
    return getattr(getattr(model, "compiled_loss", None), "_total_loss_mean", None)


def legacy_build(optimizer: Optimizer, variables: list[Variable]) -> None:
    (getattr(optimizer, "build", None) or optimizer._create_all_weights)(variables)


def legacy_rate(optimizer: Optimizer) -> tf.Tensor:
    """The rate of a `tf_keras` or `tf.compat.v1` optimizer: a value, a schedule or a function."""
    if hasattr(optimizer, "_decayed_lr"):
        return optimizer._decayed_lr(tf.float32)
    return getattr(optimizer, "_lr", getattr(optimizer, "_learning_rate", None))


def legacy_clip(
    optimizer: Optimizer, gradients: list[Gradient | None], variables: list[Variable]
) -> list[Gradient | None]:
    if hasattr(optimizer, CLIP):
        return list(optimizer._clip_gradients(gradients))
    pairs = optimizer._transform_gradients(list(zip(gradients, variables, strict=True)))
    return [gradient for gradient, _ in pairs]


def legacy_settings(optimizer: Optimizer) -> dict[str, Any]:
    """A `tf.compat.v1` optimizer has no config, only attributes such as `_epsilon`."""
    return {key.lstrip("_"): value for key, value in vars(optimizer).items()}


def shared_values() -> tuple[Callable[[str, str], None], Callable[[str, float], str]]:
    """Sets and gets, in the key-value store of the workers' coordination service."""
    own = context.context()
    return own.set_config_key_value, lambda k, seconds: own.get_config_key_value(
        k, int(seconds * 1e3)
    )
