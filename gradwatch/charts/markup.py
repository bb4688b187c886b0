"""The text of the dashboard and the report, as HTML. All that comes from files is escaped here."""

import re
from collections.abc import Iterable, Sequence

import pandas as pd

from gradwatch.causes import origins
from gradwatch.chain.users_stages import spelt
from gradwatch.charts.drawing.text import escape, number
from gradwatch.checks import Finding
from gradwatch.checks.verdict import kind_name, onset, verdict_of
from gradwatch.checks.wording import counted
from gradwatch.events.inspections import Origin
from gradwatch.runs.outline import Outline, Phase

# A question, its short answer and a remark.
Fact = tuple[str, str, str]

# These tell levels apart where colour does not.
_SIGNS = {"error": "✕", "warning": "!", "info": "i", "ok": "✓"}

# Tints are translucent and text inherits its colour, so one sheet serves both themes.
STYLE = """
.gw-error { --gw: 232, 68, 46; }
.gw-warning { --gw: 214, 140, 0; }
.gw-info { --gw: 61, 127, 224; }
.gw-ok { --gw: 0, 158, 115; }
.gw-banner { display: flex; gap: .8rem; align-items: center; padding: .65rem 1rem;
  border-radius: .5rem; background: rgba(var(--gw), .12); }
.gw-sign { flex: none; width: 1.4em; height: 1.4em; line-height: 1.4em; border-radius: 50%;
  text-align: center; font-weight: 700; color: white; background: rgb(var(--gw)); }
.gw-verdict { font-size: 1.25rem; padding: .8rem 1rem; }
.gw-verdict .gw-quiet { font-size: .9rem; }
.gw-finding { border-left: 3px solid rgb(var(--gw)); padding-left: .9rem; line-height: 1.42; }
.gw-finding > div + div { margin-top: .2rem; }
.gw-source { font-size: .87rem; padding: .25rem .6rem; border-radius: .25rem;
  background: rgba(139, 145, 156, .14); }
.gw-source code { color: inherit; background: none; font-size: inherit; white-space: pre-wrap; }
:is(.gw-finding, .gw-banner) code { color: inherit; font-size: .88em; white-space: normal; }
.gw-level { font-size: .7rem; font-weight: 700; text-transform: uppercase; letter-spacing: .04em;
  padding: .12rem .45rem; margin-right: .5rem; border-radius: .25rem; vertical-align: .1em;
  background: rgba(var(--gw), .22); }
.gw-quiet { opacity: .72; font-size: .87rem; font-weight: 400; }
.gw-heading strong { font-size: 1.02rem; }
.gw-title { font-size: 1.55rem; font-weight: 700; line-height: 1.25; }
.gw-tiles { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(17rem, 100%), 1fr));
  gap: .6rem; }
.gw-tile { border: 1px solid rgba(139, 145, 156, .3); border-radius: .5rem; padding: .5rem .8rem; }
.gw-tile strong { display: block; font-size: 1.05rem; }
.gw-chain { display: flex; flex-wrap: wrap; gap: .4rem; align-items: center; font-size: .9rem; }
.gw-chain .gw-tile { padding: .3rem .6rem; max-width: 32rem; }
.gw-origin { display: grid; gap: .6rem; }
.gw-tile.gw-culprit { display: flex; gap: .45rem; align-items: center; font-weight: 700;
  border-color: rgb(var(--gw)); background: rgba(var(--gw), .14); }
.gw-table { width: 100%; table-layout: fixed; border-collapse: collapse; font-size: .9rem; }
.gw-table th, .gw-table td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0;
  border-bottom: 1px solid rgba(139, 145, 156, .3); min-width: 6rem; }
.gw-table :is(th, td):first-child { width: 11rem; }
.js-plotly-plot :is(.cartesianlayer, .infolayer, .shapelayer) text:not(.heatmap-label *) {
  fill: currentColor !important; opacity: .85; }
/* Kerning would tuck the dot of .* under the star. */
.gw-table, .gw-banner, .gw-finding, .gw-tile, .gw-title, .gw-heading { overflow-wrap: anywhere;
  font-kerning: none; }
"""


def title(name: str, outline: Outline) -> str:
    steps, unit = outline.steps, outline.step_unit
    facts = [f"{unit}s {steps[0]:,} to {steps[-1]:,}" if steps else "no steps"]
    facts += [counted(len(outline.variables), "variable")] if outline.variables else []
    if outline.phases and outline.phases[-1].optimizer:
        facts.append(outline.phases[-1].optimizer.name)
    facts += [counted(len(outline.restarts), "restart")] if outline.restarts else []
    facts += [f"{len(outline.overlapping)} writers at once"] if outline.overlaps else []
    facts += [] if outline.ours else ["another tool's log"]
    return page_title(name, facts)


def page_title(name: str, facts: Sequence[str]) -> str:
    return _div("run", _div("title", escape(name)) + _div("quiet", escape(" · ".join(facts))))


def verdict(findings: Sequence[Finding], outline: Outline) -> str:
    """The banner at the top of the Overview and of a report."""
    level, answer, remark = verdict_of(findings, outline)
    body = f"<strong>{escape(answer)}</strong>{_div('quiet', escape(remark))}"
    return _banner(level, body, "gw-verdict")


def finding(found: Finding) -> str:
    head = f"<strong>{kind_name(found.kind)}</strong>"
    follows = f" · follows from: {kind_name(found.follows)}" if found.follows else ""
    when = f'<span class="gw-quiet">{escape(onset(found, " · "))}{follows}</span>'
    numbers = " · ".join(
        f"{key.replace('_', ' ')}: {number(value) if isinstance(value, float) else f'{value:,}'}"
        for key, value in found.evidence.items()
        if not isinstance(value, str)
    )
    lines = [
        f'<div><span class="gw-level">{found.severity}</span>{head}{when}</div>',
        f"<div>{escape(found.message)}</div>",
        source(found.origin),
        f"<div><strong>What to do:</strong> {_prose(found.advice)}</div>" * bool(found.advice),
        _div("quiet", escape(numbers)) * bool(numbers),
    ]
    return _div(f"finding gw-{found.severity}", "".join(lines))


def note(text: str, level: str = "info") -> str:
    return _banner(level, _prose(text))


def sign(level: str) -> str:
    return f'<span class="gw-sign" role="img" aria-label="{level}">{_SIGNS[level]}</span>'


def heading(title: str, remark: str = "") -> str:
    return _div("heading", f"<strong>{escape(title)}</strong>{_div('quiet', escape(remark))}")


def tiles(facts: Iterable[Fact]) -> str:
    cells = (
        f"{_div('quiet', escape(question))}<strong>{escape(answer)}</strong>"
        + _div("quiet", escape(remark))
        for question, answer, remark in facts
    )
    return _div("tiles", "".join(_div("tile", cell) for cell in cells))


def table(data: pd.DataFrame) -> str:
    """A small table whose cells wrap. The index is its first column."""
    rows = [("th", [data.index.name or "", *data.columns])]
    rows += [("td", list(row)) for row in data.itertuples(name=None)]
    lines = ("".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) for tag, row in rows)
    return f'<table class="gw-table">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def chain(phase: Phase) -> str:
    """The stages in the order in which a gradient passes them, numbered as in `Run.rules`."""
    stages = [_div("tile", escape(f"{n}. {spelt(stage)}")) for n, stage in enumerate(phase.chain)]
    optimizer = escape(phase.optimizer.name if phase.optimizer else "optimizer")
    links = ["<span>raw gradient</span>", *stages, f"<span>{optimizer}</span>"]
    return _div("chain", "<span>→</span>".join(links))


def _prose(text: str) -> str:
    """Escaped, and with what stands between backticks set as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def source(origin: Origin | None) -> str:
    if not (origin and origin.source):
        return ""
    where = f'<span class="gw-quiet">{escape(origins.file_and_line(origin))}</span>'
    return _div("source", f"{where}&ensp;<code>{escape(origin.source)}</code>")


def _banner(level: str, body: str, extra: str = "") -> str:
    return _div(f"banner gw-{level} {extra}", f"{sign(level)}<div>{body}</div>")


def _div(kind: str, body: str) -> str:
    return f'<div class="gw-{kind}">{body}</div>'
