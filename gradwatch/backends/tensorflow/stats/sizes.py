"""How a step is measured depends on the sizes of its variables. These are the rules."""

import math

import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.gradients.measured import Gradients

_LEAST_SAMPLE = 1 << 14
# A sparse gradient up to this size is simply made dense on a detail step.
_LARGE_TABLE = 1 << 16
# In elements of all the weights, large tables aside.
_SMALL = 1 << 16
_MOST_KEPT_WHOLE = 1 << 20
_MODEST = 1 << 24


def is_large_table(grads: Gradients, name: str) -> bool:
    return isinstance(grads.by_name[name], tf.IndexedSlices) and grads.size(name) > _LARGE_TABLE


def is_small(raw: Gradients) -> bool:
    """Whether a pass over all the weights costs less than a branch around it."""
    return sum(map(raw.size, raw.present)) <= _SMALL


def is_modest(raw: Gradients) -> bool:
    """Whether memory for one more set of gradients is a fair price for a faster step."""
    return sum(_dense_sizes(raw).values()) <= _MODEST


def strides(raw: Gradients) -> dict[str, int]:
    """For each weight whose update is measured on a sample, the distance between its elements.

    The smallest weights are kept whole, as long as they fit.
    """
    sizes = _dense_sizes(raw)
    limit = max(sizes.values(), default=0)
    while sum(size for size in sizes.values() if size <= limit) > _MOST_KEPT_WHOLE:
        limit = max((size for size in sizes.values() if size < limit), default=0)
    found = {name: _stride(size) for name, size in sizes.items() if size > limit}
    return {name: stride for name, stride in found.items() if stride > 1}


def measures_every_step(raw: Gradients, *, has_chain: bool) -> bool:
    """Whether XLA is to measure the details on every step, and keep them only on detail steps.

    A branch spares a CPU most of that work. But a GPU waits for it, and all gradients must stay in
    memory until it is decided, as they must anyway for a chain or a loss scaler.
    """
    is_large = not (is_modest(raw) or has_chain or raw.loss_scale is not None)
    return internals.in_xla() and (internals.has_gpu() or is_small(raw) or is_large)


def _stride(size: int) -> int:
    """One that shares no factor with the size visits all columns alike."""
    candidates = range(size // _LEAST_SAMPLE, 1, -1)
    return next((stride for stride in candidates if math.gcd(stride, size) == 1), 1)


def _dense_sizes(raw: Gradients) -> dict[str, int]:
    return {name: raw.size(name) for name in raw.present if not is_large_table(raw, name)}
