"""What a report shows below each finding, and of a run's layers."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts import failures, markup, origin
from gradwatch.charts.drawing.style import take_heading
from gradwatch.charts.drawing.text import number
from gradwatch.charts.evidence import Evidence, evidence_for
from gradwatch.charts.history import History
from gradwatch.charts.incidents import IncidentList
from gradwatch.charts.layers import data, outputs
from gradwatch.charts.layers.probed import Probed
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables import close_up
from gradwatch.checks import Finding
from gradwatch.checks.failures.incidents import replay_of
from gradwatch.runs import Run, overview


def evidence_of(run: Run, finding: Finding, activations: pd.DataFrame) -> Iterator[str]:
    """What the charts of the whole run do not show already."""
    outline = overview.outline(run)
    found = evidence_for(finding, outline)
    if found.scalar:
        yield chart(History(run).scalar(found.scalar))
    elif found.page == "non-finite":
        yield from _failure(run, finding)
    elif found.page == "layers":
        yield from _probe(run, finding, found, activations)
    elif found.page == "variables":
        stat = found.stat or outline.size_stat
        scope = Scope(run, found.var, stat, found.at, found.steps, found.attempt)
        yield chart(close_up.variable_lines(scope))


def layers_of_run(run: Run, activations: pd.DataFrame) -> Iterator[str]:
    """`activations` is the whole of `Run.activations`, with what was superseded."""
    probed = Probed.of(overview.outline(run), activations)
    if probed.layers:
        yield markup.heading("Layers", "What probes saw of their outputs.")
        yield markup.tiles(outputs.extremes(probed, probed.nearest(None)))
        yield chart(outputs.heatmap(probed))


def chart(figure: go.Figure) -> str:
    heading = markup.heading(*take_heading(figure))
    if not figure.data:
        return heading
    # Plotly's JSON has no "<", so nothing in it can end the script element.
    json = f'<script class="chart" type="application/json">{figure.to_json()}</script>'
    return f'<figure>{heading}<div style="height: {figure.layout.height}px"></div>{json}</figure>'


def _failure(run: Run, finding: Finding) -> Iterator[str]:
    attempt, incidents = finding.attempt or 0, IncidentList(run)
    replay = replay_of(overview.outline(run), attempt, finding.step)
    if replay and origin.is_known(replay):
        yield origin.origin_html(run, attempt, replay)
    began = finding.step, attempt
    if entry := next((e for e in incidents.entries if (e.first_step, e.attempt) == began), None):
        incident = incidents.traced(entry)
        yield markup.tiles(failures.facts(run, incident))
        yield chart(failures.along_chain(run, incident))
    else:
        yield chart(History(run).loss())


def _probe(run: Run, finding: Finding, found: Evidence, activations: pd.DataFrame) -> Iterator[str]:
    probe = overview.probe_at(run, found.step, None, found.attempt)
    if probe and finding.kind in ("data_scale", "loss_mismatch"):
        if len(table := data.data_table(probe)):
            yield markup.table(table.set_index("tensor").map(_spelt))
        yield markup.tiles(data.heads(probe))
        return
    probed = Probed.of(overview.outline(run), activations, attempt=found.attempt)
    shown = probed.showing(found.stat if found.stat in probed.stats else "rms")
    if shown.layers:
        yield chart(outputs.depth_profile(shown, shown.nearest(found.step), found.layer))


def _spelt(cell: object) -> str:
    if cell is None or cell is pd.NA or cell != cell:
        return ""
    return number(cell) if isinstance(cell, float) else str(cell)
