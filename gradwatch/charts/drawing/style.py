"""The look that all charts share. Every colour works on a light and on a dark background.

No meaning rests on hue alone: failures are also crosses, and the scale also runs dark to light.
"""

import html
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from gradwatch.charts.drawing.text import escape

# A trace, a shape or an axis, as Plotly takes it.
Spec = dict[str, Any]

# A chart is about 700 pixels wide in a window of 1,280, and a bucket of steps needs two to be seen.
BUCKETS = 250

BLUE, ORANGE, GREEN, PINK, SKY = "#3d7fe0", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"
GREY, FAILED = "#8b919c", "#e8442e"
FAINT = "rgba(139, 145, 156, 0.2)"
# From navy to pale green, so that the red of a failure stands apart for any kind of colour vision.
SCALE = ["#1b1f4b", "#2c4a94", "#2f7bb5", "#38a9b8", "#7fd3b4", "#e2f4c4"]

_CLEAR = "rgba(0, 0, 0, 0)"
_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, GREY)
_DASHES = ("solid", "solid", "dash", "dot", "dashdot", "longdash", "dot", "dash")
_AXIS = {
    "gridcolor": FAINT,
    "linecolor": FAINT,
    "zeroline": False,
    "ticks": "",
    "ticklabelstandoff": 4,
    # Otherwise Plotly measures every label, to hide those that stick out.
    "ticklabeloverflow": "allow",
    "automargin": True,
    "exponentformat": "e",
    "title": {"standoff": 6, "font": {"size": 12}},
    "tickfont": {"size": 11},
}
_TEMPLATE = {
    "layout": {
        "font": {"family": '"Source Sans", system-ui, sans-serif', "size": 12},
        "title": {"x": 0, "xref": "container", "y": 1, "yanchor": "top", "pad": {"t": 14, "l": 8}},
        "xaxis": {**_AXIS, "showgrid": False, "showline": True, "exponentformat": "SI"},
        "yaxis": _AXIS,
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1.005,
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        "hoverlabel": {
            "bgcolor": "#22262f",
            "bordercolor": "#22262f",
            "font": {"color": "#f4f5f7"},
            "namelength": -1,
        },
        "modebar": {"bgcolor": _CLEAR, "color": GREY, "activecolor": BLUE},
    }
}
# A margin that is too small grows by itself, but Plotly then draws the whole chart a second time.
_MARGIN = {"l": 56, "r": 24, "t": 44, "b": 50}
_HEADING_HEIGHT = 60


def figure(
    title: str,
    how_to_read: str,
    traces: Sequence[Spec],
    height: int,
    *,
    margin: Spec | None = None,
    **layout: Any,
) -> go.Figure:
    """Every chart is made here, so that each has the template and says how to read it.

    The dashboard can draw only scatter traces and heatmaps: see `dashboard/plotly_js.py`.
    """
    margin = _MARGIN | (margin or {})
    common = {
        "template": _TEMPLATE,
        "title": {"text": escape(title), "subtitle": {"text": escape(how_to_read)}},
        "height": height + _HEADING_HEIGHT,
        "margin": margin | {"t": margin["t"] + _HEADING_HEIGHT},
        "plot_bgcolor": _CLEAR,
    }
    return go.Figure(list(traces), common | layout)


def nothing(title: str, why: str) -> go.Figure:
    """Stands in for a chart that has no data."""
    hidden = {"visible": False}
    return figure(title, why, [], height=70, xaxis=hidden, yaxis=hidden)


def take_heading(chart: go.Figure) -> tuple[str, str]:
    """Remove a figure's background and heading, and return the title and subtitle as plain text.

    A page has a background of its own, and unlike Plotly it can wrap a long line.
    """
    layout = chart.layout
    heading = html.unescape(layout.title.text), html.unescape(layout.title.subtitle.text)
    layout.title = None
    layout.paper_bgcolor = _CLEAR
    layout.margin.t -= _HEADING_HEIGHT
    layout.height -= _HEADING_HEIGHT
    return heading


def pen(index: int) -> Spec:
    """The colour, dash and width for the nth of several series."""
    colour, dash = _COLOURS[index % len(_COLOURS)], _DASHES[index % len(_DASHES)]
    return {"color": colour, "dash": dash, "width": 1.5}
