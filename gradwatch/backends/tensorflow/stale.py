"""Steps that were traced before a chain changed, and so would go on with the old one.

Nothing leads from an optimizer to the models and functions that call it, so this looks through all
of Python's objects. That takes a tenth of a second, and happens only when a chain changes on an
optimizer that has been used. It misses what `gc.freeze` hides: such a step keeps its old chain,
with no warning.
"""

import gc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradwatch.backends.keras_optimizers import innermost, optimizers_in
from gradwatch.backends.tensorflow.aliases import Model, Optimizer
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.names import first_copy
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter
from gradwatch.backends.tensorflow.optimizers.support import adapter_class


def retrace(model: Model) -> None:
    if getattr(model, "train_function", None) is not None:
        model.make_train_function(force=True)


def renew_traces(adapter: Adapter) -> bool:
    """Make the models that use the optimizer trace again. True if another function still has it."""
    inner = adapter.inner
    if current_graph() is not None or not _was_built(inner):
        return False
    for model in _instances(
        lambda kind: any("make_train_function" in vars(b) for b in kind.__mro__)
    ):
        if any(innermost(value) is inner for value in optimizers_in(model, adapter_class).values()):
            retrace(model)
    handle = first_copy(adapter.counter(None)).handle
    if not _is_captured(handle):
        return False
    gc.collect()  # traces hold cycles, so those just dropped are still there
    return _is_captured(handle)


def _was_built(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return False
    return bool(optimizer.built if hasattr(optimizer, "built") else len(optimizer.variables()) > 1)


def _is_captured(handle: tf.Tensor) -> bool:
    functions = _instances(lambda kind: kind.__name__ == "ConcreteFunction")
    return any(captured is handle for f in functions for captured in f.captured_inputs)


def _instances(wanted: Callable[[type], bool]) -> list[Any]:
    objects = gc.get_objects()
    kinds = {
        kind for kind in set(map(type, objects)) if not issubclass(kind, type) and wanted(kind)
    }
    return [candidate for candidate in objects if type(candidate) in kinds]
