"""`diagnose`, which gives each check in the registry the input that it asks for."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gradwatch.causes.finding import Finding
from gradwatch.checks.failures.loss_scale import collapsed_from
from gradwatch.checks.finding import Findings
from gradwatch.checks.inputs import SoundPhase, WholePhase, WholeRun
from gradwatch.checks.ordering import in_order
from gradwatch.checks.progress import Progress
from gradwatch.checks.registry import CHECKS
from gradwatch.checks.timeline import Timeline, timelines
from gradwatch.runs import Run
from gradwatch.runs.overview import outline

# To import a check is to register it.
for _module in pkgutil.walk_packages([str(Path(__file__).parent)], "gradwatch.checks."):
    importlib.import_module(_module.name)


def diagnose(run: Run) -> Findings:
    """What is wrong with a run: worst first, and each cause before its consequences."""
    if not isinstance(run, Run):
        raise TypeError(
            f"diagnose needs a Run, not {type(run).__name__}: write diagnose(open_run(path))."
        )
    return Findings(in_order(unordered(run, timelines(run)), outline(run).overlapping))


def unordered(
    run: Run, phases: Sequence[Timeline], before: Sequence[Timeline] = ()
) -> list[Finding]:
    """What each check finds in `phases`. Those `before` them only show where the loss began."""
    keys = {(own.phase.attempt, own.phase.first_step) for own in phases}
    inputs = _phase_inputs([*before, *phases])
    chosen = (given for given in inputs if (given.phase.attempt, given.phase.first_step) in keys)
    found = [finding for given in chosen for finding in _check(given)]
    return found + _check(WholeRun(run, outline(run), phases, found))


def _check(given: WholeRun | Timeline) -> list[Finding]:
    found: list[Finding] = []
    for check, find in CHECKS:
        if isinstance(given, check.given):
            own = [replace(finding, kind=finding.kind or check.kind) for finding in find(given)]
            found += [finding for finding in own if not check.stands_back(finding, found)]
    return found


def _phase_inputs(phases: Sequence[Timeline]) -> Iterator[WholePhase | SoundPhase]:
    earlier: Progress | None = None
    ruined = False
    for timeline in (timeline for timeline in phases if len(timeline.steps)):
        run, phase, table = timeline.run, timeline.phase, timeline.table
        whole = WholePhase(run, timeline.outline, phase, table)
        # A phase that takes over NaN weights has nothing to add.
        if ruined and whole.incidents and whole.incidents[0].step_count == len(table):
            continue
        yield whole
        ruin = next((i for i in whole.incidents if i.harmed_trainable or not i.recovered), None)
        ruined = ruin is not None and not timeline.superseded
        ends = [ruin.first_step if ruin else None, collapsed_from(whole)]
        if (end := min((step for step in ends if step is not None), default=None)) is not None:
            phase = replace(phase, last_step=min(phase.last_step, end - 1))
            table = table[timeline.steps < end]
        if len(table):
            afresh = phase.first_step <= phases[0].phase.first_step
            earlier = None if afresh else earlier
            last_batch = whole.table["batch"].astype(float).max()
            sound = SoundPhase(run, whole.outline, phase, table, earlier, last_batch)
            yield sound
            earlier = sound.progress
