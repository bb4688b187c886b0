"""`gradwatch check`: the findings of one run or of many, for a terminal or for CI."""

import enum
from typing import Annotated

import typer

from gradwatch.cli.usage import RunsPath, Tags, bad_input_exits, runs_at, warn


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
    follow: Annotated[
        bool, typer.Option("--follow", help="Wait for new steps, and print findings as they come.")
    ] = False,
    idle_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="With --follow: end once nothing was written for this long."
        ),
    ] = None,
    from_now: Annotated[
        bool, typer.Option("--from-now", help="With --follow: ignore what is wrong already.")
    ] = False,
) -> None:
    """Say what is wrong with a run. Given a folder of runs, also rank them.

    Exits with 1 at a finding of the --fail-on level or worse, 2 if it cannot tell, and else 0.
    """
    with bad_input_exits():
        if idle_timeout is not None and not idle_timeout > 0:
            raise ValueError(f"--idle-timeout must be above 0 seconds, not {idle_timeout:g}.")
        if not follow and (idle_timeout or from_now):
            raise ValueError("--idle-timeout and --from-now need --follow: add it.")
        if follow:
            from gradwatch.cli.follow import follow_runs

            found = follow_runs(path, tag, fail_on.value, as_json, idle_timeout, from_now)
            raise typer.Exit(int(found))
    raise typer.Exit(_check_once(path, tag, fail_on, as_json))


def _check_once(path: str, tags: list[str] | None, fail_on: Level, as_json: bool) -> int:
    """Prints the findings, and returns the exit code."""
    from gradwatch.report import findings, ranking
    from gradwatch.report.progress import Progress

    results = []
    with bad_input_exits(), Progress():
        runs = runs_at(path, tags)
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
        warn(f"Error: The event files in {path} hold no steps to check.")
        return 2
    if any(finding.at_least(fail_on.value) for result in results for finding in result.findings):
        return 1
    return 2 if any(result.error for result in results) else 0
