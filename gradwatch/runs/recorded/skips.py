"""The steps that `SkipSpikes` skipped. The file gives `CheckGradient`'s the same outcome."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from gradwatch.chain.plan import Stage
from gradwatch.chain.users_stages import is_users_own
from gradwatch.events.block import ABSENT, STEP, Floats, Outcome, Records, global_norm, joined
from gradwatch.runs.cache import remember
from gradwatch.runs.outline import Phase
from gradwatch.runs.recorded.blocks import BlockStretch
from gradwatch.runs.recorded.chains import stages_lacking
from gradwatch.runs.source import Source

# `norm` entered `stage`, and `usual` is the median of the window before it. The gradients came
# from the steps since `first_step`, which is earlier than `step` if they were accumulated.
SKIP = np.dtype(
    [("step", "i8"), ("first_step", "i8"), ("stage", "i8"), ("norm", "f8"), ("usual", "f8")]
)
_LOOK_ONLY = ("CheckGradient", "SkipSpikes", "SummaryGradient", "PrintGradient")


def guards_in(chain: Sequence[Stage]) -> list[int]:
    return [index for index, stage in enumerate(chain) if stage.kind == "SkipSpikes"]


def skips_in(source: Source, phase: Phase) -> Records:
    """SKIP records in step order, superseded or not."""
    selected = source.select(None, True, phase.attempt, phase.phase)
    guards = guards_in(phase.chain)
    stretches = [s for s, _ in selected if isinstance(s, BlockStretch)] if guards else []
    steps = joined((entry.steps for s in stretches for entry in s.entries), STEP)
    is_spike = steps["outcome"] == Outcome.SKIPPED
    if is_spike.any():
        is_spike &= ~_checked(stretches, phase.chain, steps)
    if not is_spike.any():
        return np.empty(0, SKIP)
    each = np.array([_seen_by(stretches, phase.chain, index, steps, is_spike) for index in guards])
    # Of several guards, it was the one that saw the greatest jump.
    with np.errstate(all="ignore"):
        jumps = np.nan_to_num(each["norm"] / each["usual"])
    skips: Records = each[jumps.argmax(axis=0), np.arange(is_spike.sum())]
    # A step that reached no guard was skipped by a rule of the optimizer's own.
    return np.asarray(skips[~np.isnan(skips["norm"])])


def _checked(stretches: Sequence[BlockStretch], chain: Sequence[Stage], steps: Records) -> Records:
    """The steps that were skipped for a NaN or an Inf, or held by a check that was at its limit."""
    checks = [stage.settings for stage in chain if stage.kind == "CheckGradient"]
    failed = joined((remember(("failed", s.key), partial(_failed, s)) for s in stretches), bool)
    failed &= steps["outcome"] == Outcome.SKIPPED
    limits = [_count(c.get("max_consecutive")) if c.get("action") == "skip" else 1 for c in checks]
    in_a_row = pd.Series(failed).groupby(np.cumsum(steps["outcome"] == Outcome.APPLIED)).cumsum()
    return np.asarray(failed | (in_a_row.to_numpy() >= min(limits, default=np.inf)))


def _failed(stretch: BlockStretch) -> Records:
    failed = np.zeros(len(stretch.steps), bool)
    if any((entry.steps["outcome"] == Outcome.SKIPPED).any() for entry in stretch.entries):
        for norms in stretch.along_chain():
            failed |= ~np.isfinite(norms).all(axis=1)
    return failed


def _seen_by(
    stretches: Sequence[BlockStretch],
    chain: Sequence[Stage],
    index: int,
    steps: Records,
    is_spike: Records,
) -> Records:
    """The skips, as if this stage had made them all."""
    # Under a trainer, it judges the norm from before that trainer's clip.
    is_raw = all(stage.kind in _LOOK_ONLY or is_users_own(stage) for stage in chain[:index])
    parts = (_norms_at(s, index - stages_lacking(s, chain)) for s in stretches)
    norms = steps["global_norm"] if is_raw else joined(parts, float)
    kept = np.flatnonzero(np.isfinite(norms) & (norms > 0) & (steps["outcome"] != Outcome.SKIPPED))
    rows, window = np.flatnonzero(is_spike), min(_count(chain[index].settings.get("window")), 10**6)
    usual = pd.Series(norms[kept]).rolling(window, min_periods=1).median().to_numpy()
    skips = np.zeros(len(rows), SKIP)
    skips["step"] = skips["first_step"] = steps["step"][rows]
    skips["stage"], skips["norm"] = index, np.where(norms[rows] == ABSENT, np.nan, norms[rows])
    skips["usual"] = np.append(np.nan, usual)[np.searchsorted(kept, rows)]
    if any("niter" in stage.settings for stage in chain[:index]):
        ends = np.append(-1, np.flatnonzero(steps["outcome"] != Outcome.ACCUMULATED))
        skips["first_step"] = steps["step"][ends[np.searchsorted(ends, rows) - 1] + 1]
    return skips


def _norms_at(stretch: BlockStretch, position: int) -> Floats:
    key = "global norm", stretch.key, position
    return remember(key, lambda: global_norm(stretch.read(position, ["norm"])["norm"]))


def _count(setting: object) -> int:
    """A file may hold anything."""
    return setting if isinstance(setting, int) and setting > 0 else 1
