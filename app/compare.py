"""The Compare page: several runs on one axis, and what differs between them."""

import streamlit as st
from widgets import controls, live, show, url
from widgets.view import View

from gradwatch.chain.problems import listing
from gradwatch.charts import comparison, markup, ranking
from gradwatch.comparing.metrics import metrics_of, validation_first
from gradwatch.comparing.settings import differences
from gradwatch.events.untrusted import printable
from gradwatch.runs import Run
from gradwatch.runs.overview import outline

_TABS = {"model": "Whole model", "variable": "One variable", "all": "Variable by variable"}
# Each chart costs the browser a tenth of a second.
_METRICS_AT_FIRST, _MAX_METRICS = 2, 8


def draw(view: View) -> None:
    runs = {view.name: view.run}
    for name in _pick_others(view):
        with show.problems(), st.spinner("Reading another run", show_time=True):
            run = live.open_run(view.library, name)
            outline(run)
            runs[name] = run
    # The slider ends with this run, but the others may go on.
    steps = url.span("steps", range(-(2**62), 2**62))
    if len(runs) > 1:
        _differences(runs)
    show.notices(view.outline)
    if not view.variables:
        _whole_model(view, runs, steps)
        return
    with url.tabs("tab", _TABS) as tab:
        if tab == "model":
            _whole_model(view, runs, steps)
        elif tab == "variable":
            _one_variable(view, runs, steps)
        else:
            _all_variables(view, runs, steps)


def _pick_others(view: View) -> list[str]:
    found = view.library.listing()
    others = [name for name in found.names if name != view.name]
    neighbour = found.neighbour(view.name)
    if neighbour is None:
        show.note("This is the only run here. To compare several, serve the folder above them.")
        return []
    chosen = [name for name in url.texts("with") if name in others][: comparison.MAX_RUNS - 1]
    if not chosen and st.query_params.get("with") != "":
        chosen = [neighbour]
    st.multiselect(
        "Compare with",
        format_func=printable,
        max_selections=comparison.MAX_RUNS - 1,
        select_all=False,
        **url.bound("with", chosen, lambda names: url.update(**{"with": names or [""]}), others),
    )
    return chosen


def _differences(runs: dict[str, Run]) -> None:
    table = differences(runs)
    if table.empty:
        show.note(
            "As far as their logs say, these runs have the same chain, optimizer, learning rate "
            "and model size."
        )
        return
    show.heading("What differs", "Settings on which the runs agree are left out.")
    st.html(markup.table(table))
    show.download(table.reset_index(allow_duplicates=True), "differences")


def _whole_model(view: View, runs: dict[str, Run], steps: range | None) -> None:
    show.over_steps(comparison.column_across(runs, "global_norm", steps), "global_norm")
    for place, column in zip(st.columns(2), ("loss", "learning_rate"), strict=True):
        with place:
            show.over_steps(comparison.column_across(runs, column, steps), column)
    metrics = {name: metrics_of(run) for name, run in runs.items()}
    names = [*dict.fromkeys(name for own in metrics.values() for name in own)]
    if not (names := validation_first(names)):
        return
    chosen = [name for name in url.texts("metric") if name in names][:_MAX_METRICS]
    if not chosen and st.query_params.get("metric") != "":
        chosen = names[:_METRICS_AT_FIRST]
    st.multiselect(
        "Metrics",
        format_func=printable,
        max_selections=_MAX_METRICS,
        select_all=False,
        **url.bound("metric", chosen, lambda picked: url.update(metric=picked or [""]), names),
    )
    unit = view.outline.step_unit
    for start in range(0, len(chosen), 2):
        for index, place in enumerate(st.columns(len(chosen[start : start + 2])), start):
            first = next(own[chosen[index]] for own in metrics.values() if chosen[index] in own)
            draw_chart = show.over_steps if first.unit == unit else show.chart
            with place:
                chart = comparison.metric_across(metrics, chosen[index], steps, unit)
                draw_chart(chart, f"metric-{index}")


def _one_variable(view: View, runs: dict[str, Run], steps: range | None) -> None:
    with st.container(horizontal=True):
        stat, at = controls.pick_stat(view), controls.pick_tap(view)
        variable = url.choice("Variable", "var", view.variables)
    _say_what_lacks(runs, stat, at)
    show.over_steps(comparison.variable_across(runs, variable, stat, steps, at), "variable")


def _all_variables(view: View, runs: dict[str, Run], steps: range | None) -> None:
    with st.container(horizontal=True):
        stat, at = controls.pick_stat(view), controls.pick_tap(view)
    _say_what_lacks(runs, stat, at)
    pairs = comparison.counterparts(runs)
    for name, own in pairs.items():
        if remark := ranking.pairing_remark(name, view.variables, own):
            show.note(remark)
    medians = comparison.recent_medians(runs, view.variables, stat, steps, at)
    show.chart(comparison.depth_across(medians, stat, at), "depth")
    if len(runs) > 1:
        show.heading(
            "Variables, by how much they differ",
            f"The ratio is to {view.name}"
            + ", of the run that is farthest from it" * (len(runs) > 2)
            + ". The largest factor, up or down, comes first.",
        )
    shown, export = ranking.medians_tables(medians, stat, at)
    show.table(shown, "medians", export)


def _say_what_lacks(runs: dict[str, Run], stat: str, at: str) -> None:
    if names := comparison.lacking(runs, stat, at):
        show.note(f"This stat was not recorded at the tap {at!r} in {listing(names)}.")
