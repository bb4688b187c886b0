"""A `Run` in, findings out.

Beside `diagnose`, viewers use `incidents.incidents` and `clipping.suggested_clip`.
"""

from gradwatch.checks.diagnosis import diagnose
from gradwatch.checks.finding import Finding, Findings

__all__ = ["Finding", "Findings", "diagnose"]
