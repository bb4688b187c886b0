"""What the Compare page shows: several runs on one axis, and the settings that differ.

The first run sets the unit of the axis, and the names of the variables.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.chain.problems import listing
from gradwatch.charts.drawing import style
from gradwatch.charts.drawing.lines import Line, line_chart
from gradwatch.charts.drawing.text import labels, shorten
from gradwatch.charts.history import History
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables.depth import profile_chart
from gradwatch.comparing.metrics import Metric
from gradwatch.comparing.pairing import paired
from gradwatch.events.stats import NORM_STATS, STATS
from gradwatch.runs import Run
from gradwatch.runs.overview import outline
from gradwatch.runs.source import within

MAX_RUNS = 6
_RECENT_STEPS = 100
_COLUMNS = {
    "global_norm": ("Global gradient norm", "Before any processor. Look for where the runs part."),
    "loss": ("Loss", "On the same steps as the gradients."),
    "learning_rate": ("Learning rate", "Where runs part, look here first."),
}


class Medians(NamedTuple):
    # Variables by runs.
    table: pd.DataFrame
    # By run: the steps that its medians are over.
    spans: dict[str, range]
    estimated: bool = False

    @property
    def over(self) -> str:
        words = {name: f"{s[0]:,} to {s[-1]:,}" for name, s in self.spans.items() if s}
        if len(set(words.values())) == 1:
            return f"steps {words.popitem()[1]}"
        return "steps " + ", ".join(f"{span} of {name}" for name, span in words.items())


def column_across(runs: Mapping[str, Run], column: str, steps: range | None) -> go.Figure:
    """`global_norm`, `loss` or `learning_rate`."""
    unit, lines = outline(next(iter(runs.values()))).step_unit, []
    for name, label, pen in _pens(runs):
        if outline(runs[name]).step_unit == unit:
            table = History(runs[name], steps).recorded(column)
            lines.append(Line.of(label, table[~table["superseded"]], column, pen))
    title, reading = _COLUMNS[column]
    reading += _left_out([name for name in runs if outline(runs[name]).step_unit != unit], unit)
    return line_chart(title, reading, lines, unit=unit, height=250, compared=True)


def metric_across(
    metrics: Mapping[str, Mapping[str, Metric]], metric: str, steps: range | None, step_unit: str
) -> go.Figure:
    """`metrics` is by run. `steps` counts `step_unit`, and so narrows no axis of another unit."""
    held = {name: own[metric] for name, own in metrics.items() if metric in own}
    unit, lines = next(iter(held.values())).unit, []
    for name, label, pen in _pens(metrics):
        if name in held and held[name].unit == unit:
            rows = within(held[name].steps, steps if unit == step_unit else None)
            lines.append(Line(label, held[name].steps[rows], held[name].values[rows], pen))
    reading = "As the trainer logged it."
    reading += _left_out([name for name in held if held[name].unit != unit], unit)
    return line_chart(metric, reading, lines, unit=unit, height=220, compared=True)


def counterparts(runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    """By run: its own name for each of the first run's variables that it has."""
    ours = outline(next(iter(runs.values()))).variables
    return {name: paired(ours, outline(run).variables) for name, run in runs.items()}


def lacking(runs: Mapping[str, Run], stat: str, at: str | None) -> list[str]:
    """The runs that did not record this stat, or not at this tap."""
    outlines = {name: outline(run) for name, run in runs.items()}
    return [n for n, o in outlines.items() if stat not in o.stats or at not in (None, *o.taps)]


def variable_across(
    runs: Mapping[str, Run], variable: str, stat: str, steps: range | None, at: str | None = None
) -> go.Figure:
    ours = next((run for run in runs.values() if variable in outline(run).names), None)
    lines, renamed, estimated = [], dict[str, str](), False
    for name, label, pen in _pens(runs):
        theirs = outline(runs[name])
        own = paired(outline(ours).variables, theirs.variables).get(variable) if ours else None
        if own is None or at not in (None, *theirs.taps):
            continue
        scope = Scope(runs[name], (own,), stat, at)
        numbers, values, measured = scope.read(steps)
        estimated |= scope.is_estimated
        rows = np.flatnonzero(measured)[np.argsort(numbers[measured[:, 0]], kind="stable")]
        lines.append(Line(label, numbers[rows], values[rows, 0], pen))
        renamed |= {name: own} if own != variable else {}
    title = f"{_title(stat, at, estimated)} of {shorten(variable, 60)}"
    reading = "One line for each run that has this variable."
    reading += "".join(f" In {name}, it is {own}." for name, own in renamed.items())
    return line_chart(title, reading, lines, compared=True)


def recent_medians(
    runs: Mapping[str, Run],
    variables: Sequence[str],
    stat: str,
    steps: range | None,
    at: str | None = None,
) -> Medians:
    """Over the last steps with a finite gradient that all runs have reached, if they share any."""
    left_out, names = lacking(runs, stat, at), counterparts(runs)
    finite = {}
    for name, run in runs.items():
        table = History(run, steps).table
        table = table[~table["superseded"] & table["finite"]]
        if outline(run).ours and stat not in NORM_STATS:
            table = table[table["detail"]]
        if len(table) and name not in left_out:
            finite[name] = table["step"].to_numpy()
    end = min((own[-1] for own in finite.values()), default=0)
    share_steps = all(own[0] <= end for own in finite.values())
    table, spans = pd.DataFrame(np.nan, pd.Index(variables, name="variable"), list(runs)), {}
    estimated = False
    for name, own in finite.items():
        last = end if share_steps else own[-1]
        # Where few steps were logged, the window is widened until it holds one.
        first = max(own[0], min(last - _RECENT_STEPS + 1, own[own <= last][-1]))
        spans[name] = range(first, last + 1)
        held = [variable for variable in variables if variable in names[name]]
        scope = Scope(runs[name], tuple(names[name][variable] for variable in held), stat, at)
        values = scope.read(spans[name])[1]
        estimated |= scope.is_estimated
        medians = pd.DataFrame(np.where(np.isfinite(values), values, np.nan)).median()
        table.loc[held, name] = medians.to_numpy()
    return Medians(table, spans, estimated)


def depth_across(medians: Medians, stat: str, at: str | None = None) -> go.Figure:
    title, table = f"{_title(stat, at, medians.estimated)}, variable by variable", medians.table
    if not medians.spans:
        return style.nothing(title, "Nothing finite was recorded for these steps.")
    series = []
    for label, (_, column) in zip(labels(list(table.columns)), table.items(), strict=True):
        held = np.flatnonzero(column.notna())
        series.append((label, held, column.to_numpy()[held]))
    reading = f"The median over {medians.over}."
    return profile_chart(title, reading, list(table.index), series, np.empty(0, int))


def _title(stat: str, at: str | None, estimated: bool) -> str:
    tap = f" at {at!r}" * (at not in (None, "raw"))
    return STATS[stat].label + tap + " (estimated)" * estimated


def _pens(runs: Mapping[str, object]) -> Iterator[tuple[str, str, style.Spec]]:
    """A run has the same label and colour in every chart."""
    for index, (name, label) in enumerate(zip(runs, labels(list(runs)), strict=True)):
        yield name, label, style.pen(index)


def _left_out(names: Sequence[str], unit: str) -> str:
    return f" Not logged by {unit}, and so left out: {listing(names)}." if names else ""
