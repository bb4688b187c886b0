"""Brief jumps in the global norm."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from gradwatch.causes.finding import Evidence, Finding
from gradwatch.chain.problems import figure
from gradwatch.chain.processors import SkipSpikes
from gradwatch.chain.spikes import LEAST_SEEN
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.progress import Progress
from gradwatch.checks.registry import Check
from gradwatch.checks.rules.clipping import clip_to_try, suggested_clip
from gradwatch.checks.series import after_gaps, spans
from gradwatch.checks.timeline import MIN_STEPS, Curve, Timeline
from gradwatch.checks.wording import batches, counted, layer_of, opening, times
from gradwatch.runs.recorded.skips import guards_in

# A spike is this many times the median of the points before it, and this many deviations above
# them. Deviations are those of the logarithm, because small batches give norms a long tail.
WINDOW = 128
JUMP = 8.0
DEVIATIONS = 6.0
# The first updates often overshoot a little.
EARLY_JUMP = 30.0
# With no sign of harm, it must also be this many times every ordinary norm so far.
RECORD = 3.0
# A jump that no batch of ordinary data explains, not even a last one with a single example.
EXTREME_JUMP = 100.0
# It did harm if the loss was then this many times higher, and lost this share of its progress.
LOSS_RISE = 2.0
SETBACK = 0.1
# Only the largest are looked into.
_MAX_JUDGED = 200
# The deviation is read off this quantile, which a bad batch in every epoch leaves alone.
_UPPER = 0.8
_UPPER_DEVIATIONS = NormalDist().inv_cdf(_UPPER)


class _Spike(NamedTuple):
    first_step: int
    last_step: int
    peak_step: int
    norm: float
    usual: float
    is_record: bool

    @property
    def jump(self) -> float:
        return self.norm / self.usual


def _is_part_of(explosion: Finding, spike: Finding) -> bool:
    inside = explosion.step <= spike.step + 1 and spike.step <= (explosion.last_step or 0)
    return inside and spike.tag == explosion.tag and explosion.at_least(spike.severity)


@Check(
    "spike",
    SoundPhase,
    order=50,
    leads_to=("dead", "vanishing", "non_finite"),
    stands_back_for=("exploding",),
    when=_is_part_of,
    is_event=True,
    recurs=True,
    is_brief=True,
)
def spikes(timeline: SoundPhase) -> Iterator[Finding]:
    """One finding for all of a curve's spikes, at the first of the serious ones."""
    for curve in timeline.curves:
        found = sorted(_find(curve), key=lambda spike: -spike.jump)
        serious = [spike for spike in found[:_MAX_JUDGED] if _is_serious(timeline, spike)]
        if found:
            lead = min(serious, key=lambda spike: spike.first_step, default=found[0])
            yield _report(timeline, curve, lead, serious or found, bool(serious))


def _find(curve: Curve) -> Iterator[_Spike]:
    steps, norms, _ = curve
    logs = np.log(norms)
    earlier = pd.Series(logs).shift().rolling(WINDOW, min_periods=MIN_STEPS)
    # The first points have too few before them, and borrow the first baseline there is.
    middle = earlier.median().bfill().to_numpy()
    deviation = (earlier.quantile(_UPPER).bfill().to_numpy() - middle) / _UPPER_DEVIATIONS
    high = logs - middle > np.maximum(np.log(JUMP), DEVIATIONS * deviation)
    high[:MIN_STEPS] &= (logs - np.maximum(middle, logs[:1]))[:MIN_STEPS] > np.log(EARLY_JUMP)
    high &= ~after_gaps(steps, WINDOW)
    record = np.maximum.accumulate(np.where(high, 0, norms))
    for rows in spans(high):
        peak, usual = rows.start + int(np.argmax(norms[rows])), np.exp(middle[rows.start])
        later = norms[rows.stop : rows.stop + WINDOW]
        # A norm that stays up has changed its level.
        if len(later) and np.median(later) > norms[peak] / np.sqrt(JUMP):
            continue
        first, last, top = (int(steps[row]) for row in (rows.start, rows.stop - 1, peak))
        is_record = norms[peak] > RECORD * record[rows.start]
        yield _Spike(first, last, top, float(norms[peak]), float(usual), bool(is_record))


def _is_serious(timeline: SoundPhase, spike: _Spike) -> bool:
    progress = timeline.progress
    if _set_back(spike, progress):
        return True
    if _was_clipped(timeline, spike):
        return False
    if timeline.ends_epoch(spike.peak_step):
        return spike.is_record and spike.jump > EXTREME_JUMP
    return spike.is_record or (spike.jump > EXTREME_JUMP and _loss_jumped(spike, progress))


def _set_back(spike: _Spike, progress: Progress) -> bool:
    before = progress.before(spike.first_step, 2 * MIN_STEPS)
    rise = progress.after(spike.last_step, 2 * MIN_STEPS) - before
    return rise > (LOSS_RISE - 1) * abs(before) and rise > SETBACK * abs(
        progress.untrained - before
    )


def _loss_jumped(spike: _Spike, progress: Progress) -> bool:
    """Whether its batch did far worse than an untrained model does."""
    losses = progress.between(spike.first_step, spike.last_step)
    return len(losses) > 0 and losses.max() > JUMP * abs(progress.untrained)


def _was_clipped(timeline: Timeline, spike: _Spike) -> bool:
    applied = timeline.column("applied_norm")[: timeline.row_of(spike.peak_step) + 1][-WINDOW:]
    earlier = applied[:-1][np.isfinite(applied[:-1])]
    if not len(earlier) or not applied[-1] < spike.norm:
        return False
    return bool(applied[-1] < min(JUMP, spike.jump / 2) * np.median(earlier))


def _offer_to_skip(timeline: Timeline, spike: _Spike) -> str:
    """Only if it would have: it measures from a higher level, and needs some steps to learn it."""
    is_plain = spike.is_record and spike.jump > 2 * SkipSpikes().factor
    is_late = spike.first_step >= timeline.phase.first_step + LEAST_SEEN
    if timeline.outline.ours and is_plain and is_late and not guards_in(timeline.phase.chain):
        return " To skip such a batch, put SkipSpikes() first in the chain."
    return ""


def _report(
    timeline: SoundPhase, curve: Curve, lead: _Spike, group: list[_Spike], serious: bool
) -> Finding:
    progress = timeline.progress
    variables = timeline.largest_at(lead.peak_step)
    clip = suggested_clip(curve.norms[curve.steps < lead.first_step]) or lead.usual
    when = timeline.when(lead.peak_step, variables, curve.tag)
    sentences = [
        f"{opening(when)}, the global norm jumped to {figure(lead.norm)}, "
        f"{times(lead.jump)} its usual {figure(lead.usual)}."
    ]
    if variables:
        sentences.append(f"It was largest in {layer_of(variables[0])!r}.")
    before = progress.before(lead.first_step)
    own = progress.between(lead.first_step, lead.last_step)
    if len(own) and not np.isnan(before):
        after = f", and then {figure(progress.after(lead.last_step))}" * _set_back(lead, progress)
        sentences.append(
            f"The loss was {figure(before)} before it, {figure(own.max())} on it{after}."
        )
    if (count := timeline.count_current(spike.peak_step for spike in group)) > 1:
        batch, *others = {timeline.epoch_and_batch(s.peak_step)[1] for s in group[:_MAX_JUDGED]}
        same = "" if others or batch is None else f", all at batch {batch}"
        sentences.append(f"There were {counted(count, 'such spike')}{same}.")
    how = clip_to_try(timeline, clip)
    if _was_clipped(timeline, lead):
        advice = f"The clip held it. Look in {batches(when)} for outliers or wrong labels."
        advice += _offer_to_skip(timeline, lead)
    elif not serious and timeline.ends_epoch(lead.peak_step):
        advice = "That is an epoch's last batch. If it is a small one, "
        advice += f"{timeline.dialect.drop_remainder}."
    elif lead.peak_step > lead.first_step and _set_back(lead, progress):
        advice = "It built up over several steps, as instability does. Lower the learning rate"
        advice += f", or try {how}." if how else "."
    else:
        advice = f"Look in {batches(when)} for outliers, unscaled inputs or wrong labels."
        advice += f" To hold the next one, try {how}." * bool(how)
        advice += _offer_to_skip(timeline, lead)
    evidence: Evidence = {"peak_norm": lead.norm, "usual_norm": lead.usual, "spikes": len(group)}
    return timeline.finding(
        "warning" if serious else "info",
        variables,
        lead.first_step,
        " ".join(sentences),
        advice,
        evidence | {"suggested_clip": clip},
        last_step=max(spike.last_step for spike in group),
        stat=timeline.size_stat if variables else None,
        tag=curve.tag,
    )
