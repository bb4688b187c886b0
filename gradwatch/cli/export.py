"""`gradwatch export`: a table of one run or of many, as one Parquet or CSV file."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from gradwatch.cli.usage import RunsPath, Tags, bad_input_exits, file_to_write, runs_at, say


class Table(enum.StrEnum):
    stats = "stats"
    steps = "steps"
    activations = "activations"


def export(
    path: RunsPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .parquet or .csv file.")],
    table: Annotated[
        Table, typer.Option(case_sensitive=False, help="A row for each variable, step or layer.")
    ] = Table.stats,
    match: Annotated[
        str, typer.Option(metavar="REGEX", help="Only variables or layers that it matches in full.")
    ] = ".*",
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TAP", help="Where in the chain: raw, applied or a SummaryGradient's name."
        ),
    ] = None,
    superseded: Annotated[
        bool, typer.Option("--superseded", help="Include steps that a restart replaced.")
    ] = False,
    tag: Tags = None,
) -> None:
    """Write a table of a run, or of all runs under a folder, to Parquet or CSV."""
    from gradwatch.report.export import Export
    from gradwatch.report.progress import Progress
    from gradwatch.report.table_files import write_parts

    with bad_input_exits(), Progress() as progress:
        if output.suffix.lower() not in (".parquet", ".csv"):
            raise ValueError(
                f"Cannot tell the format of {output}. End its name in .parquet or .csv."
            )
        if at is not None and table != Table.stats:
            raise ValueError(f"The {table} table has no taps. Leave out --at.")
        if match != ".*" and table == Table.steps:
            raise ValueError("The steps table is of the whole model. Leave out --match.")
        target, runs = file_to_write(output), runs_at(path, tag)
        rows = write_parts(Export(table, match, at, superseded, progress).parts(runs), target)
    say(f"Wrote {rows:,} rows from {len(runs):,} run{'s' * (len(runs) > 1)} to {output}")
