"""Which findings are new, though their numbers, onsets and culprits change from look to look."""

import math
from collections.abc import Hashable, Sequence

from gradwatch.causes.finding import SEVERITIES, Finding
from gradwatch.checks.registry import is_event


class Told:
    """A fault is told again only if it gets graver, or is an event that comes again."""

    def __init__(self) -> None:
        # By fault and severity: the last step that what was told covers.
        self._covered: dict[tuple[Hashable, str], float] = {}

    def add(self, findings: Sequence[Finding], last_step: int) -> list[Finding]:
        """Those that are new, of a run that has come to `last_step`."""
        new = [finding for finding in findings if finding.step > self._reach(finding)]
        for finding in sorted(findings, key=lambda finding: finding.last_step or 0):
            end = finding.last_step or 0
            is_over = is_event(finding.kind) and end < last_step
            self._covered[fault_of(finding), finding.severity] = end if is_over else math.inf
        return new

    def _reach(self, finding: Finding) -> float:
        as_grave = SEVERITIES[: SEVERITIES.index(finding.severity) + 1]
        return max(self._covered.get((fault_of(finding), level), -math.inf) for level in as_grave)


def fault_of(finding: Finding) -> Hashable:
    details = [finding.evidence.get(key) for key in ("pattern", "updates")]
    return finding.kind, finding.attempt, finding.stage, finding.tag, *details
