"""A few chosen variables over time: their lines, and the distribution of their elements."""

from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts.drawing import axes, heatmaps, style
from gradwatch.charts.drawing.lines import Line, line_chart
from gradwatch.charts.drawing.text import escape
from gradwatch.charts.scope import Scope
from gradwatch.events.block import Floats, Records
from gradwatch.runs.overview import sampled_histograms

MAX_LINES = 8
# It fades into either background, and rises fast so that thin tails still show.
_DENSITY = [(at, f"rgba(61, 127, 224, {alpha})") for at, alpha in [(0, 0.06), (0.15, 0.4), (1, 1)]]
_MAX_HISTOGRAMS, _BANDS = 60, 48
# The share of elements that may lie beyond each end of the axis.
_TAIL = 0.005


def variable_lines(scope: Scope) -> go.Figure:
    pooled, names, lines = scope.pooled, scope.short_names(44), []
    for row, variable in enumerate(scope.variables):
        steps, values = pooled.line(variable)
        pen = style.pen(row) | ({"width": 1} if len(steps) > 200 else {})
        lines.append(Line(escape(names[variable]), steps, values, pen, pooled.failures(variable)))
    return line_chart(
        f"{scope.title} of the chosen variables",
        "Where steps are merged, the line still reaches their least and greatest value.",
        lines,
        restarts=scope.outline.restarts,
        unit=scope.outline.step_unit,
        height=280,
        compared=True,
        smooth=False,
    )


def distribution(scope: Scope, variable: str) -> go.Figure:
    """gradwatch counts magnitudes, which need a logarithmic axis. Other tools count values."""
    title = f"Distribution of the gradient of {scope.short_names(40).get(variable, variable)}"
    table = _histograms(scope, variable)
    if table.empty:
        return style.nothing(title, "No histogram was recorded for these steps.")
    steps, columns = np.unique(table["step"].to_numpy(), return_inverse=True)
    magnitudes = scope.outline.ours
    edges, shares = _shares(table, columns, magnitudes)
    # Only some histograms are drawn, so failures are taken from the norms of all steps.
    alone, stat = scope.only([variable]), scope.outline.size_stat
    sizes = (alone if alone.stat == stat else replace(alone, stat=stat)).pooled
    failed = np.append(sizes.failures(variable), table["step"][~table["finite"]])
    z = np.where(shares > 0, shares, np.nan).astype(np.float32)
    hover, own_steps = "%{customdata:,d}: %{z:.1%} near %{y:.2~g}", np.ones(z.shape) * steps
    cells = heatmaps.cells(z, _DENSITY, hover, {"tickformat": ".0%"}, customdata=own_steps)
    cells |= {"x": heatmaps.column_edges(steps, steps), "y": edges, "zmin": 0}
    first, last = (int(end(np.append(steps, failed))) for end in (np.min, np.max))
    reading = "sizes of its elements that are not zero" if magnitudes else "values of its elements"
    tap = f", at {scope.at!r}" if scope.at and scope.at not in scope.outline.taps[:1] else ""
    return style.figure(
        title,
        f"The {reading}{tap}. Stronger colour holds more.",
        [cells, *axes.edge_marks(failed, failed[:0], last - first)],
        280,
        xaxis=axes.step_axis(first, last, scope.outline.step_unit),
        **axes.value_axes(edges, log=magnitudes),
        shapes=list(axes.restart_marks(scope.outline.restarts, first, last)),
        showlegend=True,
        margin=heatmaps.margins(["0.001"]),
    )


def _histograms(scope: Scope, variable: str) -> pd.DataFrame:
    run, at = scope.run, scope.at
    if scope.attempt is None:
        return sampled_histograms(run, variable, at=at, steps=scope.steps, limit=_MAX_HISTOGRAMS)
    table = run.histograms(variable, at=at, steps=scope.steps, superseded=True)
    table = table[table["attempt"] == scope.attempt]
    steps = table["step"].unique()
    return table[table["step"].isin(steps[:: len(steps) // _MAX_HISTOGRAMS + 1])]


def _shares(table: pd.DataFrame, columns: Records, magnitudes: bool) -> tuple[Floats, Floats]:
    """Each step has buckets of its own, so their counts are shared out over common bands."""
    low, high, count = (table[name].to_numpy() for name in ("low", "high", "count"))
    totals = np.bincount(columns, np.nan_to_num(count))
    usable = np.isfinite(low + high + count) & (count > 0) & ((high > 0) | (not magnitudes))
    if not usable.any():
        return np.array([0.5, 1.0]), np.zeros((1, len(totals)))
    low, high, columns = low[usable], high[usable], columns[usable]
    weights = count[usable] / totals[columns]
    if magnitudes:
        low, high = np.log2(high) - 1, np.log2(high)
        # Only the tail of tiny elements is cut off: a brief jump must stay in view.
        edges = np.arange(_extent(low, high, weights)[0], high.max() + 1)
    else:
        edges = np.linspace(*_extent(low, high, weights), _BANDS + 1)
    with np.errstate(over="ignore"):
        below = np.clip((edges[:, None] - low) / np.maximum(high - low, 1e-300), 0, 1)
    shares = np.zeros((len(totals), len(edges) - 1))
    np.add.at(shares, columns, (np.diff(below, axis=0) * weights).T)
    return 2**edges if magnitudes else edges, shares.T


def _extent(low: Floats, high: Floats, weights: Floats) -> tuple[float, float]:
    """The range that holds all but a thin tail at each end."""
    order = np.argsort(low / 2 + high / 2)
    reached = np.cumsum(weights[order]) / weights.sum()
    first, last = order[np.searchsorted(reached, [_TAIL, 1 - _TAIL])]
    bottom, top = float(low[first]), float(high[last])
    return (bottom, top) if top > bottom else (bottom - 1, bottom + 1)
