"""The Overview's charts of the whole model: global norm, loss, learning rate and other scalars."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts.drawing import axes, style
from gradwatch.charts.drawing.lines import Line, line_chart
from gradwatch.charts.drawing.text import labels, number
from gradwatch.charts.rules.clipping import global_clip
from gradwatch.runs import Run
from gradwatch.runs.overview import outline, scalar_tags, tag_unit
from gradwatch.runs.recorded.holes import holes
from gradwatch.runs.reduce.chains import chains
from gradwatch.runs.source import within
from gradwatch.runs.tables import was_measured

_SUPERSEDED = {"color": style.GREY, "width": 1, "dash": "dot"}
# More superseded attempts than this share one line.
_MAX_SUPERSEDED = 10
# A chain acts seldom if it changes the norm on less than this share of steps.
_SELDOM = 0.3


class History:
    """A run's table of steps within a range, and the charts of its columns."""

    def __init__(self, run: Run, steps: range | None = None) -> None:
        if not isinstance(steps, range | None):
            raise TypeError(f"steps must be a range, such as range(100, 200), not {steps!r}.")
        self.run = run
        self.steps = steps
        self.outline = outline(run)
        self.table = self._within(run.steps(superseded=True))

    def recorded(self, column: str) -> pd.DataFrame:
        """The rows on which a column was measured, be it as a number or as NaN."""
        measured = was_measured(self.table, column)
        return self.table.loc[measured, ["step", "attempt", "superseded", column]]

    def charts(self) -> dict[str, go.Figure]:
        """Those that have something to show, the most telling first."""
        mean_abs = [
            *self._lines("gradient", "mean_abs_grad", superseded=False),
            *self._lines("weight", "mean_abs_weight", 1, superseded=False),
        ]
        charts = {
            "global-norm": self.global_norm(),
            "loss": self.loss(),
            "learning-rate": self._chart(
                "Learning rate",
                "A change here often explains a change in the gradients.",
                self._lines("rate", "learning_rate"),
            ),
            "mean-abs": self._chart(
                "Mean absolute gradient and weight",
                "A widening gap means that learning is slowing down.",
                mean_abs,
            ),
            "loss-scale": self._chart(
                "Loss scale",
                "It halves at each overflow. It should settle, and not keep falling.",
                self._lines("scale", "loss_scale"),
            ),
        }
        return {key: chart for key, chart in charts.items() if chart.data}

    def fallback_chart(self) -> go.Figure | None:
        """For a page that has nothing of its own to show."""
        for draw in (self.global_norm, self.loss):
            if (chart := draw()).data:
                return chart
        return next(map(self.scalar, scalar_tags(self.run)), None)

    def global_norm(self, height: int = 300) -> go.Figure:
        tags = list(self.outline.global_norm_tags)
        if tags:
            lines = [
                line
                for index, (tag, label) in enumerate(zip(tags, labels(tags, 60), strict=True))
                for line in self._attempts(label, self._scalar(tag), "value", index)
            ]
        else:
            after = self._after_chain()
            lines = self._lines("before the chain" if after else "global norm", "global_norm")
            lines[1:1] = [after] if after else []
        shapes = list(self._thresholds())
        missing = [range(hole.first, hole.last + 1) for hole in holes(self.run)]
        shapes += axes.missing_marks(missing, self.steps or self.outline.steps)
        return self._chart(
            "Global gradient norm" + " (estimated)" * (self.outline.estimated and not tags),
            "All gradients together. A level or slowly moving line is healthy.",
            lines,
            shapes=shapes,
            height=height,
        )

    def loss(self) -> go.Figure:
        tag = self.outline.loss_tag
        reading = f"From the tag {tag!r}." if tag else "Each step's own loss."
        return self._chart("Loss", reading, self._lines("loss", "loss"))

    def scalar(self, tag: str) -> go.Figure:
        """Any tag of `Run.scalars`. One that counts no steps ignores the range of steps."""
        lines = [*self._attempts(labels([tag], 60)[0], self._scalar(tag), "value", 0)]
        if (unit := tag_unit(self.run, tag)) != "step":
            return line_chart(tag, f"As logged, by {unit}.", lines, unit=unit)
        return self._chart(tag, "As logged.", lines, height=250)

    def _thresholds(self) -> Iterator[style.Spec]:
        """Each global clip, over the steps on which it held."""
        clipped = (c for c in chains(self.run) if not c.superseded and c.stages)
        for chain in (chain.within(self.steps) for chain in clipped):
            if (clip := global_clip(chain.phases[-1])) and len(chain.steps):
                over = range(chain.steps[0], chain.steps[-1] + 1)
                norms = self.table["global_norm"].to_numpy()
                yield axes.threshold(clip.limit, f"clip at {number(clip.limit)}", norms, over)

    def _after_chain(self) -> Line | None:
        """A chain that seldom acts gets a dot for each time: two lines would hide each other."""
        table = self.recorded("applied_norm")
        table = table[~table["superseded"]]
        before = self.table["global_norm"][table.index]
        acted = ~np.isclose(table["applied_norm"], before, rtol=1e-5, atol=0, equal_nan=True)
        if not acted.any():
            return None
        seldom = bool(acted.mean() < _SELDOM)
        line = Line.of("after the chain", table[acted | (not seldom)], "applied_norm", style.pen(1))
        return replace(line, dots=seldom)

    def _scalar(self, tag: str) -> pd.DataFrame:
        table = self.run.scalars(re.escape(tag), superseded=True)
        return self._within(table) if tag_unit(self.run, tag) == self.outline.step_unit else table

    def _within(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[within(table["step"].to_numpy(), self.steps)]

    def _lines(
        self, label: str, column: str, index: int = 0, superseded: bool = True
    ) -> list[Line]:
        table = self.recorded(column)
        table = table if superseded else table[~table["superseded"]]
        return list(self._attempts(label, table, column, index))

    def _chart(
        self,
        title: str,
        how_to_read: str,
        lines: Sequence[Line],
        height: int = 220,
        shapes: Sequence[style.Spec] = (),
    ) -> go.Figure:
        restarts, unit = self.outline.restarts, self.outline.step_unit
        return line_chart(
            title, how_to_read, lines, restarts=restarts, shapes=shapes, unit=unit, height=height
        )

    def _attempts(self, label: str, table: pd.DataFrame, column: str, index: int) -> Iterator[Line]:
        """The current line, and behind it what restarts replaced or other writers wrote."""
        yield Line.of(label, table[~table["superseded"]], column, style.pen(index))
        old = table[table["superseded"]]
        if old["attempt"].nunique() > _MAX_SUPERSEDED:
            yield Line.of("superseded", old, column, _SUPERSEDED)
        else:
            for attempt, rows in old.groupby("attempt"):
                name = "another writer" if attempt in self.outline.overlapping else "superseded"
                yield Line.of(name, rows, column, _SUPERSEDED)
