"""Calls to the host, for a compiled step whose results are out of reach."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from gradwatch.backends.jax import internals
from gradwatch.chain.arrays import Array


def read(source: Callable[[], Any]) -> Any:
    """Under `pmap` or `shard_map` the first device asks, and tells the others."""
    blank, axes = jax.tree.map(np.zeros_like, source()), internals.named_axes()
    found = io_callback(lambda asks: source() if asks else blank, blank, _is_first(), ordered=True)
    return jax.lax.psum(found, axes) if axes else found


def write(sink: Callable[..., None], *values: Any) -> None:
    def copied(is_first: Array, values: Any) -> None:
        if is_first:
            sink(*jax.tree.map(np.array, values))

    io_callback(copied, None, _is_first(), values, ordered=True)


def _is_first() -> Array:
    axes = internals.named_axes()
    return jax.lax.axis_index(axes) == 0 if axes else np.True_
