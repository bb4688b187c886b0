"""Orders checked runs, worst first, and prints the table with which `gradwatch check` ends."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gradwatch.causes.finding import SEVERITIES
from gradwatch.events.untrusted import printable
from gradwatch.report.findings import STYLES, Checked, tally

# In a pipe or a CI log, a row stays whole so that grep works.
_UNLIMITED = 1 << 16


def ranked(results: Iterable[Checked]) -> list[Checked]:
    """Unreadable runs come first, and then those with more errors, warnings and notes."""
    return sorted(results, key=_gravity, reverse=True)


def print_ranking(results: Iterable[Checked]) -> None:
    ranking = ranked(results)
    table = Table(
        Column("#", justify="right", no_wrap=True, style="dim"),
        Column("Run", overflow="fold"),
        Column("Verdict", no_wrap=True),
        Column("Summary", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for rank, (run, findings, verdict, _, error) in enumerate(ranking, 1):
        word = Text("unreadable" if error else verdict.word, STYLES[verdict.level])
        summary = verdict.answer + f" ({tally(findings)})" * bool(findings)
        # `Text` takes no markup.
        table.add_row(str(rank), Text(printable(run.name)), word, Text(printable(summary)))
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED
    console.print(Text(f"\n{len(ranking):,} runs, worst first:", "bold"))
    for line in console.render_lines(table, pad=False):
        row = Text.assemble(*((part.text, part.style or "") for part in line))
        row.rstrip()
        console.print(row)


def _gravity(result: Checked) -> list[int]:
    severities = [finding.severity for finding in result.findings]
    return [result.error is not None, *map(severities.count, SEVERITIES)]
