"""Checks a growing run again and again, and gives each finding once."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gradwatch.causes.finding import Finding
from gradwatch.checks.diagnosis import unordered
from gradwatch.checks.ordering import in_order
from gradwatch.checks.progress import Progress
from gradwatch.checks.registry import causes_of, is_event
from gradwatch.checks.timeline import Timeline, timelines
from gradwatch.live.told import Told, fault_of
from gradwatch.live.waits import Wait, wait_for
from gradwatch.runs import Run
from gradwatch.runs.overview import outline
from gradwatch.runs.run import is_whole, narrow

_RUIN = 100
# For each fault that a look showed: the step and the wall time at which it began.
_Onsets = dict[Hashable, tuple[int, float]]


class Follower:
    """With a `first_step`, only the newest attempt is judged, and from that step on.

    Each look checks the new steps, with the first and the latest of those before them. A failed
    step is written before its replay, which says where the NaN was born and gets `replay_seconds`.
    """

    def __init__(self, run: Run, first_step: int | None = None, replay_seconds: float = 2) -> None:
        self.run, self._first_step, self._replay_seconds = run, first_step, replay_seconds
        # By `time.monotonic`: when a look last found that something had been written.
        self.grew_at = -math.inf
        self._is_waiting = False
        self._onsets: _Onsets = {}
        self._told = Told()
        self._replay_due: float | None = None

    def look(self, *, has_ended: bool = False) -> list[Finding]:
        """What is new and certain. Once the run `has_ended`, all is certain, and notes come too."""
        if self.run.refresh() or self.grew_at == -math.inf:
            self.grew_at = time.monotonic()
        elif not (has_ended or self._is_waiting):
            return []
        self._is_waiting = False
        phases, before = _split(timelines(self.run), self._first_step)
        found = unordered(self.run, phases, before)
        if self._first_step is not None:
            found = [finding for finding in found if finding.step >= self._first_step]
        if not has_ended:
            found = self._certain(found, phases[-1]) if phases else []
        ordered = in_order(found, outline(self.run).overlapping)
        if not is_whole(self.run):
            ordered = _without_ruins(ordered, phases)
        narrow(self.run)
        wanted = [finding for finding in ordered if has_ended or finding.at_least("warning")]
        return self._told.add(wanted, phases[-1].phase.last_step if phases else 0)

    def _certain(self, found: Sequence[Finding], now: Timeline) -> list[Finding]:
        """What later steps may yet clear is only a note so far, unless it has done harm."""
        warnings, progress = [f for f in found if f.at_least("warning")], Progress.of(now)
        earlier, self._onsets = self._onsets, {}
        due = [f for f in warnings if self._has_waited(f, wait_for(f, now, progress), now, earlier)]
        if now.probes:
            due = self._without_unreplayed(due)
        causes = [
            finding
            for finding in found
            for effect in due
            if finding.kind in causes_of(effect.kind) and finding.step <= effect.step
        ]
        return [f if f in due or f in causes else replace(f, severity="info") for f in found]

    def _has_waited(self, finding: Finding, wait: Wait, now: Timeline, earlier: _Onsets) -> bool:
        times = now.column("wall_time")
        onset = finding.step, float(times[now.row_of(finding.step)])
        if not is_event(finding.kind):  # a state's onset may have left the window
            onset = min(onset, earlier.get(fault_of(finding), onset))
        self._onsets[fault_of(finding)] = onset
        steps, seconds = max(0, now.phase.last_step - onset[0]), max(0, times[-1] - onset[1])
        return steps >= wait.steps and seconds >= wait.seconds

    def _without_unreplayed(self, due: list[Finding]) -> list[Finding]:
        rest = [finding for finding in due if finding.kind != "non_finite" or finding.origin]
        if len(rest) == len(due):
            self._replay_due = None
        else:
            self._replay_due = self._replay_due or time.monotonic() + self._replay_seconds
            self._is_waiting = time.monotonic() < self._replay_due
        return rest if self._is_waiting else due


def _without_ruins(findings: list[Finding], phases: Sequence[Timeline]) -> list[Finding]:
    """Once NaN fills the latest steps, the first few are all that is sound, and they mislead."""
    ruined = {own.phase.attempt for own in phases if not own.table["finite"][-_RUIN:].any()}
    return [f for f in findings if f.kind == "non_finite" or f.attempt not in ruined]


def _split(phases: list[Timeline], first_step: int | None) -> tuple[list[Timeline], list[Timeline]]:
    """The steps to judge, and those before them."""
    if first_step is None or not phases:
        return phases, []
    newest = [own for own in phases if own.phase.attempt == phases[-1].phase.attempt]
    judged = [_between(own, first_step, own.phase.last_step) for own in newest]
    before = [_between(own, own.phase.first_step, first_step - 1) for own in phases]
    return [own for own in judged if len(own.steps)], before


def _between(timeline: Timeline, first: int, last: int) -> Timeline:
    phase = timeline.phase
    phase = replace(
        phase, first_step=max(first, phase.first_step), last_step=min(last, phase.last_step)
    )
    return replace(
        timeline, phase=phase, table=timeline.table[timeline.table["step"].between(first, last)]
    )
