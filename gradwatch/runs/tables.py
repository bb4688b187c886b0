"""Builds the DataFrames that `Run` returns: variables, stats, scalars and histograms."""

import contextlib
import difflib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from gradwatch.chain.problems import listing
from gradwatch.events.block import ABSENT, Records, joined
from gradwatch.events.records.summaries import SCALAR
from gradwatch.events.stats import DETAIL_STATS, NORM_STATS
from gradwatch.runs.filling import GrowingColumn, memory_in_all
from gradwatch.runs.outline import Variable
from gradwatch.runs.recorded.blocks import BlockStretch, narrowed
from gradwatch.runs.source import BUCKET, ESTIMATED, Columns, Source, Stretch, nan_if_absent
from gradwatch.runs.storage.series import Series

# Such a table fills a machine of 16 GB.
MAX_STATS_ROWS = 150_000_000
_ROW_BYTES = 100
_ASK_FOR_LESS = (
    "Ask for fewer variables with regex, or fewer steps with steps=range(...). To get it all, "
    "stream it to a file: gradwatch export RUN -o stats.parquet"
)
_STATS_COLUMNS: dict[str, type] = {
    "step": np.int64,
    "variable": np.integer,  # the codes of a categorical
    "finite": np.bool_,
    "estimated": np.bool_,
    **dict.fromkeys(NORM_STATS, np.float64),
    "detail": np.bool_,
    **dict.fromkeys(DETAIL_STATS, np.float64),
    "attempt": np.int64,
    "superseded": np.bool_,
}


def variables_table(variables: Sequence[Variable]) -> pd.DataFrame:
    sizes = [variable.size for variable in variables]
    return pd.DataFrame(
        {
            "variable": pd.Series([variable.name for variable in variables], dtype=str),
            "shape": pd.Series([variable.shape for variable in variables], dtype=object),
            "size": pd.Series(sizes, dtype="Int64" if None in sizes else "int64"),
            "dtype": pd.Series([variable.dtype for variable in variables], dtype=object),
            "sparse": pd.Series([variable.sparse for variable in variables], dtype=bool),
        }
    )


def stats_table(
    selected: Iterable[tuple[Stretch, Records]], names: Sequence[str], at: str
) -> pd.DataFrame:
    """A row for each selected step and each of `names` that had a gradient on it."""
    selected = list(selected) if names else []
    room = sum(int(rows.sum()) * min(len(names), len(s.variables)) for s, rows in selected)
    size = f"This table would have up to {room:,} rows, in {room * _ROW_BYTES / 1e9:.2g} GB"
    if room > MAX_STATS_ROWS:
        raise ValueError(f"{size}, and the limit is {MAX_STATS_ROWS:,} rows. {_ASK_FOR_LESS}")
    with contextlib.suppress(MemoryError):
        if room * _ROW_BYTES < memory_in_all():
            return _filled(selected, names, at, room)
    # Raised out here, so that its traceback does not hold on to the part that was filled.
    raise MemoryError(f"{size}, and there is not enough memory. {_ASK_FOR_LESS}")


def _filled(
    selected: Sequence[tuple[Stretch, Records]], names: Sequence[str], at: str, room: int
) -> pd.DataFrame:
    # The narrowest type, which pandas would otherwise copy the codes into.
    dtypes = _STATS_COLUMNS | {"variable": np.min_scalar_type(-len(names) - 2).type}
    table = {name: GrowingColumn(room, dtype) for name, dtype in dtypes.items()}
    columns = Columns(names)
    for stretch, rows in narrowed(selected, names):
        _add_stats(table, stretch, rows, columns, at)
    arrays = {name: column.values for name, column in table.items()}
    variable = pd.Categorical.from_codes(arrays["variable"], pd.Index(names, dtype=str))
    return in_step_order(pd.DataFrame({**arrays, "variable": variable}, copy=False))


def _add_stats(
    table: Mapping[str, GrowingColumn], stretch: Stretch, rows: Records, columns: Columns, at: str
) -> None:
    grids = stretch.read(at, (*NORM_STATS, *DETAIL_STATS, *[ESTIMATED] * stretch.may_estimate))
    for stat, grid in grids.items():
        grids[stat] = columns.of(stretch, grid if rows.all() else grid[rows[stretch.rows_of(stat)]])
    detail_rows = stretch.detail[rows]
    detail = np.zeros(grids["norm"].shape, bool)
    detail[detail_rows] = np.any([grids[stat] != ABSENT for stat in DETAIL_STATS], axis=0)
    present = (grids["norm"] != ABSENT) | (grids["rms"] != ABSENT) | detail
    finite = np.isfinite(grids["norm"]) & np.isfinite(grids["rms"])
    finite[detail_rows] &= (grids["norm"][detail_rows] != ABSENT) | np.isfinite(grids["max_abs"])

    estimated = grids[ESTIMATED] == 1 if stretch.may_estimate else np.False_
    known = stretch.manifest.variables if isinstance(stretch, BlockStretch) else ()
    if sampled := [variable.name for variable in known if variable.estimated_update]:
        estimated = detail & np.isin(columns.names, sampled)

    count = int(np.count_nonzero(present))
    by_cell: dict[str, Records | np.generic] = {
        "step": stretch.steps[rows, None],
        "variable": np.arange(len(columns.names), dtype=table["variable"].values.dtype),
        "finite": finite,
        "estimated": estimated,
        "detail": detail,
        "attempt": np.int64(stretch.attempt),
        "superseded": stretch.superseded[rows, None],
        **{stat: nan_if_absent(grids[stat]) for stat in NORM_STATS},
    }
    for name, values in by_cell.items():
        if values.dtype.kind != "f" and not values.any():
            table[name].add_zeros(count)
        elif count == present.size:
            table[name].add(count).reshape(present.shape)[:] = values
        else:
            table[name].add(count)[:] = np.broadcast_to(values, present.shape)[present]
    detail_cells = None if count == present.size else np.flatnonzero(detail[present])
    for stat in DETAIL_STATS:
        cells = table[stat].add(count)
        cells[:] = np.nan
        if detail_cells is None:
            cells.reshape(present.shape)[detail_rows] = nan_if_absent(grids[stat])
        else:
            cells[detail_cells] = nan_if_absent(grids[stat][detail[detail_rows]])


def scalars_table(series: Mapping[str, Sequence[Series]], superseded: bool) -> pd.DataFrame:
    """By tag, and then by step."""
    parts = [(code, part) for code, found in enumerate(series.values()) for part in found]
    lengths = [len(part.points) for _, part in parts]
    columns = ("step", "wall_time", "value")
    codes = np.repeat(np.array([code for code, _ in parts], np.int32), lengths)
    table = pd.DataFrame(
        {
            "tag": pd.Categorical.from_codes(codes, pd.Index(list(series), dtype=str)),
            **{c: joined((p.points[c] for _, p in parts), SCALAR[c]) for c in columns},
            "attempt": np.repeat(np.array([p.file.attempt for _, p in parts], np.int64), lengths),
            "superseded": joined((p.age > 0 for _, p in parts), bool),
        },
        copy=False,
    )
    if superseded:
        return table.sort_values(["tag", "step"], kind="stable", ignore_index=True)
    return without_superseded(table)


def histograms_table(
    source: Source,
    variable: str,
    at: str | None,
    steps: range | None,
    superseded: bool,
    limit: int | None = None,
) -> pd.DataFrame:
    """A variable's histograms, on at most `limit` evenly spread steps."""
    names, tap = source.outline.names, source.tap(at)
    if variable not in names:
        nearest = difflib.get_close_matches(str(variable), names, n=3, cutoff=0)
        hint = f"The nearest names are {listing(nearest)}." if names else "It has no variables."
        raise ValueError(f"This run has no variable named {variable!r}. {hint}")
    wanted = source.select(steps, superseded)
    selected = [(s, rows & s.histogram_rows(tap, variable)) for s, rows in wanted]
    if limit is not None:
        _keep_evenly([rows for _, rows in selected], limit)
    parts = [(s, s.histograms(tap, variable, rows)) for s, rows in selected if rows.any()]
    buckets = joined((found for _, found in parts), BUCKET)
    table = {
        "step": joined((s.steps[b["row"]] for s, b in parts), np.int64),
        **{column: buckets[column] for column in ("low", "high", "count", "finite")},
        "attempt": joined((np.full(len(b), s.attempt, np.int64) for s, b in parts), np.int64),
        "superseded": joined((s.superseded[b["row"]] for s, b in parts), bool),
    }
    return in_step_order(pd.DataFrame(table))


def _keep_evenly(masks: Sequence[Records], limit: int) -> None:
    total = sum(int(mask.sum()) for mask in masks)
    kept = np.zeros(total, bool)
    kept[np.linspace(total - 1, 0, min(limit, total)).round().astype(int)] = True
    for mask in masks:
        marked = np.flatnonzero(mask)
        mask[marked], kept = kept[: len(marked)], kept[len(marked) :]


def was_measured(steps: pd.DataFrame, column: str) -> Records:
    """The rows of `Run.steps` on which a column was measured, be it as a number or as NaN."""
    measured = steps["has_loss"] if column == "loss" else steps[column].notna()
    if column == "global_norm":
        measured |= ~steps["finite"]
    elif column == "applied_norm":
        measured |= steps["outcome"] == "applied"
    elif column == "mean_abs_grad":
        measured |= steps["detail"] & ~steps["finite"]
    return measured.to_numpy()


def without_superseded(table: pd.DataFrame) -> pd.DataFrame:
    old = table["superseded"]
    return table[~old].reset_index(drop=True) if old.any() else table


def in_step_order(table: pd.DataFrame) -> pd.DataFrame:
    steps = table["step"].to_numpy()
    if (steps[1:] >= steps[:-1]).all():
        return table
    return table.sort_values("step", kind="stable", ignore_index=True)
