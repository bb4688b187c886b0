"""The controls above a chart of variables: which stat, at which tap, and which layers."""

from collections.abc import Mapping, Sequence

import streamlit as st

from gradwatch.charts.drawing.rows import Row, rows_for
from gradwatch.charts.layers.probed import LayerStat
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables.grid import Pool
from gradwatch.events.stats import STATS, Stat
from gradwatch.events.untrusted import printable
from gradwatch.runs.outline import RAW
from widgets import show, url
from widgets.view import View

_POOLS = {"max": "Largest (spikes)", "min": "Smallest (vanishing)"}
_TAP_HELP = (
    "Where the gradient was measured. `raw` is before any clip or processor, and `applied` is what "
    "the optimizer got. A `SummaryGradient` adds a tap between them."
)


def pick_stat(view: View) -> str:
    return pick_stat_of(STATS, view.outline.stats or ["norm"])


def pick_stat_of(known: Mapping[str, Stat | LayerStat], names: Sequence[str]) -> str:
    meanings = "\n".join(f"- **{known[name].label}:** {known[name].meaning}" for name in names)
    return url.choice("Stat", "stat", names, lambda name: known[name].label, meanings)


def pick_tap(view: View) -> str:
    taps = view.outline.taps
    if len(taps) > 1:
        return url.choice("Tap", "at", taps, help=_TAP_HELP)
    return taps[0] if taps else RAW


def pick_scope(view: View) -> tuple[Scope, Pool]:
    variables = opened(view.variables, "depth")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        stat, at = pick_stat(view), pick_tap(view)
        pool = url.choice("Merged cells show", "pool", list(_POOLS), _POOLS.__getitem__)
        attempt = pick_attempt(view)
        drill(view.variables, rows_for(variables), "depth")
    scope = Scope(view.run, variables, stat, at, view.steps, attempt)
    return scope, "min" if pool == "min" else "max"


def pick_attempt(view: View) -> int | None:
    if attempts := _attempts(view):
        url.choice("Attempt", "attempt", ["current", *attempts])
    return attempt_in_view(view)


def attempt_in_view(view: View) -> int | None:
    """None stands for the current line of training."""
    return url.integer("attempt") if url.text("attempt") in _attempts(view) else None


def opened(names: tuple[str, ...], parameter: str) -> tuple[str, ...]:
    """Those of `names` that were drilled into. `parameter` holds their places."""
    part = url.span(parameter, range(len(names)))
    return names[part.start : part.stop] if part else names


def drill(names: Sequence[str], rows: Sequence[Row], parameter: str) -> None:
    """The ways into one of `rows`, and back out to all `names`."""
    groups = [row for row in rows if len(row.variables) > 1]
    if targets := [(printable(row.title), {parameter: _places(names, [row])}) for row in groups]:
        url.jump("Drill down", "drill", targets, None, placeholder="Choose a row")
    if url.span(parameter, range(len(names))):
        url.zoom_out("All layers", parameter)


def zoom(names: Sequence[str], rows: Sequence[Row], box: show.Box, parameter: str) -> None:
    """Narrow the view to the steps and the rows that were dragged over."""
    steps, indices = box
    covered = rows[max(0, indices.start) : max(1, indices.stop)]
    url.update(steps=steps, **{parameter: _places(names, covered)})


def _places(names: Sequence[str], rows: Sequence[Row]) -> range | None:
    if not rows:
        return None
    first, last = map(names.index, (rows[0].variables[0], rows[-1].variables[-1]))
    return None if last - first + 1 == len(names) else range(first, last + 1)


def _attempts(view: View) -> list[str]:
    outline = view.outline
    phases = outline.phases if outline.restarts or outline.overlaps else ()
    return [*dict.fromkeys(str(phase.attempt) for phase in phases)]
