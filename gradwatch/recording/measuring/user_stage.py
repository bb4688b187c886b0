"""Tells what a loop does to the gradients between `backward` and `step`, from what it leaves.

A clip by norm shrinks all gradients by one factor, to the same global norm each time. A clip by
value leaves the same largest element in each gradient that it changes. The rest is `UserCode`.
"""

import math

import numpy as np

from gradwatch.chain.processors import GradientProcessor
from gradwatch.chain.wrappers import OwnClip, UserCode
from gradwatch.events.block import Floats, Records, global_norm

# Norms that differ by less than this are the same.
_SAME = 1e-6
# PyTorch sums a norm in the gradients' own type, and a clip is only as exact as that.
_ROUNDING, _HALF_ROUNDING = 1e-3, 2e-2


def changed(before: Floats, after: Floats) -> Records:
    moved: Records = before != after
    if moved.any():  # which is rare, and far cheaper to ask
        moved = ~np.isclose(after, before, rtol=_SAME, atol=0, equal_nan=True)
    return moved


class UserStage:
    """`processor` is None for as long as nothing has touched the gradients."""

    def __init__(self, *, declared: bool = False, clip: OwnClip | None = None) -> None:
        """A trainer has `declared` its `clip`, or that it has none."""
        self.processor: GradientProcessor | None = clip
        self._is_declared, self._is_known = declared, clip is not None
        # Over the steps that were changed: the range of the norms left, and that of the factors.
        self._norms, self._factors = [math.inf, 0.0], [math.inf, 0.0]
        self._largest_unchanged, self._is_uniform = 0.0, True
        self._bounds: set[float] = set()
        self._largest_element = 0.0

    def note_elements(self, before: Floats, after: Floats, moved: Records) -> None:
        """Each variable's largest magnitude on a detail step, and whether its norm `moved`."""
        if np.isfinite(before).all() and len(self._bounds) < 2:
            self._bounds.update(after[moved | (after != before)].tolist())
            self._largest_element = max(self._largest_element, after.max(initial=0))

    def note(self, before: Floats, after: Floats, *, touched: bool, half: bool) -> None:
        """The norms [calls, variables] of raw gradients, and of what the optimizer was handed."""
        moved = np.asarray(changed(before, after).any(axis=1))
        is_seen = self.processor or moved.any() or (touched and not self._is_declared)
        if self._is_known or not is_seen:
            return
        rounding = _HALF_ROUNDING if half else _ROUNDING
        finite = np.isfinite(before).all(axis=1) & np.isfinite(after).all(axis=1)
        # Where PyTorch's own sum of squares overflows, its clip leaves zeros.
        usable = finite & (global_norm(before) < math.sqrt(np.finfo(np.float32).max))
        self._note_norms(before[usable], after[usable], moved[usable], rounding)
        clip = self._clip_by_norm(rounding) or self._clip_by_value(rounding)
        self.processor = clip or UserCode()

    def _note_norms(self, before: Floats, after: Floats, moved: Records, rounding: float) -> None:
        norms = global_norm(after)
        self._largest_unchanged = norms[~moved].max(initial=self._largest_unchanged)
        if moved.any():
            before, after, norms = before[moved], after[moved], norms[moved]
            with np.errstate(all="ignore"):
                factors = norms / global_norm(before)
                errors = np.abs(after - before * factors[:, None])[before > 0]
            limits = (rounding * (after + 1e-6 * norms[:, None]))[before > 0]
            self._is_uniform &= bool((errors <= limits).all() and (factors < 1 + rounding).all())
            for ends, values in ((self._norms, norms), (self._factors, factors)):
                ends[:] = values.min(initial=ends[0]), values.max(initial=ends[1])

    def _clip_by_norm(self, rounding: float) -> OwnClip | None:
        (low, high), (least, greatest) = self._norms, self._factors
        most = low * (1 + 2 * rounding)
        if not (self._is_uniform and 0 < low <= high <= most and self._largest_unchanged <= most):
            return None
        threshold, digits = _shortest((low + high) / 2, rounding)
        # One step cannot tell a clip from a constant factor, except by a round threshold.
        varies = greatest > least * (1 + 4 * (high / low - 1) + rounding / 10)
        is_round = digits <= 2 and abs(high / threshold - 1) < rounding / (2 if digits == 1 else 10)
        is_clip = varies or is_round
        return OwnClip("global_clipnorm", threshold, "clip_grad_norm_") if is_clip else None

    def _clip_by_value(self, rounding: float) -> OwnClip | None:
        if len(self._bounds) != 1 or not 0 < self._largest_element <= max(self._bounds):
            return None
        threshold, digits = _shortest(max(self._bounds), rounding**2 * 10)
        return OwnClip("clipvalue", threshold, "clip_grad_value_") if digits <= 3 else None


def _shortest(value: float, tolerance: float) -> tuple[float, int]:
    """The number that someone would have typed, and its digits."""
    candidates = ((float(f"{value:.{digits}g}"), digits) for digits in range(1, 18))
    return next(pair for pair in candidates if abs(pair[0] - value) <= tolerance * value)
