"""`summarize`: a row for each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gradwatch.checks import diagnose
from gradwatch.checks.verdict import verdict_of
from gradwatch.comparing.metrics import metrics_of, validation_first
from gradwatch.comparing.settings import Settings, differing, settings_of
from gradwatch.runs import Run, find_runs, overview
from gradwatch.runs.foreign.user_tags import TagPatterns
from gradwatch.runs.run import forget
from gradwatch.runs.storage.places import PathLike

# Worst first.
VERDICTS = ("unreadable", "error", "warning", "unchecked", "ok")
COLUMNS = ("run", "steps", "verdict", "first_finding", "message")


@dataclass(frozen=True)
class Summary:
    """All that the table needs of one run, which can then be closed."""

    verdict: str | None = None
    first_finding: str | None = None
    message: str | None = None
    steps: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)


def summarize(root: PathLike, *, tags: TagPatterns | None = None) -> pd.DataFrame:
    """A row for each run at or below `root`, a folder or a URL, whichever tool wrote it.

    The columns are `run, steps, verdict, first_finding, message`, then the last value of each
    metric under its trainer's name for it, such as `val_mae`, and then the settings on which the
    runs differ. A run that cannot be read has the verdict "unreadable", and `message` says why.
    """
    summaries = {}
    for run in find_runs(root, tags=tags):
        summaries[run.name] = summary_of(run)
        forget(run)
    return summary_table(summaries)


def summary_of(run: Run) -> Summary:
    try:
        findings, outline = diagnose(run), overview.outline(run)
        if run.damage and overview.is_empty(run):
            return unreadable(f"None of its steps can be read: {run.damage[0].cause}.")
        verdict, first = verdict_of(findings, outline).word, next(iter(findings), None)
        steps = run.steps()
        kind, message = (first.kind, first.message) if first else (None, None)
        return Summary(
            verdict, kind, message, _count(run, steps), _last_values(run, steps), settings_of(run)
        )
    except (OSError, ValueError) as error:
        return unreadable(str(error))


def unreadable(why: str) -> Summary:
    return Summary("unreadable", message=why)


def summary_table(summaries: Mapping[str, Summary]) -> pd.DataFrame:
    rows = list(summaries.values())
    columns = {
        "run": pd.Series(list(summaries), dtype=object),
        "steps": pd.Series([row.steps for row in rows], dtype="Int64"),
        **{n: pd.Series([getattr(row, n) for row in rows], dtype=object) for n in COLUMNS[2:]},
    }
    settings = {
        name: _typed([row.settings.get(name) for row in rows])
        for name in differing([row.settings for row in rows])
        if name not in columns
    }
    for name in validation_first([*dict.fromkeys(name for row in rows for name in row.metrics)]):
        label = f"{name} (metric)" if name in COLUMNS or name in settings else name
        columns[label] = pd.Series([row.metrics.get(name, np.nan) for row in rows], dtype=float)
    return pd.DataFrame(columns | settings)


def _count(run: Run, steps: pd.DataFrame) -> int | None:
    """Another tool logs only some steps. It counts from 1, unless it has logged a step 0."""
    outline = overview.outline(run)
    if outline.ours:
        return len(steps)
    if not outline.phases or outline.step_unit != "step":
        return None
    return min(outline.phases[-1].last_step, 2**62) + (outline.steps.start == 0)


def _last_values(run: Run, steps: pd.DataFrame) -> dict[str, float]:
    """`loss` is the trainer's own, unless training went on after the trainer last logged it."""
    metrics = metrics_of(run)
    last = {name: float(metric.values[-1]) for name, metric in metrics.items()}
    if len(rows := np.flatnonzero(steps["has_loss"])):
        logged, step = metrics.get("loss"), steps["step"].iloc[rows[-1]]
        if logged is None or (
            logged.unit == overview.outline(run).step_unit and logged.steps[-1] < step
        ):
            last["loss"] = float(steps["loss"].iloc[rows[-1]])
    return last


def _typed(values: Sequence[Any]) -> "pd.Series[Any]":
    """Numbers as numbers, so that they sort."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pd.Series(values, dtype="Int64")
    if kinds in ({float}, {int, float}):
        return pd.Series(values, dtype=float)
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean")
    return pd.Series([None if value is None else str(value) for value in values], dtype=object)
