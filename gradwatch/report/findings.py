"""Checks each run for `gradwatch check` and `report`, and gives the findings as text or JSON."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from gradwatch.checks import Finding, diagnose
from gradwatch.checks.verdict import Verdict, verdict_of
from gradwatch.events.untrusted import printable
from gradwatch.report.progress import Progress
from gradwatch.runs import Run, overview

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan", "ok": "green"}


class Checked(NamedTuple):
    run: Run
    findings: Sequence[Finding]
    verdict: Verdict
    is_empty: bool = False
    # Why the run could not be checked.
    error: str | None = None


def check_each(runs: Sequence[Run], progress: Progress) -> Iterator[Checked]:
    """A run that cannot be read does not stop the others."""
    for run in progress.each("Checking", runs):
        try:
            findings = diagnose(run)
        except (OSError, ValueError) as error:
            verdict = Verdict("error", "Could not be read", str(error).replace(run.path, run.name))
            yield Checked(run, [], verdict, error=str(error))
        else:
            verdict = verdict_of(findings, overview.outline(run))
            yield Checked(run, findings, verdict, overview.is_empty(run))


def print_findings(result: Checked) -> None:
    console = Console()

    def line(indent: int, *parts: tuple[str, str]) -> None:
        """`Text` takes no markup. In a pipe or a CI log, a line stays whole so that grep works."""
        text = Text.assemble(*((printable(words), style) for words, style in parts))
        if console.is_terminal:
            console.print(Padding(text, (0, 0, 0, indent), expand=False))
        else:
            console.print(Text(" " * indent) + text, soft_wrap=True)

    nothing = "no steps to check" if result.is_empty else "no findings"
    line(0, (result.run.name, "bold"), (f": {tally(result.findings) or nothing}", ""))
    for finding in result.findings:
        line(2, (finding.severity, STYLES[finding.severity]), (f" {finding.kind}", "bold"))
        line(4, (finding.message, ""))
        line(4, (finding.advice, "italic"))
    for notice in overview.outline(result.run).notices:
        line(2, (notice, "dim"))


def tally(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(
        f"{n} {level}{'s' * (n > 1 and level != 'info')}" for level, n in counts.items()
    )


def as_json(results: Sequence[Checked]) -> str:
    rows = [json_row(run, finding) for run, findings, *_ in results for finding in findings]
    return json.dumps(rows, indent=2, allow_nan=False)


def json_row(run: Run, finding: Finding) -> dict[str, object]:
    """JSON has no NaN or Inf, so those become the strings "nan", "inf" and "-inf"."""
    row = {"run": run.name, "path": run.path, **dataclasses.asdict(finding)}
    row["evidence"] = {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in finding.evidence.items()
    }
    return row
