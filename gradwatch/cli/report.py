"""`gradwatch report`: one HTML file that opens offline."""

from pathlib import Path
from typing import Annotated

import typer

from gradwatch.cli.usage import RunsPath, Tags, bad_input_exits, file_to_write, runs_at, say


def report(
    path: RunsPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="An .html file.")],
    tag: Tags = None,
) -> None:
    """Write the findings and their evidence to one HTML file that opens offline."""
    # Imported here, so that `gradwatch --help` does not wait for pandas.
    from gradwatch.cli.report_page import report_page

    with bad_input_exits():
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"A report is a web page: end the name of {output} in .html.")
        target = file_to_write(output)
        target.write_text(report_page(runs_at(path, tag)), encoding="utf-8")
    say(f"Wrote {output}", err=False)
