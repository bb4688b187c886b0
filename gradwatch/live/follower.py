"""Checks a growing run again and again, and gives each finding once."""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from gradwatch.checks.diagnosis import unordered
from gradwatch.checks.finding import Finding
from gradwatch.checks.ordering import in_order
from gradwatch.checks.registry import checks_of
from gradwatch.checks.timeline import Timeline, timelines
from gradwatch.live.waits import wait_for
from gradwatch.runs import Run
from gradwatch.runs.overview import outline, version
from gradwatch.runs.run import narrow

# A failed step is written before its replay is, which says where the NaN was born.
_SECONDS_FOR_A_REPLAY = 2.0


class Follower:
    """With a `first_step`, only the newest attempt is judged, and from that step on.

    Each look checks the new steps, with the first and the latest of those before them.
    """

    def __init__(self, run: Run, first_step: int | None = None) -> None:
        self.run, self._first_step = run, first_step
        self._checked: int | None = None
        # For each fault that the last look showed: the step and the wall time of its onset.
        self._onsets: dict[Hashable, tuple[int, float]] = {}
        # For each fault and severity that was told: the last step that it covers.
        self._told: dict[tuple[Hashable, str], float] = {}
        self._replay_due: float | None = None

    def look(self, *, has_ended: bool = False) -> list[Finding]:
        """What is new and certain. Once the run `has_ended`, all is certain, and notes come too."""
        self.run.refresh()
        if version(self.run) == self._checked and not has_ended:
            return []
        self._checked = version(self.run)
        phases, before = _split(timelines(self.run), self._first_step)
        found = unordered(self.run, phases, before)
        if self._first_step is not None:
            found = [finding for finding in found if finding.step >= self._first_step]
        if not has_ended:
            found = list(self._certain(found, phases[-1])) if phases else []
        ordered = in_order(found, outline(self.run).overlapping)
        last_step = phases[-1].phase.last_step if phases else 0
        narrow(self.run)
        return [
            f
            for f in ordered
            if (has_ended or f.at_least("warning")) and self._is_new(f, last_step)
        ]

    def _certain(self, found: Sequence[Finding], now: Timeline) -> Iterator[Finding]:
        """What later steps may yet clear is only a note so far."""
        earlier, self._onsets = self._onsets, {}
        times = now.column("wall_time")
        for finding in found:
            if finding.at_least("warning"):
                onset = finding.step, float(times[now.row_of(finding.step)])
                if not _is_event(finding):  # a state's onset may have left the window
                    onset = min(onset, earlier.get(_fault(finding), onset))
                self._onsets[_fault(finding)] = onset
                wait = wait_for(finding, now)
                lasted = now.phase.last_step - onset[0], times[-1] - onset[1]
                is_due = max(lasted[0], 0) >= wait.steps and max(lasted[1], 0) >= wait.seconds
                if not is_due or self._awaits_replay(finding, now):
                    finding = replace(finding, severity="info")
            yield finding

    def _awaits_replay(self, finding: Finding, now: Timeline) -> bool:
        if finding.kind != "non_finite" or finding.origin or not now.probes:
            return False
        self._replay_due = self._replay_due or time.monotonic() + _SECONDS_FOR_A_REPLAY
        if is_waiting := time.monotonic() < self._replay_due:
            self._checked = None
        return is_waiting

    def _is_new(self, finding: Finding, last_step: int) -> bool:
        """A fault is told again only if it gets graver, or is an event that comes again."""
        fault = _fault(finding)
        as_grave = ("error", finding.severity, "warning" if finding.severity == "info" else "")
        covered = max(self._told.get((fault, severity), -math.inf) for severity in as_grave)
        is_over = _is_event(finding) and (finding.last_step or 0) < last_step
        if finding.step > covered or (fault, finding.severity) in self._told:
            self._told[fault, finding.severity] = (finding.last_step or 0) if is_over else math.inf
        return finding.step > covered


def _fault(finding: Finding) -> Hashable:
    """What stays the same while a finding's numbers, onset and culprits change."""
    details = [finding.evidence.get(key) for key in ("pattern", "updates")]
    return finding.kind, finding.attempt, finding.stage, finding.tag, *details


def _is_event(finding: Finding) -> bool:
    return any(check.is_event for check in checks_of(finding.kind))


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
