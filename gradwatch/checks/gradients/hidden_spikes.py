"""A jump in one variable's gradient that is too small to move the global norm."""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import MIN_STEPS
from gradwatch.checks.wording import opening, times

# It is this many times all of that variable's earlier norms, and the usual later ones.
JUMP = 30.0
# A gradient that is 0 by construction is rounding noise, far under the global norm.
_NOISE = 1e-5


@Check("spike", SoundPhase, order=55, stands_back_for=("spike", "exploding"), when=lambda *_: True)
def hidden_spike(timeline: SoundPhase) -> Iterator[Finding]:
    profile = timeline.profile
    # The first row of these is that of the second window.
    peaks, earlier = profile.peaks[1:], np.maximum.accumulate(profile.peaks)[:-1]
    high = (peaks > JUMP * earlier) & (earlier > 0)
    high[profile.first_steps[1:] < timeline.phase.first_step + 2 * MIN_STEPS] = False
    for window, column in np.argwhere(high).tolist():
        peak, later = peaks[window, column], peaks[window + 1 :, column]
        start = int(profile.first_steps[window + 1])
        usual = np.nan_to_num(timeline.column("global_norm")[timeline.row_of(start) - 1])
        if not len(later) or np.median(later) > peak / JUMP or peak < _NOISE * usual:
            continue
        name, step = timeline.names[column], _step_of(timeline, column, start, peak)
        yield timeline.finding(
            "info" if timeline.ends_epoch(step) else "warning",
            [name],
            step,
            f"{opening(timeline.when(step, [name]))}, the gradient of {name!r} jumped to "
            f"{figure(peak)}, {times(peak / earlier[window, column])} its largest until then. The "
            "global norm hides that.",
            "Look in that step's batch for outliers in what this variable sees. A global clip "
            "will not hold it, but a clip of that variable's own norm will.",
            {"peak_norm": peak, "earlier_peak": earlier[window, column]},
            last_step=step,
            stat=timeline.size_stat,
        )
        return


def _step_of(timeline: SoundPhase, column: int, start: int, peak: float) -> int:
    chunks = timeline.chunks(steps=range(start, timeline.phase.last_step + 1))
    return next(int(s) for c in chunks for s in c.steps[c.values[:, column] == peak])
