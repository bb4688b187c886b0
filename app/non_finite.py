"""The Non-finite page: where each NaN or Inf began, how it spread, and what it harmed."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st
from widgets import findings, show, url
from widgets.view import View, cached

from gradwatch.charts import failures, markup, origin
from gradwatch.charts.history import History
from gradwatch.charts.incidents import Entry, IncidentList, tally
from gradwatch.charts.restarts import replaced_steps
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables import grid
from gradwatch.checks.failures.incidents import Incident, replay_of
from gradwatch.checks.wording import counted
from gradwatch.events.untrusted import printable
from gradwatch.runs.overview import tag_unit

_incidents = cached(IncidentList, "Looking for NaN and Inf")
_failed_scalars = cached(failures.failed_scalars, "Looking through the scalars")


def draw(view: View) -> None:
    findings.followed(view)
    show.notices(view.outline)
    incidents, tags = _incidents(view.run), _failed_scalars(view.run)
    found, steps = incidents.within(view.steps), view.steps or view.outline.steps
    all_losses = incidents.lone_losses()
    losses = all_losses[all_losses["step"].between(steps.start, steps.stop - 1)]
    # What the link asked for comes first.
    slots = {name: st.container() for name in ("asked", "incident", "loss", "rest")}
    if len(losses):
        with slots["asked" if (losses["step"] == url.integer("step")).any() else "loss"]:
            _loss_alone(view, losses)
    with slots["incident"]:
        if chosen := _pick(view, incidents, found):
            _incident(view, incidents.traced(chosen))
        if found:
            show.heading("All incidents", tally(found, len(incidents.entries)))
            with st.spinner("Tracing them"):
                show.table(incidents.table(found), "incidents")
        elif not len(losses):
            _none_here(view, len(incidents.entries), len(all_losses), bool(tags))
            if not (tags or chosen) and (chart := History(view.run, view.steps).fallback_chart()):
                show.over_steps(chart, "lead")
    if tags:
        with slots["asked" if url.text("scalar") in tags else "rest"]:
            _scalars(view, tags)
    if replaced := replaced_steps(view.run, view.steps):
        show.note(replaced)


def _none_here(view: View, incidents: int, losses: int, in_scalars: bool) -> None:
    """It is an all-clear only if nothing failed anywhere."""
    outline = view.outline
    if incidents:
        outside = counted(incidents, "incident")
        show.note(f"No gradient failed in these steps. Outside them: {outside}.", "warning")
    elif losses:
        outside = counted(losses, "step")
        show.note(f"Nothing failed in these steps. The loss did on {outside} outside.", "warning")
    elif outline.steps and (outline.variables or outline.global_norm_tags):
        level = "info" if in_scalars else "ok"
        show.note("No gradient held NaN or Inf on any recorded step.", level)
    elif outline.steps and not in_scalars:
        show.note("No scalar in this log is NaN or Inf.", "ok")


def _loss_alone(view: View, losses: pd.DataFrame) -> None:
    asked = losses[losses["step"] == url.integer("step")]
    first = (asked if len(asked) else losses).sort_values("superseded", kind="stable").iloc[0]
    step, attempt = int(first["step"]), int(first["attempt"])
    if (replay := replay_of(view.outline, attempt, step)) and origin.is_known(replay):
        st.html(origin.origin_html(view.run, attempt, replay))
    show.note(failures.loss_alone(losses), "warning")
    show.over_steps(History(view.run, view.steps).loss(), "failed-loss")


def _pick(view: View, incidents: IncidentList, found: list[Entry]) -> Entry | None:
    step, attempt = url.integer("step"), url.integer("attempt")

    def rank(entry: Entry) -> tuple[bool, ...]:
        return (
            step is not None and not entry.first_step <= step <= entry.last_step,
            entry.superseded if attempt is None else entry.attempt != attempt,
            entry.is_overflow,
        )

    if not found:
        # A drag over the steps before an incident must not lose it.
        asked = min((e for e in incidents.entries if e.first_step == step), key=rank, default=None)
        return asked if asked and _in_view(view, incidents.traced(asked)) else None
    chosen = min(found, key=rank)
    if len(found) > 1:
        with st.spinner("Tracing NaN and Inf"):
            labels = incidents.labels(found)
        targets = [
            (f"{n}. {label}", url.at_step(entry.first_step, entry.attempt))
            for n, (label, entry) in enumerate(zip(labels, found, strict=True), 1)
        ]
        url.jump("Incident", "incident", targets, found.index(chosen))
    return chosen


def _in_view(view: View, incident: Incident) -> range:
    """The part of its lead-up that the range of steps lets through."""
    near, steps = failures.lead_up(view.run, incident), view.steps or view.outline.steps
    return range(max(near.start, steps.start), min(near.stop, steps.stop))


def _incident(view: View, incident: Incident) -> None:
    run = view.run

    def draggable(chart: go.Figure, key: str) -> None:
        pinned = {"step": incident.first_step, "attempt": incident.attempt}
        show.chart(chart, key, lambda box: url.update(steps=box[0], **pinned))

    if incident.replay and origin.is_known(incident.replay):
        st.html(origin.origin_html(run, incident.attempt, incident.replay))
    st.html(markup.tiles(failures.facts(run, incident)))
    if view.outline.variables:
        show.chart(failures.along_chain(run, incident), "along-chain")
    steps = _in_view(view, incident) or view.steps
    history = History(run, steps)
    charts = {"global-norm": history.global_norm(220), "loss": history.loss()}
    for column, (key, chart) in zip(st.columns(2), charts.items(), strict=True):
        with column:
            draggable(chart, key)
    if view.variables:
        stat = view.outline.size_stat
        scope = Scope(run, view.variables, stat, steps=steps, attempt=incident.attempt)
        draggable(grid.heatmap(scope, marked=incident.variables[:1]), "lead-up")


def _scalars(view: View, tags: dict[str, int]) -> None:
    tag = url.choice(
        "Scalars with NaN or Inf",
        "scalar",
        list(tags),
        lambda tag: f"{printable(tag)}, first seen at {tags[tag]:,}",
    )
    draw_chart = show.over_steps if tag_unit(view.run, tag) == "step" else show.chart
    draw_chart(History(view.run, view.steps).scalar(tag), "scalar")
