"""The heatmap of one stat, by variable and step."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import plotly.graph_objects as go

from gradwatch.charts.drawing import axes, heatmaps, style
from gradwatch.charts.drawing.rows import rows_for
from gradwatch.charts.scope import Scope
from gradwatch.events.block import Records
from gradwatch.events.stats import STATS
from gradwatch.runs.reduce import pooling

Pool = Literal["max", "min"]


def heatmap(scope: Scope, pool: Pool = "max", marked: Sequence[str] = ()) -> go.Figure:
    """The rows that hold `marked` variables get a pointer."""
    outline = scope.outline
    title = f"{scope.title} by variable and {outline.step_unit}"
    if scope.is_empty:
        return style.nothing(title, "Nothing was recorded for these variables and steps.")
    rows = rows_for(scope.variables)
    cells = pooling.heatmap(scope.pooled, [row.variables for row in rows], pool)
    edges = heatmaps.column_edges(cells.first_steps, cells.last_steps)
    log = not STATS[scope.stat].is_share and axes.wants_log(cells.values)
    zero, unit = (cells.values == 0) & log, outline.step_unit

    def placed(shown: Records, value: str) -> style.Spec:
        hover = f"%{{y}}<br>{value} at %{{text}}<extra></extra>"
        return {"x": edges, "text": axes.cell_steps(cells, shown, unit), "hovertemplate": hover}

    numbers = placed(~np.isnan(cells.values), "%{customdata:.3~g}" if log else "%{z:.3~g}")
    failures = placed(cells.non_finite, "NaN or Inf")
    traces = [
        heatmaps.value_cells(cells.values, log, STATS[scope.stat].is_share) | numbers,
        *heatmaps.flat_cells("exactly zero", zero, style.GREY, **placed(zero, "exactly zero")),
        *heatmaps.flat_cells("NaN or Inf", cells.non_finite, style.FAILED, **failures),
    ]
    first, last = int(cells.first_steps[0]), int(cells.last_steps[-1])
    pooled = len(rows) < len(scope.variables) or (cells.first_steps != cells.last_steps).any()
    order = "The input side is at the top" if outline.ours else "Rows are in the order logged"
    extreme = "largest" if pool == "max" else "smallest"
    return heatmaps.row_chart(
        title,
        f"{order}, and lighter is larger."
        + f" A cell shows the {extreme} of the values that it covers." * bool(pooled)
        + " A blank had no gradient, or was not measured." * (not cells.measured.all()),
        traces,
        rows,
        marked,
        xaxis=axes.step_axis(first, last, outline.step_unit) | {"range": edges[[0, -1]].tolist()},
        shapes=list(heatmaps.turning_points(outline, scope.attempt, first, last)),
        showlegend=True,
    )
