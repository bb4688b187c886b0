"""Writes tables, part by part, into one Parquet or CSV file."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from gradwatch.events.block import Records
from gradwatch.events.untrusted import spreadsheet_text


class Part(NamedTuple):
    """Some rows of one run. All the parts of a file have the same columns."""

    run: str
    table: pd.DataFrame
    # By column: the rows on which a NaN is a true one. Any other was not measured.
    true_nan: Mapping[str, Records]


def write_parts(parts: Iterator[Part], output: Path) -> int:
    """Returns the number of rows. The file appears only once it is whole."""
    rows, is_csv = 0, output.suffix.lower() == ".csv"
    partial = output.with_name(f".{output.name}.partial")
    tables = (_to_arrow(part, is_csv) for part in parts)
    try:
        with partial.open("wb") as file:
            first = next(tables)
            with _writer(file, first.schema, is_csv) as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
                    rows += len(table)
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return rows


def _writer(
    file: BinaryIO, schema: pa.Schema, is_csv: bool
) -> csv.CSVWriter | parquet.ParquetWriter:
    if is_csv:
        return csv.CSVWriter(file, schema)
    # Parquet's minimum and maximum leave NaN out, and DuckDB, trusting them, would overlook it.
    indexed = [name for name in schema.names if name in ("run", "step", "variable", "finite")]
    return parquet.ParquetWriter(file, schema, compression="zstd", write_statistics=indexed)


def _to_arrow(part: Part, is_csv: bool) -> pa.Table:
    """What was not measured becomes null, so that SQL passes over it. A true NaN stays NaN."""

    def text(names: Iterable[str], codes: Records) -> pa.Array:
        safe = map(spreadsheet_text, names) if is_csv else names
        known = pa.array([name.encode(errors="replace") for name in safe], pa.string())
        return known.take(pa.array(codes, mask=codes < 0))

    columns = {"run": text([part.run], np.zeros(len(part.table), np.int8))}
    for name in part.table.columns:
        column = part.table[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = text(column.cat.categories, column.cat.codes.to_numpy())
        elif column.dtype.kind == "f":
            values, is_true = column.to_numpy(), part.true_nan.get(name, np.False_)
            columns[name] = pa.array(values, mask=np.isnan(values) & ~is_true)
        else:
            columns[name] = pa.array(column)
    return pa.table(columns)
