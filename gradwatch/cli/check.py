"""`gradwatch check`: the findings of one run or of many, for a terminal or for CI."""

import enum
from typing import Annotated

import typer

from gradwatch.cli.usage import RunsPath, Tags, bad_input_exits, runs_at, say


class Level(enum.StrEnum):
    error = "error"
    warning = "warning"
    info = "info"


def check(
    path: RunsPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of findings.")] = False,
    fail_on: Annotated[
        Level, typer.Option(case_sensitive=False, help="Exit with 1 at this severity or worse.")
    ] = Level.error,
    tag: Tags = None,
) -> None:
    """Say what is wrong with a run, or with each run under a folder, and rank those.

    Exits with 0 if nothing is as grave as --fail-on, 1 if something is, and 2 if it cannot tell.
    """
    from gradwatch.report import findings, ranking
    from gradwatch.report.progress import Progress

    results = []
    with bad_input_exits(), Progress():
        runs = runs_at(path, tag)
    with Progress() as progress:
        for result in findings.check_each(runs, progress):
            results.append(result)
            if result.error:
                progress.say(f"Error: {result.run.name}: {result.error}")
            elif not as_json:
                with progress.aside():
                    findings.print_findings(result)
    if as_json:
        typer.echo(findings.as_json(results))
    elif len(results) > 1:
        ranking.print_ranking(results)
    if all(result.is_empty for result in results):
        say(f"Error: The event files in {path} hold no steps to check.")
        raise typer.Exit(2)
    if any(finding.at_least(fail_on.value) for result in results for finding in result.findings):
        raise typer.Exit(1)
    raise typer.Exit(2 if any(result.error for result in results) else 0)
