"""The report: for each run, the verdict and the findings, and then the charts behind them."""

import base64
import hashlib
from collections.abc import Iterator, Sequence

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from gradwatch import __version__
from gradwatch.charts import chain, close_up, depth, failures, grid, markup
from gradwatch.charts.evidence import evidence_for
from gradwatch.charts.history import History
from gradwatch.charts.scope import Scope
from gradwatch.charts.style import Heading, take_heading
from gradwatch.charts.tables import damage_table
from gradwatch.charts.text import escape
from gradwatch.checks import Finding, diagnose
from gradwatch.checks.incidents import Incident, incidents
from gradwatch.runs import Run, overview

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  background: Canvas; color: CanvasText; }
section, nav { display: grid; grid-template-columns: minmax(0, 1fr); gap: 1.1rem;
  margin-bottom: 4rem; }
nav a { color: inherit; text-decoration: none; }
figure { margin: 0; break-inside: avoid; }
"""
# Charts are drawn one at a time, so that a report of many runs can be read while it loads.
_DRAW = """
(async () => {
  const modeBarButtons = [["resetScale2d", "toImage"]];
  const tools = {responsive: true, displaylogo: false, modeBarButtons};
  for (const source of document.querySelectorAll("script.chart")) {
    const {data, layout} = JSON.parse(source.textContent);
    await Plotly.newPlot(source.previousElementSibling, data, layout, tools);
    await new Promise(resume => setTimeout(resume));
  }
})();
"""


def report_page(runs: Sequence[Run]) -> str:
    """It holds no path of this machine, so that it can be sent to others."""
    findings = [diagnose(run) for run in runs]
    contents = "".join(
        f'<a href="#run-{index}"><strong>{escape(run.name)}</strong>'
        f"{markup.verdict(found, overview.outline(run))}</a>"
        for index, (run, found) in enumerate(zip(runs, findings, strict=True))
    )
    sections = "".join(
        f'<section id="run-{index}">{"".join(_section(run, found))}</section>'
        for index, (run, found) in enumerate(zip(runs, findings, strict=True))
    )
    scripts = [get_plotlyjs(), _DRAW]
    policy = (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; "
        f"script-src {' '.join(map(_fingerprint, scripts))}"
    )
    subject = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{subject} · gradwatch</title><style>{_STYLE}{markup.STYLE}</style></head><body>"
        f"{f'<nav>{contents}</nav>' * (len(runs) > 1)}{sections}"
        f'<footer class="gw-quiet">Written by gradwatch {__version__}</footer>'
        f"{''.join(f'<script>{script}</script>' for script in scripts)}</body></html>"
    )


def _section(run: Run, findings: Sequence[Finding]) -> Iterator[str]:
    outline = overview.outline(run)
    yield markup.title(run.name, outline)
    yield markup.verdict(findings, outline)
    yield from map(markup.note, outline.notices)
    traced = incidents(run) if any(f.kind == "non_finite" for f in findings) else []
    for finding in findings:
        yield markup.finding(finding)
        yield from _evidence(run, finding, traced)
    yield from map(_chart, History(run).charts().values())
    if outline.variables:
        scope = Scope(run, outline.names, outline.stats[0])
        yield _chart(grid.heatmap(scope))
        if not scope.is_empty:
            yield _chart(depth.depth_profile(scope, scope.at_step()))
    for phase in chain.distinct_phases(outline):
        if phase.chain:
            yield markup.heading(Heading(f"The chain from step {phase.first_step:,}", ""))
            yield markup.chain(phase)
            yield _chart(chain.rule_matrix(chain.rules_at(run, phase), outline.names))
    if run.damage:
        yield markup.heading(Heading("Damage", "These bytes could not be read."))
        yield markup.table(damage_table(run).set_index("file"))


def _evidence(run: Run, finding: Finding, traced: Sequence[Incident]) -> Iterator[str]:
    """What the charts of the whole run do not show already."""
    outline = overview.outline(run)
    found = evidence_for(finding, outline)
    began = finding.step, finding.attempt
    incident = next((i for i in traced if (i.first_step, i.attempt) == began), None)
    if found.scalar:
        yield _chart(History(run).scalar(found.scalar))
    elif found.page == "non-finite" and incident:
        yield markup.tiles(failures.facts(run, incident))
        yield _chart(failures.along_chain(run, incident))
    elif found.page == "variables":
        stat = found.stat or outline.stats[0]
        scope = Scope(run, found.variables, stat, found.at, found.steps, found.attempt)
        yield _chart(close_up.variable_lines(scope))


def _chart(figure: go.Figure) -> str:
    heading = markup.heading(take_heading(figure))
    if not figure.data:
        return heading
    # Plotly's JSON has no "<", so nothing in it can end the script element.
    data = f'<script class="chart" type="application/json">{figure.to_json()}</script>'
    return f'<figure>{heading}<div style="height: {figure.layout.height}px"></div>{data}</figure>'


def _fingerprint(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
