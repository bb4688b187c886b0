"""`gradwatch report`: one HTML file that opens offline."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gradwatch.cli.usage import Tags, bad_input_exits, say


def report(
    path: Annotated[str, typer.Argument(help="A run, a folder of runs, or a URL.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="An .html file.")],
    tag: Tags = None,
) -> None:
    """Write the findings and their evidence to one HTML file that opens offline."""
    # Imported here, so that `gradwatch --help` does not wait for pandas.
    from gradwatch.cli.report_page import report_page
    from gradwatch.runs import find_runs

    with bad_input_exits():
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"A report is a web page: end the name of {output} in .html.")
        target = Path(os.path.expanduser(output))  # noqa: PTH111
        if target.is_dir() or not target.parent.is_dir():
            raise OSError(f"Cannot write {output}. Name a file in a local folder that exists.")
        runs = find_runs(path, tags=tag)
        if not runs:
            raise FileNotFoundError(f"There are no event files in {path} or below it.")
        target.write_text(report_page(runs), encoding="utf-8")
    say(f"Wrote {output}", err=False)
