"""The arguments of one training step, and all else that it takes to run the step again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Nested
from gradwatch.events.block import Records

# Variables, each with the value that it had before a step.
Snapshot: TypeAlias = list[tuple[tf.Variable, tf.Tensor]]


class Program(NamedTuple):
    """The step as plain Python, and how it is compiled."""

    step: Callable[..., Nested]
    xla: bool
    autograph: bool


@dataclass(frozen=True)
class Batch:
    program: Program
    # `(args, kwargs)`.
    arguments: Nested
    # Seeds, counters and the like, which a step changes before anything is known to have failed.
    state: Snapshot

    @property
    def tensors(self) -> list[tf.Tensor]:
        """Those of the arguments."""
        return [tf.convert_to_tensor(tensor) for tensor in tensors_in(self.arguments)]

    @property
    def values(self) -> list[tf.Tensor]:
        """All that it holds: the arguments' tensors and arrays, and then the state."""
        return [*tensors_in(self.arguments), *(value for _, value in self.state)]

    def with_values(self, values: Sequence[tf.Tensor]) -> "Batch":
        given = iter(values)
        flat = tf.nest.flatten(self.arguments, expand_composites=True)
        parts = [next(given) if _is_data(part) else part for part in flat]
        arguments = tf.nest.pack_sequence_as(self.arguments, parts, expand_composites=True)
        return Batch(self.program, arguments, [(v, next(given)) for v, _ in self.state])

    def in_numpy(self) -> Nested:
        """As `failed_batch` shows it."""
        args, kwargs = tf.nest.map_structure(
            lambda part: np.asarray(part) if isinstance(part, tf.Tensor) else part, self.arguments
        )
        return (args, kwargs) if kwargs else args[0] if len(args) == 1 else args

    def arrays(self) -> dict[str, Records]:
        """As `save_batch` writes it, which is with no pickles."""
        arrays = enumerate(map(as_array, self.tensors))
        return {f"arr_{i}": a.astype(bytes) if a.dtype == object else a for i, a in arrays}


def tensors_in(arguments: Nested) -> list[tf.Tensor]:
    return [part for part in tf.nest.flatten(arguments, expand_composites=True) if _is_data(part)]


def specs_of(arguments: Nested) -> Nested:
    return tf.nest.map_structure(
        lambda part: tf.type_spec_from_value(part) if _is_data(part) else part, arguments
    )


def as_array(tensor: tf.Tensor) -> Records:
    """NumPy has no bfloat16 of its own, and so could neither summarise nor save it."""
    return np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor)


def _is_data(part: object) -> bool:
    if isinstance(part, tf.Variable):
        return False
    return isinstance(part, np.ndarray | np.generic | tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
