"""A `Run` in, findings out. Read `registry` first: it shows how a check is written.

`diagnosis` runs the checks, which are in the folders here, on the `inputs` that each asks for.
`merging` then leaves one finding for each fault, and `ordering` puts causes before consequences.
"""

from gradwatch.causes.finding import Finding
from gradwatch.checks.diagnosis import diagnose
from gradwatch.checks.finding import Findings

__all__ = ["Finding", "Findings", "diagnose"]
