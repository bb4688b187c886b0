"""Runs every check."""

from gradwatch.checks.finding import SEVERITIES, Findings
from gradwatch.checks.non_finite import non_finite
from gradwatch.checks.timeline import timelines
from gradwatch.runs import Run


def diagnose(run: Run) -> Findings:
    """What is wrong with a run, worst first."""
    found = [finding for timeline in timelines(run) for finding in non_finite(timeline)]
    return Findings(sorted(found, key=lambda f: (SEVERITIES.index(f.severity), f.step)))
