"""How `SkipSpikes` tells a spike: array code with no branch, for any backend to run on its device.

Of `xp` it needs `concatenate(list of vectors)`, `maximum(a, b)`, `sum(vector)` and `where`, which
must broadcast and take plain floats. NumPy itself will do.
"""

import math

import numpy as np

from gradwatch.chain.arrays import Array, Math
from gradwatch.chain.processors import SkipSpikes

# Nothing is a spike until so many norms have been seen.
_LEAST_SEEN = 5
# A norm is ordinary if more than this share of the window comes within `factor` of it.
_COMMON = 0.25
# An outlier that was let through excuses later ones of up to so many times its size.
_EXCUSES = 3.0
_HALF_LIFE_IN_WINDOWS = 50


def fresh_memory(stage: SkipSpikes) -> Array:
    """A float32 vector: the skips in a row, the largest outlier, and the window, newest first."""
    return np.zeros(2 + stage.window, np.float32)


def judge(xp: Math, stage: SkipSpikes, memory: Array, norm: Array) -> tuple[Array, Array]:
    """Whether to skip, as a boolean scalar, and the memory for the next call.

    `norm` is a float32 scalar. One that is 0, NaN or Inf is no spike, and changes nothing.
    """
    streak, outlier, window = memory[0], memory[1], memory[2:]
    counts = (norm > 0) & (norm < math.inf)
    seen = xp.sum(xp.where(window > 0, 1.0, 0.0))

    def stands_out(times: float) -> Array:
        near = xp.sum(xp.where(window * times >= norm, 1.0, 0.0))
        return (near <= _COMMON * seen) & (seen >= min(_LEAST_SEEN, stage.window))

    too_high = counts & stands_out(stage.factor) & (norm > _EXCUSES * outlier)
    is_spike = too_high & (streak < stage.max_consecutive)
    fading = 0.5 ** (1 / (_HALF_LIFE_IN_WINDOWS * stage.window))
    outlier = xp.maximum(outlier * fading, xp.where(stands_out(2.0) & ~too_high, norm, 0.0))
    streak = xp.where(is_spike, streak + 1, 0.0)
    window = xp.where(too_high & ~is_spike, norm, window)
    after = xp.concatenate([streak[None], outlier[None], norm[None], window[:-1]])
    return is_spike, xp.where(counts, after, memory)
