"""Lines over steps, on which no spike, NaN, zero or restart goes unseen."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts import style
from gradwatch.charts.style import Spec
from gradwatch.events.block import Floats, Records
from gradwatch.runs.pooling import extremes

# Crosses and triangles sit on this axis, so that they need no value of their own.
EDGE_AXIS = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
_MAX_MARKS, _MAX_RESTARTS, _FEW_POINTS = 80, 20, 30


@dataclass(frozen=True)
class Line:
    """`label` is escaped already. A value that is NaN or Inf was so in training."""

    label: str
    steps: Records
    values: Floats
    pen: Spec = field(default_factory=lambda: style.pen(0))
    # Steps that failed although `values` does not show it, since a finite value stands for them.
    failed: Records = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, label: str, table: pd.DataFrame, column: str, pen: Spec) -> "Line":
        """A column of a table by step, reduced to what can be seen."""
        values = table[column].to_numpy(np.float64)
        kept = extremes(values, 500)
        return cls(label, table["step"].to_numpy()[kept], values[kept], pen)


def line_chart(
    title: str,
    how_to_read: str,
    lines: Sequence[Line],
    *,
    restarts: Iterable[int] = (),
    shapes: Sequence[Spec] = (),
    unit: str = "step",
    log: bool | None = None,
    height: int = 250,
    **layout: Any,
) -> go.Figure:
    """By default the axis is logarithmic if the values are positive and span a wide range."""
    lines = [line for line in lines if len(line.steps)]
    if not lines:
        return style.nothing(title, "Nothing was recorded for these steps.")
    values = np.concatenate([line.values for line in lines])
    steps = np.concatenate([line.steps for line in lines])
    log = wants_log(values) if log is None else log and bool((values > 0).any())
    failed = np.concatenate([steps[~np.isfinite(values)], *(line.failed for line in lines)])
    traces = [_trace(line, log) for line in lines]
    traces += edge_marks(failed, steps[(values == 0) & log])
    first, last = int(steps.min()), int(steps.max())
    return style.figure(
        title,
        how_to_read,
        traces,
        height,
        xaxis=step_axis(first, last, unit),
        yaxis=value_axis(values, log),
        yaxis2=EDGE_AXIS,
        shapes=[*shapes, *restart_marks(restarts, first, last)],
        showlegend=len(traces) > 1,
        hovermode="x unified",
        **layout,
    )


def wants_log(values: Floats) -> bool:
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(len(positive) and finite.min() >= 0 and positive.max() / 30 > positive.min())


def step_axis(first: int, last: int, unit: str) -> Spec:
    margin = (last - first) / 100 or 1
    axis = {"title": {"text": unit}, "range": [first - margin, last + margin], "hoverformat": ",d"}
    return axis | ({"dtick": 1, "tickformat": "d"} if last - first < 8 else {})


def value_axis(values: Floats, log: bool) -> Spec:
    if not log:
        return {"showticklabels": bool(np.isfinite(values).any())}
    decades = np.log10(values[np.isfinite(values) & (values > 0)])
    # Left alone, Plotly labels the ticks between powers of ten with a bare digit.
    ticks = {"dtick": max(1, round(np.ptp(decades) / 5))} if np.ptp(decades) > 2 else {}
    return {"type": "log", "minorloglabels": "complete", "nticks": 5, **ticks}


def edge_marks(failed: Records, zeros: Records) -> Iterator[Spec]:
    """What a logarithmic axis cannot show: NaN or Inf along the top, and zero along the bottom."""
    for name, places, height, symbol, colour in [
        ("NaN or Inf", failed, 0.97, "x", style.FAILED),
        ("exactly zero", zeros, 0.03, "triangle-down", style.GREY),
    ]:
        if len(places):
            shown = _spaced(np.unique(places))
            yield {
                "type": "scatter",
                "name": name,
                "x": shown,
                "y": np.full(len(shown), height, np.float32),
                "yaxis": "y2",
                "mode": "markers",
                "marker": {"symbol": symbol, "size": 9, "color": colour},
                "cliponaxis": False,
                "hovertemplate": f"{name} at %{{x}}<extra></extra>",
            }


def restart_marks(restarts: Iterable[int], first: int, last: int) -> Iterator[Spec]:
    inside = np.unique([step for step in restarts if first <= step <= last])
    for index, step in enumerate(_spaced(inside, _MAX_RESTARTS).tolist()):
        yield vertical(step, "restart" if index == 0 else "")


def vertical(step: float, label: str) -> Spec:
    ends = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    return _rule(ends, label, {"textposition": "end", "textangle": 0, "yanchor": "top"})


def horizontal(value: float, label: str) -> Spec:
    ends = {"x0": 0, "x1": 1, "xref": "paper", "y0": value, "y1": value}
    return _rule(ends, label, {"textposition": "end", "xanchor": "right", "yanchor": "bottom"})


def _rule(ends: Spec, label: str, placing: Spec) -> Spec:
    text = {"text": label, "font": {"size": 11}, "xanchor": "left", **placing}
    line = {"color": style.GREY, "width": 1.2, "dash": "dash"}
    return {"type": "line", **ends, "line": line, "opacity": 1, "label": text}


def _spaced(places: Records, limit: int = _MAX_MARKS) -> Records:
    """One of each cluster, so that a lone mark survives beside thousands in a row."""
    if len(places) <= limit:
        return places
    slots = (places - places[0]) / (places[-1] - places[0]) * limit
    return places[np.unique(slots.astype(int), return_index=True)[1]]


def _trace(line: Line, log: bool) -> Spec:
    drawn = np.isfinite(line.values) & ((line.values > 0) | (not log))
    beside = np.pad(drawn, 1)
    # A line needs two points, so a value between two gaps is drawn as a dot.
    dots = drawn if drawn.sum() <= _FEW_POINTS else drawn & ~beside[:-2] & ~beside[2:]
    return {
        "type": "scatter",
        "name": line.label,
        # Plotly sends 64-bit integers as text, which is slow.
        "x": line.steps.astype(np.float64),
        "y": np.where(drawn, line.values, np.nan),
        "mode": "lines+markers" if dots.any() else "lines",
        "marker": {"size": dots * np.uint8(5), "opacity": 1, "line": {"width": 0}},
        "line": line.pen,
        "hovertemplate": "%{y:.4~g}",
    }
