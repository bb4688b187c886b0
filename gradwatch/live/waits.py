"""How long a warning must stand before it is told, while more steps may yet clear it."""

from typing import NamedTuple

from gradwatch.checks.finding import Finding
from gradwatch.checks.timeline import Timeline


class Wait(NamedTuple):
    """Both must have passed, by the run's own steps and clock."""

    steps: float
    seconds: float = 0


def wait_for(finding: Finding, timeline: Timeline) -> Wait:
    return Wait(0)
