"""Summarises the tensors of a batch for a probe, in NumPy, for every backend."""

import math

import numpy as np

from gradwatch.events.block import Floats, Records
from gradwatch.events.inspections import Values

_MOST_DISTINCT = 1000
_DISTINCT_SAMPLE = 1 << 16
# If more of a batch's labels than this occur only once, it says little of how common each is.
_MOST_RARE = 0.3


def number(value: object) -> float | None:
    """To six digits, which is all that a document needs. None unless it is finite."""
    rounded = float(f"{value:.6g}")
    return rounded if math.isfinite(rounded) else None


def summarise(array: Records, shape: tuple[int, ...] | None = None) -> Values:
    """`shape` is that of the whole tensor, if `array` is only its first rows."""
    shape, dtype = shape or array.shape, array.dtype.name
    if array.dtype.kind in "OSUc" or not array.size:
        return Values(shape, dtype)
    values = array.astype(np.float64)
    known = np.isfinite(values)
    failed, finite = (
        values.size - int(known.sum()),
        values.ravel() if known.all() else values[known],
    )
    if not finite.size:
        return Values(shape, dtype, failed)
    table = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    table = table[np.isfinite(table).all(axis=1)] if failed else table
    with np.errstate(all="ignore"):
        sums = table.sum(axis=1) if len(table) else np.array([np.nan])
        return Values(
            shape,
            dtype,
            failed,
            number(finite.min()),
            number(finite.max()),
            number(finite.mean()),
            number(finite.std()),
            bool((finite == np.round(finite)).all()),
            min(len(np.unique(finite[:_DISTINCT_SAMPLE])), _MOST_DISTINCT),
            number(sums.min()),
            number(sums.max()),
            *_feature_scales(table),
        )


def _feature_scales(table: Floats) -> tuple[float | None, float | None, int | None]:
    if len(table) < 2 or not (varies := (spread := table.std(axis=0)) > 0).any():
        return None, None, None
    rms = np.where(varies, np.hypot(spread, table.mean(axis=0)), 0)
    return number(spread[varies].min()), number(rms.max()), int(rms.argmax())


def constant_guess(loss: str, targets: Records) -> float | None:
    """The mean loss of the best guess that ignores the inputs, as far as one batch tells."""
    values = np.asarray(targets, np.float64)
    if len(np.atleast_1d(values)) < 2 or not np.isfinite(values).all():
        return None
    table = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        if loss == "mean_squared_error":
            return number(table.var(axis=0).mean())
        if loss == "mean_absolute_error":
            return number(np.abs(table - np.median(table, axis=0)).mean())
        if loss == "binary_crossentropy":
            share = table.mean(axis=0)
            return number(_entropy(np.append(share, 1 - share)) / len(share))
        if loss.endswith("categorical_crossentropy"):
            is_sparse = loss.startswith("sparse")
            counts = np.unique(values, return_counts=True)[1] if is_sparse else table.sum(axis=0)
            if np.count_nonzero((counts > 0) & (counts < 1.5)) < _MOST_RARE * counts.sum():
                return number(_entropy(counts / counts.sum()))
    return None


def _entropy(shares: Floats) -> float:
    return float(-(shares * np.log(np.where(shares == 0, 1, shares))).sum())
