"""Clips that act on most steps, and the threshold to try instead."""

import numpy as np
from numpy.typing import ArrayLike

# A clip here leaves ordinary steps alone and still catches the outliers.
CLIP_PERCENTILE = 90


def suggested_clip(norms: ArrayLike) -> float | None:
    """A clip threshold for these norms, to two digits. None if none is finite and above zero."""
    values = np.asarray(norms, np.float64)
    values = values[np.isfinite(values) & (values > 0)]
    return float(f"{np.percentile(values, CLIP_PERCENTILE):.2g}") if len(values) else None
