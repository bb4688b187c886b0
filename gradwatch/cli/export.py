"""`gradwatch export`: the stats of one run or of many, as one Parquet or CSV file."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

if TYPE_CHECKING:
    import pandas as pd

    from gradwatch.runs import Run

# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def export(
    path: Annotated[str, typer.Argument(help="A run, a folder of runs, or a URL.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .parquet or .csv file.")],
    match: Annotated[str, typer.Option(help="Only the variables that this matches.")] = ".*",
    at: Annotated[
        str | None, typer.Option(help="The tap: raw, applied or a SummaryGradient's name.")
    ] = None,
    superseded: Annotated[
        bool, typer.Option("--superseded", help="Include steps that a restart replaced.")
    ] = False,
    tag: Annotated[
        list[str] | None,
        typer.Option(help="Another tool's gradient tags, such as 'norms/<var>'. Repeatable."),
    ] = None,
) -> None:
    """Write the stats of a run, or of all runs under a folder, to Parquet or CSV."""
    # Imported here, so that `gradwatch --help` does not wait for pandas.
    from gradwatch.runs import find_runs

    try:
        _check_output(output)
        runs = find_runs(path, tags=tag)
        if not runs:
            raise FileNotFoundError(f"There are no event files in {path} or below it.")
        count = len(runs)
        rows = _write(_tables(runs, match, at, superseded), output)
    except (OSError, ValueError, ImportError) as error:
        _say(f"Error: {error}")
        raise typer.Exit(2) from None
    typer.echo(f"Wrote {rows:,} rows from {count:,} run{'s' * (count > 1)} to {output}")


def _check_output(output: Path) -> None:
    if output.suffix.lower() not in (".parquet", ".csv"):
        raise ValueError(f"Cannot tell the format of {output}. End its name in .parquet or .csv.")
    if output.is_dir() or not output.expanduser().parent.is_dir():
        raise OSError(f"Cannot write {output}. Name a file in a local folder that exists.")


def _tables(
    runs: list["Run"], match: str, at: str | None, superseded: bool
) -> Iterator[tuple[str, "pd.DataFrame"]]:
    """Parts of each run's stats, with its name. This empties `runs`, to hold one at a time."""
    from rich.console import Console
    from rich.progress import Progress

    from gradwatch.runs.streaming import stats_in_parts

    console, count = Console(stderr=True), len(runs)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Exporting", total=count)
        for done in range(count):
            run, rows = runs.pop(0), 0
            try:
                for share, table in stats_in_parts(run, match, at=at, superseded=superseded):
                    rows += len(table)
                    yield run.name, table
                    progress.update(task, completed=done + share)
            except ValueError as error:
                raise ValueError(f"{run.name}: {error}") from None
            if not rows:
                _say(f"{run.name} has no stats by variable{' that match' * (match != '.*')}.")
            if run.damage:
                lost = sum(damage.bytes for damage in run.damage)
                _say(f"{run.name}: {lost:,} bytes could not be read: {run.damage[0].cause}.")


def _write(tables: Iterator[tuple[str, "pd.DataFrame"]], output: Path) -> int:
    """The file appears only once it is whole."""
    output, rows = output.expanduser(), 0
    is_csv = output.suffix.lower() == ".csv"
    partial = output.with_name(f".{output.name}.partial")
    try:
        with partial.open("wb") as file, _writer(file, is_csv) as writer:
            for name, table in tables:
                writer.write_table(_to_arrow(name, table, is_csv))
                rows += len(table)
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return rows


def _writer(file: BinaryIO, is_csv: bool) -> Any:
    from pyarrow import csv, parquet

    from gradwatch.runs.tables import stats_table

    schema = _to_arrow("", stats_table([], [], ""), is_csv).schema
    if is_csv:
        return csv.CSVWriter(file, schema)
    # Parquet's minimum and maximum leave NaN out, and DuckDB, trusting them, would overlook it.
    indexed = ["run", "step", "variable", "finite"]
    return parquet.ParquetWriter(file, schema, compression="zstd", write_statistics=indexed)


def _to_arrow(run: str, table: "pd.DataFrame", is_csv: bool) -> Any:
    """What was not measured becomes null, so that SQL passes over it. A true NaN stays NaN."""
    import numpy as np
    import pyarrow as pa

    def text(names: list[str], codes: Any) -> Any:
        safe = [f"'{n}" if is_csv and n.startswith(_FORMULA_STARTS) else n for n in names]
        return pa.array([n.encode(errors="replace") for n in safe], pa.string()).take(codes)

    columns = {"run": text([run], np.zeros(len(table), np.int8))}
    failed = ~table["finite"].to_numpy()
    measured = {
        **dict.fromkeys(("norm", "rms"), failed),
        **dict.fromkeys(("mean_abs", "max_abs"), failed & table["detail"].to_numpy()),
    }
    for name, column in table.items():
        if name == "variable":
            columns[name] = text(list(column.cat.categories), column.cat.codes.to_numpy())
        elif column.dtype.kind == "f":
            values = column.to_numpy()
            columns[str(name)] = pa.array(
                values, mask=np.isnan(values) & ~measured.get(str(name), np.False_)
            )
        else:
            columns[str(name)] = pa.array(column.to_numpy())
    return pa.table(columns)


def _say(message: str) -> None:
    """Names come from files, and must not reach the terminal as escape codes."""
    typer.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in message), err=True)
