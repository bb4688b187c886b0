"""The Rules page: the chain, whom each rule hit, and trials of patterns and clip thresholds."""

import math

import pandas as pd
import streamlit as st
from widgets import findings, show, url
from widgets.view import View

from gradwatch.chain.differences import chain_differences
from gradwatch.charts import markup
from gradwatch.charts.drawing.text import number
from gradwatch.charts.restarts import replaced_steps
from gradwatch.charts.rules import clipping, skipping
from gradwatch.charts.rules.chain import idle_patterns, rules_table, steps_of
from gradwatch.charts.rules.matrix import rule_matrices
from gradwatch.checks.rules.clipping import suggested_clip
from gradwatch.checks.wording import counted, opening
from gradwatch.runs.fixes import Fixes
from gradwatch.runs.matching import matching
from gradwatch.runs.recorded.skips import guards_in
from gradwatch.runs.reduce.chains import Chain, chains


def draw(view: View) -> None:
    kinds = {finding.kind for finding in findings.followed(view)}
    if replaced := replaced_steps(view.run, view.steps):
        show.note(replaced)
    if chain := _pick_chain(view):
        if "always_clipped" in kinds:
            _what_if(view, chain)
        _chain(view, chain, kinds)
        if "always_clipped" not in kinds:
            _what_if(view, chain)
    if view.outline.variables:
        _try_pattern(view)
    else:
        show.notices(view.outline)


def _pick_chain(view: View) -> Chain | None:
    """Of those that the steps in view went through: the one in the URL, or else the newest."""
    every = [chain for chain in chains(view.run) if view.outline.ours or not chain.superseded]
    narrowed = [(whole, whole.within(view.steps)) for whole in every]
    found = [(whole, part) for whole, part in narrowed if len(part.steps)]
    if not found:
        show.note("Nothing was recorded for these steps.")
        return None
    step, attempt = url.integer("step"), url.integer("attempt")

    def rank(index: int) -> tuple[int, ...]:
        whole = found[index][0]
        in_attempt = any(phase.attempt == attempt for phase in whole.phases)
        has_begun = step is None or whole.phases[0].first_step <= step
        return in_attempt, not whole.superseded, has_begun, index if has_begun else -index

    index = max(range(len(found)), key=rank)
    if len(found) > 1:
        targets = [
            (f"{n}. {_label(whole)}", url.at_step(first.first_step, first.attempt))
            for n, (whole, _) in enumerate(found, 1)
            for first in whole.phases[:1]
        ]
        url.jump("Chain", "phase", targets, index)
    whole, part = found[index]
    before = every[: every.index(whole)]
    if before and (changes := chain_differences(before[-1].stages, whole.stages)):
        show.note(f"Since the chain before: {'; '.join(changes)}.")
    return part


def _label(chain: Chain) -> str:
    """It stays the same while a run grows."""
    if chain.superseded:
        return opening(steps_of(chain))
    return f"From step {chain.phases[0].first_step:,}"


def _chain(view: View, chain: Chain, shown: set[str]) -> None:
    """`shown` holds the kinds of the findings that the page has shown already."""
    if not view.outline.ours:
        show.note("Another tool wrote this log, so it does not say which rules were applied.")
        return
    if not chain.stages:
        show.note(
            f"There are no processors on {steps_of(chain)}, so gradients reach the optimizer as "
            f"they are. To add some, {view.outline.dialect.add_chain}."
        )
        return
    step = url.integer("step")
    begun = [phase for phase in chain.phases if step is None or phase.first_step <= step]
    phase = (begun or chain.phases)[-1]
    st.html(markup.chain(phase))
    for kind, problem in idle_patterns(phase):
        if kind not in shown:
            show.note(problem, "warning")
    if guards_in(chain.stages):
        _skips(chain)
    with st.spinner("Following each gradient along the chain", show_time=True):
        matrices = rule_matrices(chain, view.variables, url.texts("var"))
    for index, matrix in enumerate(matrices):
        show.chart(matrix, f"rule-matrix-{index}" if index else "rule-matrix")
    details = st.expander("As a table", on_change="rerun")
    if details.open:
        with details:
            show.table(rules_table(chain, view.variables), "rules")


def _skips(chain: Chain) -> None:
    skips = skipping.skipped(chain)
    if skips.empty:
        show.note(f"SkipSpikes skipped none of {steps_of(chain)}.", "ok")
        return
    picture, listing = st.columns([3, 2], gap="medium")
    with picture:
        show.over_steps(skipping.skip_chart(chain, skips), "skips")
    with listing:
        show.table(skips, "skips", height=min(250, 38 + 35 * len(skips)))


def _what_if(view: View, chain: Chain) -> None:
    with st.spinner("Reading the norms"):
        norms = clipping.norms_at_clip(view.run, chain)
    suggestion = suggested_clip(norms["norm"])
    if suggestion is None:
        return
    asked = pd.to_numeric(url.text("clip"), errors="coerce")
    limit = float(asked) if 0 < asked < math.inf else suggestion
    # In a container of its own, a warning does not move the page's elements.
    with st.container():
        if url.text("clip") and limit != asked:
            given = url.text("clip") if math.isnan(asked) else f"{asked:g}"
            reason = f"A clip must be a number above 0, and {given} is not."
            show.note(f"{reason} This shows a clip at {number(limit)}.", "warning")
    controls, picture = st.columns([1, 3], gap="medium")
    with controls:
        st.number_input(
            "Try a global clip at",
            step=suggestion / 10,
            format="%g",
            help=f"{number(suggestion)} is the 90th percentile of these norms, to two digits.",
            **url.bound("clip", limit),
        )
        st.html(markup.tiles(clipping.facts(norms, limit, view.outline.ours)))
    with picture:
        show.over_steps(clipping.what_if(norms, limit, chain), "clip")


def _try_pattern(view: View) -> None:
    names, pattern = view.outline.names, url.typed(url.text("try"))
    example = view.outline.dialect.biases_pattern
    st.text_input("Try a pattern", placeholder=example, **url.bound("try", pattern))
    if not pattern:
        return
    with show.problems():
        if hits := matching(pattern, names):
            show.note(f"It matches {len(hits):,} of {counted(len(names), 'variable')}.", "ok")
            show.table(pd.DataFrame({"variable": hits}), "matches")
        else:
            show.note(Fixes(view.outline.dialect.framework).no_match(pattern, names), "warning")
