"""`gradwatch report`: one HTML file that opens offline."""

from pathlib import Path
from typing import Annotated

import typer

from gradwatch.cli.usage import RunsPath, Tags, bad_input_exits, file_to_write, runs_at, say, warn


def report(
    path: RunsPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="An .html file.")],
    tag: Tags = None,
) -> None:
    """Write the findings and their evidence to one HTML file that opens offline.

    Of many runs, all are ranked and the worst are drawn.
    """
    from gradwatch.report.findings import check_each
    from gradwatch.report.page import report_page
    from gradwatch.report.progress import Progress
    from gradwatch.report.ranking import ranked

    with bad_input_exits(), Progress() as progress:
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"A report is a web page: end the name of {output} in .html.")
        target = file_to_write(output)
        ranking = ranked(check_each(runs_at(path, tag), progress))
        unread = [result for result in ranking if result.error]
        if unread and len(ranking) == 1:
            raise ValueError(unread[0].error)
        target.write_text(report_page(ranking, progress), encoding="utf-8")
    say(f"Wrote {output}")
    for result in unread:
        warn(f"Error: {result.run.name}: {result.error}")
    raise typer.Exit(2 if unread else 0)
