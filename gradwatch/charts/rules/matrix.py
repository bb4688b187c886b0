"""The matrix of what each rule of a chain did to each variable."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts.drawing import heatmaps, style
from gradwatch.charts.drawing.rows import rows_for
from gradwatch.charts.drawing.text import escape, number, short_names, shorten
from gradwatch.charts.rules.chain import steps_of
from gradwatch.checks.wording import percent
from gradwatch.events.block import Records
from gradwatch.runs.reduce.chains import Chain

_TITLE = "Which rule hit which variable"
# Dark enough throughout for white text. The least share has another colour than none.
_SHARE_SCALE = [(0, "#69717f"), (1e-9, "#0b8577"), (1, "#2046c8")]
# What fits across a page: so many columns, and so many characters in all.
_MAX_COLUMNS, _CHARACTERS, _COLUMN_PIXELS = 12, 96, 64
_LONGEST_PATTERN = 36


class _Cell(NamedTuple):
    # Of the steps on which the rule changed the norm. NaN leaves the cell blank.
    share: float
    # "dropped" and the like, or else the mean factor and the share.
    words: tuple[str, ...] = ()
    # How many of the row's variables it stands for, if not all.
    part: tuple[int, int] | None = None

    @property
    def in_full(self) -> str:
        return ", ".join(self.words) + (" ({} of {})".format(*self.part) if self.part else "")

    @property
    def stacked(self) -> str:
        part = ["{} of {}".format(*self.part)] if self.part else []
        return "<br>".join([*self.words, *part])


def rule_matrices(
    chain: Chain, variables: Sequence[str], marked: Sequence[str] = ()
) -> list[go.Figure]:
    """As many as it takes for each to fit across a page."""
    rules = _each_rule(chain)
    count = math.ceil(len(rules) / _MAX_COLUMNS)
    size = math.ceil(len(rules) / count) if rules else 1
    parts = [rules[start : start + size] for start in range(0, len(rules) or 1, size)]
    return [_matrix(chain, part, variables, marked) for part in parts]


def rule_matrix(chain: Chain | None, variables: Sequence[str]) -> go.Figure:
    """All in one, however wide."""
    if chain is None:
        return style.nothing(_TITLE, "Nothing was recorded for these steps.")
    rules = _each_rule(chain)
    figure = _matrix(chain, rules, variables, ())
    if len(rules) > _MAX_COLUMNS:
        figure.layout.width = 350 + _COLUMN_PIXELS * len(rules)
    return figure


def _each_rule(chain: Chain) -> list[pd.DataFrame]:
    return [rule for _, rule in chain.rules().groupby(["stage", "pattern"], sort=False)]


def _matrix(
    chain: Chain, rules: Sequence[pd.DataFrame], variables: Sequence[str], marked: Sequence[str]
) -> go.Figure:
    if not rules:
        return style.nothing(_TITLE, "This run has no chain of processors.")
    if not variables:
        return style.nothing(_TITLE, "No variable is selected.")
    if not len(chain.steps):
        return style.nothing(_TITLE, "None of these steps went through this chain.")
    rows = rows_for(variables)
    row_of = {name: index for index, row in enumerate(rows) for name in row.variables}
    columns = []
    for rule in rules:
        effects, places = np.asarray(rule.to_records()), rule["variable"].map(row_of).to_numpy()
        columns.append([_cell(effects[places == n], len(r.variables)) for n, r in enumerate(rows)])
    cells = list(zip(*columns, strict=True))
    room = _CHARACTERS // len(rules)
    fits = all(len(cell.in_full) <= room for row in cells for cell in row)
    texts = [[cell.in_full if fits else cell.stacked for cell in row] for row in cells]
    lines = 1 + max(text.count("<br>") for row in texts for text in row)
    names = [escape(f"{r['stage'].iloc[0]}. {_named(r)}") for r in rules]
    headers, angle, top = _headers(rules, room)
    trace = heatmaps.cells(
        np.array([[cell.share for cell in row] for row in cells]),
        _SHARE_SCALE,
        "%{y}<br>%{hovertext}",
        {},
        x=list(range(len(rules))),
        text=texts,
        hovertext=[[f"{n}<br>{c.in_full}" for n, c in zip(names, r, strict=True)] for r in cells],
        texttemplate="%{text}",
        # With no size, text shrinks in a narrow window, and is never cut.
        textfont={"color": "white"},
        showscale=False,
        zmin=0,
        zmax=1,
        xgap=3,
        ygap=2,
    )
    return heatmaps.row_chart(
        _TITLE,
        f"Over {steps_of(chain)}. A cell gives the mean factor on the norm, and the share of "
        "steps on which it changed. Grey rules never acted, and a blank means no match.",
        [trace],
        rows,
        marked,
        height=top + 18 + (5 + 15 * lines) * max(4 // lines, len(rows)),
        xaxis={
            "tickvals": trace["x"],
            "ticktext": headers,
            "range": [-0.5, len(rules) - 0.5],
            "tickangle": angle,
            "side": "top",
            "showline": False,
        },
        margin={"t": top, "b": 10, "r": 90 if angle else 8},
    )


def _named(rule: pd.DataFrame) -> str:
    return f"{rule['processor'].iloc[0]} {rule['pattern'].iloc[0]}"


def _headers(rules: Sequence[pd.DataFrame], room: int) -> tuple[list[str], int, int]:
    """The labels, their angle and their height. They slant if one would not fit its column."""
    firsts = [rule.iloc[0] for rule in rules]
    distinct = list(dict.fromkeys(first["pattern"] for first in firsts))
    short = dict(zip(distinct, short_names(distinct, _LONGEST_PATTERN), strict=True))
    stages = [f"{first['stage']}. {shorten(first['processor'], 24)}" for first in firsts]
    patterns = [short[first["pattern"]] for first in firsts]
    idle = ["<br>matches nothing" * all(rule["status"] == "unmatched") for rule in rules]
    longest = max(map(len, stages + patterns))
    slants = longest > room
    headers: list[str] = []
    for stage, pattern, remark in zip(stages, patterns, idle, strict=True):
        code = f'<span style="font-family: monospace">{escape(pattern)}</span>'
        # Of a stage's many patterns, only the first needs its name.
        repeats = slants and stages.index(stage) < len(headers)
        headers.append(code + remark if repeats else f"{escape(stage)}<br>{code}{remark}")
    return (headers, -40, 30 + round(4.3 * longest)) if slants else (headers, 0, 62)


def _cell(effects: Records, variables: int) -> _Cell:
    """From a rule's rows of `Run.rules` for the variables of one row."""
    if not len(effects):
        return _Cell(np.nan)
    hits = effects[effects["status"] == "hit"]
    count = len(hits) or len(effects)
    part = (count, variables) if count < variables else None
    if not len(hits):
        dropped = "dropped" in effects["status"]
        return _Cell(float(dropped), ("dropped" if dropped else "shadowed",), part)
    changed, seen = hits["steps_changed"].sum(), hits["steps_seen"].sum()
    if not changed:
        return _Cell(0, ("unchanged" if seen else "no steps",), part)
    share = changed / max(seen, changed)
    known = hits["mean_factor"][np.isfinite(hits["mean_factor"])]
    factor = [f"\N{MULTIPLICATION SIGN}{number(known.mean())}"] if len(known) else []
    factor = ["skipped"] if hits["processor"][0] == "SkipSpikes" else factor
    return _Cell(share, (*factor, percent(share).replace("<", "&lt;").replace(">", "&gt;")), part)
