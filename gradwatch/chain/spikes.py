"""How `SkipSpikes` tells a spike: array code with no branch, for any backend to run on its device.

Of `xp` it needs `concatenate(list of vectors)`, `maximum(a, b)`, `sum(vector)` and `where`, which
must broadcast and take plain floats. NumPy itself will do.

A spike clears two bars. One is `factor` times the upper quartile of the window. The other comes
from a longer past: a model that has converged has a tiny norm, but a hard example or an epoch's
small last batch still gives the norm that it always gave.
"""

import math

import numpy as np

from gradwatch.chain.arrays import Array, Math
from gradwatch.chain.processors import SkipSpikes

# Nothing is skipped until so many norms have been seen.
LEAST_SEEN = 5
# The share of the window that may be high and leave the bar alone, and of steps to skip at most.
_RARE = 0.25
# A norm that is let through at this many times the usual is an outlier of healthy training.
_OUTLIER = 2.0
# Later norms are excused up to so many times such an outlier, or an ordinary norm.
_BY_OUTLIER, _BY_ORDINARY = 4.0, 0.25
_HALF_LIFE_IN_WINDOWS = 50


def fresh_memory(stage: SkipSpikes) -> Array:
    """A float32 vector, whose parts `judge` names. The window is newest first, and 0 if unused."""
    return np.zeros(3 + stage.window, np.float32)


def judge(xp: Math, stage: SkipSpikes, memory: Array, norm: Array) -> tuple[Array, Array]:
    """Whether to skip, as a boolean scalar, and the memory for the next call.

    `norm` is a float32 scalar. One that is 0, NaN or Inf is no spike, and changes nothing.
    """
    streak, backlog, excused, window = memory[0], memory[1], memory[2], memory[3:]
    counts = (norm > 0) & (norm < math.inf)
    seen = xp.sum(xp.where(window > 0, 1.0, 0.0))
    is_ready = seen >= min(LEAST_SEEN, stage.window)

    def is_over(times: float) -> Array:
        return xp.sum(xp.where(window >= norm / times, 1.0, 0.0)) <= _RARE * seen

    is_high = counts & is_over(stage.factor) & (norm > excused)
    # A new level may also come on every other step, and never make a streak.
    most = stage.max_consecutive
    lasts = is_high & ((streak >= most) | (backlog >= 2 * most + _RARE * stage.window))
    is_spike = is_high & is_ready & ~lasts

    streak = xp.where(is_spike, streak + 1, 0.0)
    repaid = xp.where(lasts | (backlog < 1), 0.0, backlog - _RARE / (1 - _RARE))
    backlog = xp.where(is_spike, backlog + 1, repaid)
    # Garbage that came too early to be skipped must excuse nothing.
    ordinary = xp.where(is_ready, _BY_ORDINARY * norm, 0.0)
    excuse = xp.where(is_high, 0.0, xp.where(is_over(_OUTLIER), _BY_OUTLIER * norm, ordinary))
    excused = xp.maximum(excuse, excused * 0.5 ** (1 / (_HALF_LIFE_IN_WINDOWS * stage.window)))
    moved_on = xp.where(lasts, norm, xp.concatenate([norm[None], window[:-1]]))
    window = xp.where(is_spike, window, moved_on)
    after = xp.concatenate([streak[None], backlog[None], excused[None], window])
    return is_spike, xp.where(counts, after, memory)
