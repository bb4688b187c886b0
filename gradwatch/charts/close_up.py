"""A few chosen variables over time: their lines, and the distribution of their elements."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts import style
from gradwatch.charts.axes import step_axis, value_axis
from gradwatch.charts.grid import colour_bar, column_edges, flat_layer
from gradwatch.charts.lines import Line, line_chart
from gradwatch.charts.marks import restart_marks
from gradwatch.charts.scope import Scope
from gradwatch.charts.text import labels
from gradwatch.events.block import Floats, Records
from gradwatch.runs.inspection import sampled_histograms

MAX_LINES = 8
# It fades into either background, and rises fast so that thin tails still show.
_DENSITY = [(at, f"rgba(61, 127, 224, {alpha})") for at, alpha in [(0, 0.06), (0.15, 0.4), (1, 1)]]
_BANDS, _TAIL = 48, 0.005


def variable_lines(scope: Scope) -> go.Figure:
    short = dict(zip(scope.outline.names, labels(scope.outline.names, 44), strict=True))
    names = [short[name] for name in scope.variables]
    return line_chart(
        f"{scope.title} of the chosen variables",
        "Where steps are merged, the line still reaches their least and greatest value.",
        [line_of(scope, row, label, style.pen(row)) for row, label in enumerate(names)],
        restarts=scope.restarts,
        unit=scope.outline.step_unit,
        height=280,
        rivals=True,
        smooth=False,
    )


def line_of(scope: Scope, row: int, label: str, pen: style.Spec) -> Line:
    pooled = scope.pooled
    steps, values = pooled.line(scope.variables[row])
    pen = pen | {"width": 1} if len(steps) > 200 else pen
    return Line(label, steps, values, pen, pooled.first_steps[pooled.non_finite[row]])


def distribution(scope: Scope, variable: str) -> go.Figure:
    """gradwatch counts magnitudes, which need a logarithmic axis. Other tools count values."""
    title = f"Distribution of {scope.short_name(variable, 40)}"
    table = sampled_histograms(scope.run, variable, at=scope.at, steps=scope.steps)
    if table.empty:
        return style.nothing(title, "No histogram was recorded for these steps.")
    steps, columns = np.unique(table["step"].to_numpy(), return_inverse=True)
    magnitudes = scope.outline.ours
    edges, shares = _shares(table, columns, magnitudes)
    place = {"x": column_edges(steps, steps), "y": edges}
    failed = np.bincount(columns, ~table["finite"].to_numpy()) > 0
    cells = {
        "type": "heatmap",
        **place,
        "z": np.where(shares > 0, shares, np.nan).astype(np.float32),
        "colorscale": _DENSITY,
        "zmin": 0,
        "colorbar": colour_bar() | {"tickformat": ".0%"},
        "hoverongaps": False,
        "hovertemplate": "%{x}: %{z:.1%} near %{y:.2~g}<extra></extra>",
    }
    failures = np.broadcast_to(failed, shares.shape)
    first, last = int(steps[0]), int(steps[-1])
    reading = "sizes of the elements that are not zero" if magnitudes else "elements' values"
    return style.figure(
        title,
        f"The {reading}. Stronger colour holds more.",
        [cells, *flat_layer("NaN or Inf", failures, style.FAILED, place)],
        280,
        xaxis=step_axis(first, last, scope.outline.step_unit) | {"range": place["x"][[0, -1]]},
        yaxis=value_axis(edges, log=magnitudes),
        shapes=list(restart_marks(scope.restarts, first, last)),
        showlegend=True,
    )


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
