"""Heatmaps over steps: their cells, their labels and their marks."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from gradwatch.charts.drawing import axes, style
from gradwatch.charts.drawing.rows import Row
from gradwatch.charts.drawing.style import Spec
from gradwatch.charts.drawing.text import labels, number
from gradwatch.events.block import Floats, Records
from gradwatch.runs.outline import Outline

_MAX_PHASES = 20


def row_chart(
    title: str,
    how_to_read: str,
    traces: Sequence[Spec],
    rows: Sequence[Row],
    marked: Sequence[str] = (),
    *,
    height: int | None = None,
    margin: Spec | None = None,
    shapes: Sequence[Spec] = (),
    **layout: Any,
) -> go.Figure:
    """Layers of `cells` over `rows`. The rows that hold `marked` variables get a pointer."""
    names = [
        name + f"{' …' * bool(row.through)} ({len(row.variables)})" * (len(row.variables) > 1)
        for name, row in zip(labels([row.name for row in rows]), rows, strict=True)
    ]
    beside = {"xref": "paper", "xsizemode": "pixel", "xanchor": 1, "x0": 2, "x1": 6}
    pointers = [
        axes.band(style.ORANGE, **beside, y0=index - 0.45, y1=index + 0.45)
        for index, row in enumerate(rows)
        if not set(marked).isdisjoint(row.variables)
    ]
    return style.figure(
        title,
        how_to_read,
        [trace | {"y": names} for trace in traces],
        height or 94 + int(np.clip(22 * len(rows), 130, max(330, 13 * len(rows)))),
        yaxis={"type": "category", "range": [len(rows) - 0.5, -0.5], "dtick": 1, "showgrid": False},
        margin=margins(names) | (margin or {}),
        shapes=[*shapes, *pointers],
        **layout,
    )


def cells(z: Records, colours: Sequence[object], hover: str, bar: Spec, **more: object) -> Spec:
    """A heatmap trace, in which NaN is a blank. `bar` adds to the settings of its colour bar."""
    return {
        "type": "heatmap",
        "z": z,
        "colorscale": colours,
        "colorbar": {"thickness": 10, "outlinewidth": 0, "tickfont": {"size": 11}, **bar},
        "hoverongaps": False,
        "hovertemplate": f"{hover}<extra></extra>",
        **more,
    }


def value_cells(values: Floats, log: bool, is_share: bool) -> Spec:
    """`cells` in the colours of the scale, which may be logarithmic."""
    if not log:
        plain = {"tickformat": ".3~%"} if is_share else {"exponentformat": "e"}
        return cells(values, style.SCALE, "%{y}<br>%{x}: %{z:.3~g}", plain)
    decades = np.log10(np.where(values > 0, values, np.nan))
    # One value of 1e30 must not leave all others in one colour. It still gets the lightest.
    least, usual_low, usual_high, most = np.nanpercentile(decades, [0, 2, 98, 100])
    low, high = max(least, usual_low - 2), min(most, usual_high + 2)
    ticks = np.arange(np.ceil(low), high + 1e-9, max(1, round((high - low) / 6)))
    ticks = ticks if len(ticks) > 1 else np.array([low, high])
    bar = {"tickvals": ticks, "ticktext": [number(10**tick) for tick in ticks]}
    z, hover = decades.astype(np.float32), "%{y}<br>%{x}: %{customdata:.3~g}"
    return cells(z, style.SCALE, hover, bar, zmin=low, zmax=high, customdata=values)


def flat_cells(name: str, where: Records, colour: str, **more: object) -> Iterator[Spec]:
    """Some cells in a colour of their own, with an entry in the legend."""
    if where.any():
        z = np.where(where, np.float32(1), np.float32("nan"))
        trace = cells(z, [colour, colour], f"%{{y}}<br>%{{x}}: {name}", {}, **more)
        yield trace | {"name": name, "showscale": False, "showlegend": True}


def margins(names: Sequence[str]) -> Spec:
    """Room for these labels on the left, and for a colour bar on the right."""
    return {"l": 20 + 5.7 * max(len(html.unescape(name)) for name in names), "r": 90}


def column_edges(first_steps: Records, last_steps: Records) -> Floats:
    """Columns meet halfway between buckets, and the outer ones are never slivers."""
    between = (last_steps[:-1] + 0.0 + first_steps[1:]) / 2
    margin = max(0.5, (float(last_steps[-1]) - float(first_steps[0])) / style.BUCKETS / 2)
    return np.concatenate([[first_steps[0] - margin], between, [last_steps[-1] + margin]])


def turning_points(outline: Outline, attempt: int | None, first: int, last: int) -> Iterator[Spec]:
    """Restarts, and new phases within an attempt. Their labels stand above the dark cells."""
    above = {"font": {"size": 11}, "textposition": "end", "textangle": 0}
    above |= {"xanchor": "center", "yanchor": "bottom"}
    for mark in axes.restart_marks(outline.restarts, first, last):
        yield mark | {"label": mark["label"] | above}
    begun = [
        phase
        for before, phase in itertools.pairwise(outline.phases)
        if before.attempt == phase.attempt and first < phase.first_step <= last
        if attempt == phase.attempt
        or (attempt is None and phase.first_step < _replaced_from(outline, phase.attempt))
    ]
    line = {"color": style.PINK, "width": 2, "dash": "dot"}
    for phase in begun[:: len(begun) // _MAX_PHASES + 1]:
        x, label = phase.first_step - 0.5, above | {"text": f"phase {phase.phase}"}
        place = {"x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper"}
        yield {"type": "line", "line": line, "opacity": 1, "label": label, **place}


def _replaced_from(outline: Outline, attempt: int) -> float:
    return min((p.first_step for p in outline.phases if p.attempt > attempt), default=np.inf)
