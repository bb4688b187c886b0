"""The HTML of `gradwatch report`: a ranking, and the findings and charts of the worst runs."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from plotly.offline import get_plotlyjs

from gradwatch._version import VERSION
from gradwatch.charts import markup
from gradwatch.charts.drawing.text import escape
from gradwatch.charts.history import History
from gradwatch.charts.restarts import replaced_steps
from gradwatch.charts.rules.chain import steps_of
from gradwatch.charts.rules.matrix import rule_matrices
from gradwatch.charts.scope import Scope
from gradwatch.charts.tables import damage_table
from gradwatch.charts.variables import depth, grid
from gradwatch.checks import Finding
from gradwatch.report.evidence import chart, evidence_of, layers_of_run
from gradwatch.report.findings import Checked
from gradwatch.report.progress import Progress
from gradwatch.runs import Run, overview
from gradwatch.runs.reduce.chains import chains

# Each takes about a second to draw, here and in the browser.
MAX_DRAWN = 10

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  background: Canvas; color: CanvasText; }
header { display: flex; flex-wrap: wrap; gap: 0 1rem; align-items: baseline; margin-bottom: 1.4rem;
  justify-content: space-between; border-bottom: 1px solid rgba(139, 145, 156, .3); }
h1 { font-size: 1.1rem; margin: .5rem 0; overflow-wrap: anywhere; }
section, nav { display: grid; grid-template-columns: minmax(0, 1fr); gap: 1.1rem;
  margin-bottom: 4rem; }
nav > div + div { max-height: 75vh; overflow-y: auto; padding: 0 .8rem; border-radius: .5rem;
  border: 1px solid rgba(139, 145, 156, .3); }
nav a { color: inherit; font-weight: 600; }
nav .gw-table :is(th, td):first-child { width: 2rem; }
nav .gw-table th:nth-child(3) { width: 45%; }
nav .gw-sign { display: inline-block; margin-right: .6em; font-size: .8em; }
@media print { nav > div + div { max-height: none; } }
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


def report_page(ranking: Sequence[Checked], progress: Progress) -> str:
    """The page holds no path of this machine, so it can be sent on."""
    drawn = [result for result in ranking if result.error is None][:MAX_DRAWN]
    sections = "".join(
        f'<section id="run-{index}">{"".join(_section(run, drawn[index].findings))}</section>'
        for index, run in enumerate(progress.each("Drawing", [result.run for result in drawn]))
    )
    scripts = [get_plotlyjs(), _DRAW]
    policy = (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; "
        f"script-src {' '.join(map(_fingerprint, scripts))}"
    )
    subject = escape(ranking[0].run.name) if len(ranking) == 1 else f"{len(ranking):,} runs"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{subject} · gradwatch</title><style>{_STYLE}{markup.STYLE}</style></head><body>"
        f"{_header(subject)}{_contents(ranking, drawn) if len(ranking) > 1 else ''}{sections}"
        f'<footer class="gw-quiet">Written by gradwatch {VERSION}</footer>'
        f"{''.join(f'<script>{script}</script>' for script in scripts)}</body></html>"
    )


def _header(subject: str) -> str:
    now = datetime.now(UTC)
    date = f'<time datetime="{now:%Y-%m-%dT%H:%MZ}">{now:%Y-%m-%d, %H:%M} UTC</time>'
    return f'<header><h1>Gradient report: {subject}</h1><p class="gw-quiet">{date}</p></header>'


def _contents(ranking: Sequence[Checked], drawn: Sequence[Checked]) -> str:
    levels = Counter(result.verdict.level for result in ranking)
    remark = f"{levels['error']:,} with errors, and {levels['warning']:,} more with warnings."
    if len(drawn) < len(ranking):
        remark += f" The worst {len(drawn)} are drawn below. For another, report on its own folder."
    heading = markup.heading(f"{len(ranking):,} runs, worst first", remark)
    return f"<nav>{heading}<div>{_ranking_table(ranking, drawn)}</div></nav>"


def _ranking_table(ranking: Sequence[Checked], drawn: Sequence[Checked]) -> str:
    """The runs in `drawn` link to their sections."""
    anchors = {result.run: f"#run-{index}" for index, result in enumerate(drawn)}
    rows = ["<th></th><th>Run</th><th>Verdict</th><th></th>"]
    for rank, (run, _, (level, answer, remark), *_) in enumerate(ranking, 1):
        name = escape(run.name)
        name = f'<a href="{anchors[run]}">{name}</a>' if run in anchors else name
        rows.append(
            f'<td class="gw-quiet">{rank}</td><td>{name}</td>'
            f'<td class="gw-{level}">{markup.sign(level)}{escape(answer)}</td>'
            f'<td class="gw-quiet">{escape(remark)}</td>'
        )
    return f'<table class="gw-table">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _section(run: Run, findings: Sequence[Finding]) -> Iterator[str]:
    outline = overview.outline(run)
    yield markup.title(run.name, outline)
    yield markup.verdict(findings, outline)
    yield from map(markup.note, outline.notices)
    if replaced := replaced_steps(run):
        yield markup.note(replaced)
    activations = run.activations(superseded=True)
    for finding in findings:
        yield markup.finding(finding)
        yield from evidence_of(run, finding, activations)
    yield from map(chart, History(run).charts().values())
    if outline.variables:
        scope = Scope(run, outline.names, outline.size_stat)
        yield chart(grid.heatmap(scope))
        if not scope.is_empty:
            yield chart(depth.depth_profile(scope, scope.at_step()))
    yield from layers_of_run(run, activations)
    blamed = {(f.attempt, f.phase) for f in findings if f.stage is not None}
    for chain in chains(run):
        first = chain.phases[0]
        if chain.stages and (not chain.superseded or (first.attempt, first.phase) in blamed):
            yield markup.heading(f"The chain of {steps_of(chain)}")
            yield markup.chain(chain.phases[-1])
            yield from map(chart, rule_matrices(chain, outline.names))
    if run.damage:
        yield markup.heading("Damage", "These bytes could not be read.")
        yield markup.table(damage_table(run).set_index("file"))


def _fingerprint(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
