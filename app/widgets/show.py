"""Puts text, charts and tables on the page. Nothing from a file is ever read as Markdown."""

import contextlib
import logging
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st
from streamlit.typing import DataframeState, PlotlyState

from gradwatch.charts import markup
from gradwatch.charts.drawing.style import take_heading
from gradwatch.charts.tables import as_csv, csv_name
from gradwatch.events.untrusted import printable
from gradwatch.runs.outline import Outline
from widgets import choices, url

# The columns and the rows that were dragged over.
Box = tuple[range, range]

_TOOLS = {"displaylogo": False, "modeBarButtons": [["toImage"]], "doubleClick": False}
_PATIENCE_SECONDS = 0.4


def note(text: str, level: str = "info") -> None:
    st.html(markup.note(text, level))


def notices(outline: Outline) -> None:
    """What the run lacks, and what in it is estimated."""
    for notice in outline.notices:
        note(notice)


def heading(title: str, remark: str) -> None:
    st.html(markup.heading(title, remark))


def chart(figure: go.Figure, key: str, on_box: Callable[[Box], None] | None = None) -> None:
    with st.container(key=f"chart-{key}", gap=None):
        st.html(markup.heading(*take_heading(figure)))
        if not figure.data:
            return
        # Streamlit hands Plotly each figure twice. This tells Plotly that the data is the same.
        figure.layout.datarevision = zlib.crc32(figure.to_json().encode())
        if on_box is None:
            figure.layout.dragmode = False
            st.plotly_chart(figure, theme=None, key=key, config=_TOOLS)
            return

        def selected(state: PlotlyState) -> None:
            for box in state["selection"]["box"][-1:]:
                on_box((_covered(box["x"]), _covered(box["y"])))

        # Streamlit would fill in the last two itself, at the price of drawing the chart again.
        figure.update_layout(
            dragmode="select", clickmode="event", hovermode=figure.layout.hovermode or "closest"
        )
        figure.layout.selectdirection = "any" if figure.data[0].type == "heatmap" else "h"
        st.plotly_chart(
            figure, theme=None, key=key, config=_TOOLS, on_select="rerun", selection_mode="box"
        )
        choices.watch(key, selected)


def over_steps(figure: go.Figure, key: str) -> None:
    """Dragging zooms on the server, which reads the steps again in finer detail."""
    chart(figure, key, lambda box: url.update(steps=box[0]))


def table(
    data: pd.DataFrame,
    name: str,
    export: pd.DataFrame | None = None,
    about: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """A table, and a button that downloads it, or `export`."""
    floats = [column for column, dtype in data.dtypes.items() if dtype.kind == "f"]
    columns = {str(column): st.column_config.NumberColumn(format="%.3g") for column in floats}
    columns |= options.pop("column_config", {})
    with st.container(key=f"table-{name}", gap=None):
        st.dataframe(data, hide_index=True, column_config=columns, placeholder="", **options)
        download(data if export is None else export, name, about)


@contextlib.contextmanager
def ticks(name: str, rows: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The options of a table, drawn inside, whose ticked `rows` are the parameter `name`."""
    # A tick is held as the number of its row, so other rows are another widget.
    key = f"ticks-{name}-{zlib.crc32(printable('/'.join(rows)).encode())}"
    chosen = url.texts(name)
    ticked = [index for index, row in enumerate(rows) if row in chosen]
    state = {"selection": {"rows": ticked}}
    if key in st.session_state and sorted(st.session_state[key]["selection"]["rows"]) != ticked:
        st.session_state[key] = state

    def choose(state: DataframeState) -> None:
        now = [rows[index] for index in state["selection"]["rows"]]
        kept = [each for each in chosen if each in now or each not in rows]
        url.update(**{name: list(dict.fromkeys([*kept, *now]))})

    yield {"key": key, "on_select": "rerun", "selection_default": state}
    choices.watch(key, choose)


def downloads_are_of(run: str | None) -> None:
    """None on a page of several runs."""
    st.session_state["downloads-of"] = {"run": run} if run else {}


def download(data: pd.DataFrame, name: str, about: Mapping[str, str] | None = None) -> None:
    """The run, and what else the table is `about`, go into the file and into its name."""
    about = {**st.session_state["downloads-of"], **(about or {})}
    st.download_button(
        f"Download {name}.csv",
        lambda: as_csv(data, about),
        csv_name(name, about),
        "text/csv",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[float], None]]:
    """A bar that appears only if the work turns out to be slow."""
    slot, due = st.empty(), time.monotonic() + _PATIENCE_SECONDS

    def report(share: float) -> None:
        nonlocal due
        if time.monotonic() > due:
            slot.progress(share, doing)
            due = time.monotonic() + 0.2

    try:
        yield report
    finally:
        slot.empty()


@contextlib.contextmanager
def problems() -> Iterator[None]:
    """What goes wrong inside becomes a message, and the rest of the page still draws."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        note(str(error), "error")
    except Exception as error:
        logging.getLogger("gradwatch").exception("A part of the dashboard could not be drawn")
        cause = f"{type(error).__name__}: {error}"
        note(f"This could not be drawn ({cause}). The server's terminal has the details.", "error")


def _covered(ends: list[float]) -> range:
    return range(round(min(ends)), round(max(ends)) + 1)
