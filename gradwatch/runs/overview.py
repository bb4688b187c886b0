"""What is in a run, for those who check it or draw it."""

from gradwatch.runs.outline import Outline
from gradwatch.runs.run import Run, snapshot
from gradwatch.runs.series import counts_epochs


def outline(run: Run) -> Outline:
    """The run's phases, restarts, variables, taps, stats, audits and notices. Cheap on repeat."""
    return snapshot(run).source.outline


def version(run: Run) -> int:
    """A key for caching: no two runs share it, and it changes when `refresh` finds something."""
    return snapshot(run).version


def scalar_tags(run: Run, *, repeats: bool = False) -> list[str]:
    """The tags of `Run.scalars`.

    Those that only repeat gradwatch's own blocks for TensorBoard are left out unless `repeats`.
    """
    return [
        tag
        for tag, series in snapshot(run).scalars.items()
        if repeats
        or not (series[0].file.ours and tag.startswith(("gradwatch/", "SummaryGradient")))
    ]


def epoch_tags(run: Run) -> list[str]:
    """The scalar tags whose `step` counts epochs. They must not share an axis with steps."""
    scalars = snapshot(run).scalars
    return [tag for tag in scalars if counts_epochs(tag) and not scalars[tag][0].file.ours]
