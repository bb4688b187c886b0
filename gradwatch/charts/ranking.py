"""The tables that put things in order: runs by any column, and variables by how they differ."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from gradwatch.charts.comparison import Medians
from gradwatch.checks.verdict import kind_name
from gradwatch.checks.wording import counted
from gradwatch.comparing.summary import COLUMNS, VERDICTS
from gradwatch.events.untrusted import printable

# A run cannot have a column of one of these names.
_NO_RUNS = ("variable", "ratio", "farthest", "stat", "tap", "steps")
_SIGNS = {"unreadable": "✕", "error": "✕", "warning": "!", "unchecked": "?", "ok": "✓"}


def sorted_by(summary: pd.DataFrame, column: str, *, descending: bool) -> pd.DataFrame:
    """Verdicts ascend from the worst, and names as they were found. Blanks always come last."""
    keys = summary[column]
    if column == "run":
        keys = pd.Series(range(len(keys)), keys.index)
    elif column == "verdict":
        keys = keys.map({verdict: rank for rank, verdict in enumerate(VERDICTS)})
    order = keys.sort_values(ascending=not descending, kind="stable").index
    return summary.loc[order].reset_index(drop=True)


def runs_table(summary: pd.DataFrame) -> pd.DataFrame:
    """`summarize` for the eye: findings by the names that the Overview gives them."""
    table = summary[[*(name for name in summary if name != "message"), "message"]].copy()
    table["verdict"] = table["verdict"].map({name: f"{s} {name}" for name, s in _SIGNS.items()})
    table["first_finding"] = table["first_finding"].map(kind_name, na_action="ignore")
    for name in (name for name, dtype in table.dtypes.items() if dtype.kind == "O"):
        table[name] = table[name].map(printable, na_action="ignore")
    for name in COLUMNS[2:]:
        table[name] = table[name].astype("string")
    return table.rename(columns=printable)


def medians_tables(medians: Medians, stat: str, at: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """To show, with what differs most on top, and to download, in the model's order."""
    table = medians.table.rename(columns=lambda n: f"run {n}" if n in _NO_RUNS else printable(n))
    shown = table
    if table.shape[1] > 1:
        # Of two runs, there is no need to say which is farthest from the first.
        ranked = _by_difference(table).iloc[:, : table.shape[1] - 1]
        shown, table = ranked.join(table), table.join(ranked)
    export = table.assign(stat=stat, tap=at, steps=medians.over.removeprefix("steps "))
    return shown.rename(index=printable).reset_index(), export.reset_index()


def pairing_remark(run: str, variables: Sequence[str], pairs: Mapping[str, str]) -> str:
    """What to say of a run in which some of `variables` have another name, or are missing."""
    renamed = [name for name in variables if pairs.get(name, name) != name]
    remarks = []
    if renamed:
        remarks.append(
            f"{run} has other names for {counted(len(renamed), 'variable')}, paired by position "
            f"and shape: {renamed[0]} is {pairs[renamed[0]]} there."
        )
    if missing := [name for name in variables if name not in pairs]:
        remarks.append(f"{run} has no counterpart of {counted(len(missing), 'variable')}.")
    return " ".join(remarks)


def _by_difference(medians: pd.DataFrame) -> pd.DataFrame:
    """For each variable: the run that is farthest from the first, and its value over the first's.

    The largest factor, up or down, comes first. Two zeros are alike, and one is infinitely far.
    """
    values = medians.to_numpy(np.float64)
    ours, theirs = values[:, :1], values[:, 1:]
    with np.errstate(all="ignore"):
        ratios = np.where(theirs == ours, 1.0, theirs / ours)
        distances = np.where(np.isnan(ratios), -1, np.abs(np.log(np.abs(ratios))))
    rows, farthest = np.arange(len(values)), distances.argmax(axis=1)
    ratio = ratios[rows, farthest]
    runs = np.where(np.isnan(ratio), None, medians.columns[1:].to_numpy(object)[farthest])
    table = pd.DataFrame({"ratio": ratio, "farthest": runs}, medians.index)
    return table.iloc[np.argsort(-distances[rows, farthest], kind="stable")]
