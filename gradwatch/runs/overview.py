"""What is in a run, for those who check it or draw it."""

import numpy as np
import pandas as pd

from gradwatch.events.block import Records
from gradwatch.events.inspections import Probe
from gradwatch.events.tags import repeats_blocks
from gradwatch.runs.outline import Outline, Phase
from gradwatch.runs.recorded.probes import stored_probes
from gradwatch.runs.recorded.skips import skips_in
from gradwatch.runs.run import Run, snapshot
from gradwatch.runs.storage.series import Unit, unit_of
from gradwatch.runs.tables import histograms_table


def outline(run: Run) -> Outline:
    """The run's phases, restarts, variables, taps, stats, audits and notices. Cheap on repeat."""
    return snapshot(run).source.outline


def probes(run: Run, phase: Phase, most: int) -> list[Probe]:
    """A phase's first and last probes, and others evenly between them."""
    steps = range(phase.first_step, phase.last_step + 1)
    stored = list(stored_probes(snapshot(run).files, steps, True, phase.attempt))
    chosen = np.linspace(0, len(stored) - 1, min(most, len(stored))).round().astype(int)
    return [probe for index in chosen if (probe := stored[index].read())]


def probe_at(run: Run, step: int | None, steps: range | None, attempt: int | None) -> Probe | None:
    """The probe within `steps` that is nearest `step`, or else the last."""
    stored = list(stored_probes(snapshot(run).files, steps, attempt is not None, attempt))
    stored.sort(key=lambda each: -each.entry.step if step is None else abs(each.entry.step - step))
    return next((probe for each in stored if (probe := each.read())), None)


def skips(run: Run, phase: Phase) -> Records:
    """What `SkipSpikes` skipped in a phase, superseded or not, as `recorded.skips.SKIP`."""
    return skips_in(snapshot(run).source, phase)


def sampled_histograms(
    run: Run, variable: str, *, at: str | None = None, steps: range | None = None, limit: int = 80
) -> pd.DataFrame:
    """`Run.histograms` on at most `limit` evenly spread steps, which is quick on any run."""
    return histograms_table(snapshot(run).source, variable, at, steps, False, limit)


def version(run: Run) -> int:
    """A key for caching: no two runs share it, and it changes when `refresh` finds something."""
    return snapshot(run).version


def scalar_tags(run: Run) -> list[str]:
    """The tags of `Run.scalars`, less those that repeat gradwatch's own blocks for TensorBoard."""
    scalars = snapshot(run).scalars
    return [tag for tag in scalars if not (scalars[tag][0].file.ours and repeats_blocks(tag))]


def failed_tags(run: Run) -> set[str]:
    """Those of `scalar_tags` that hold NaN or Inf, superseded or not. It builds no table."""
    scalars = snapshot(run).scalars
    return {
        tag
        for tag in scalar_tags(run)
        if not all(np.isfinite(series.points["value"]).all() for series in scalars[tag])
    }


def tag_unit(run: Run, tag: str) -> Unit:
    """What the `step` of a scalar tag counts. Different units must not share an axis."""
    series = snapshot(run).scalars.get(tag)
    return unit_of(tag) if series and not series[0].file.ours else "step"


def is_empty(run: Run) -> bool:
    found = outline(run)
    return not (found.phases or found.cuts or scalar_tags(run))
