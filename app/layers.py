"""The Layers page: what probes saw of each layer's output, and of the data."""

import pandas as pd
import streamlit as st
from widgets import controls, findings, show, url
from widgets.view import View, cached

from gradwatch.charts import markup
from gradwatch.charts.drawing.text import short_names
from gradwatch.charts.layers import data, outputs
from gradwatch.charts.layers.probed import LAYER_STATS, Probed
from gradwatch.charts.variables.close_up import MAX_LINES
from gradwatch.checks.wording import layers_of
from gradwatch.events.inspections import Probe
from gradwatch.runs import Run
from gradwatch.runs.matching import matching
from gradwatch.runs.overview import probe_at

_ABOUT_THE_DATA = ("data_scale", "loss_mismatch")
_NO_PROBES = (
    "This run has no probe of its layers. `GradWatch` takes one on the first step, and then as "
    "often as `probe_every` says. In a loop of your own, show gradwatch the batch with "
    "`step = watcher.wrap(train_step)`, or in JAX with `watcher.jit`."
)


def _read(run: Run) -> pd.DataFrame:
    return run.activations(superseded=True)


_activations = cached(_read, "Reading the probes")


def names_in(run: Run) -> list[str]:
    return list(_activations(run)["layer"].cat.categories)


def draw(view: View) -> None:
    data_first = any(finding.kind in _ABOUT_THE_DATA for finding in findings.followed(view))
    slots = [st.container(), st.container()]
    of_layers, of_data = slots[::-1] if data_first else slots
    attempt, step = controls.attempt_in_view(view), url.integer("step")
    everything = _activations(view.run)
    probed = Probed.of(view.outline, everything, view.steps, attempt)
    probe = probe_at(view.run, step, view.steps, attempt)
    with of_layers:
        if len(everything):
            _later_failure(view, probed)
            _layers(view, probed, step)
        elif probe:
            show.note("The probes of this run saw the data, but no layer.")
        elif view.outline.ours:
            show.note(_NO_PROBES)
        else:
            show.note("Another tool wrote this log. Only gradwatch's own runs hold probes.")
    if probe:
        with of_data:
            _data(probe)


def _later_failure(view: View, probed: Probed) -> None:
    """Healthy probes from before a failure must not read as an all-clear."""
    if len(probed.steps) and probed.attempt is None and not probed.failed.any():
        steps, last = view.run.steps(), probed.steps[-1]
        failed = steps["step"][~steps["finite"] & (steps["outcome"] != "overflow")]
        later = failed[failed.between(last + 1, (view.steps or view.outline.steps).stop - 1)]
        if len(later):
            show.note(
                f"The last probe in view is at step {last:,}, before gradients failed at step "
                f"{later.iloc[0]:,}. The Non-finite page shows that.",
                "warning",
            )


def _layers(view: View, probed: Probed, step: int | None) -> None:
    if view.variables != view.outline.names:
        matched = matching(url.typed(url.text("match")), probed.layers)
        probed = probed.only([*layers_of(view.variables), *matched])
    with st.container(horizontal=True, vertical_alignment="bottom"):
        shown = probed.showing(controls.pick_stat_of(LAYER_STATS, probed.stats))
        if len(steps := shown.steps.tolist()) > 1:
            targets = [(f"step {each:,}", {"step": each}) for each in steps]
            url.jump("Probe", "probe", targets, steps.index(shown.nearest(step)))
        controls.pick_attempt(view)
        layers, with_stat = probed.layers, shown
        shown = shown.only(controls.opened(layers, "layers"))
        controls.drill(layers, shown.rows, "layers")
    if not shown.layers:
        show.note("No probe has this stat for the steps and the layers in view.", "warning")
        return
    step = shown.nearest(step)
    st.container(key="extremes").html(markup.tiles(outputs.extremes(probed, step)))
    chosen = [layer for layer in url.texts("layer") if layer in with_stat.layers][:MAX_LINES]
    show.chart(
        outputs.heatmap(shown, chosen),
        "layers",
        lambda box: controls.zoom(layers, shown.rows, box, "layers"),
    )
    _close_up(with_stat, chosen or [shown.largest()])
    show.chart(outputs.depth_profile(shown, step, chosen), "layer-depth")
    with st.expander("As a table"):
        table = probed.table[probed.table["step"] == step].dropna(axis="columns", how="all")
        show.table(table, "activations", probed.table)


def _close_up(probed: Probed, chosen: list[str]) -> None:
    short = dict(zip(probed.layers, short_names(probed.layers, 50), strict=True))
    st.multiselect(
        "Look closer at",
        format_func=short.__getitem__,
        max_selections=MAX_LINES,
        select_all=False,
        **url.bound("layer", chosen, options=probed.layers),
    )
    show.over_steps(outputs.layer_lines(probed, chosen), "layer-lines")


def _data(probe: Probe) -> None:
    if len(table := data.data_table(probe)):
        remark = "One batch. Apart from ids and labels, a model trains best on sizes near 1."
        show.heading(f"The data at step {probe.step:,}", remark)
        show.table(table, "data")
    if facts := list(data.heads(probe)):
        st.html(markup.tiles(facts))
