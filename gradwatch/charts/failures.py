"""What the Non-finite page shows of an incident: its facts, and its way along the chain."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.chain.plan import Stage
from gradwatch.charts.drawing import heatmaps, style
from gradwatch.charts.drawing.rows import rows_for
from gradwatch.charts.drawing.text import escape, shorten
from gradwatch.charts.markup import Fact
from gradwatch.charts.origin import is_known
from gradwatch.checks.failures.incidents import Incident
from gradwatch.checks.wording import counted
from gradwatch.runs import Run
from gradwatch.runs.outline import Phase
from gradwatch.runs.overview import outline, scalar_tags
from gradwatch.runs.reduce.chains import chains
from gradwatch.runs.reduce.streaming import chain_norms

_STEPS_BEFORE, _STEPS_AFTER = 40, 8
_OUTCOMES = {
    "applied": "The update was applied.",
    "accumulated": "The gradient was being accumulated.",
    "skipped": "The update was skipped.",
    "overflow": "The loss scaler skipped the update.",
}
_FINITE = "rgba(61, 127, 224, 0.3)"


def lead_up(run: Run, incident: Incident) -> range:
    """The steps around its start, counted as logged: a tool may log only every thousandth."""
    table = run.steps(superseded=True)
    steps = np.unique(table["step"][table["attempt"] == incident.attempt])
    row = int(np.searchsorted(steps, incident.first_step))
    near = np.append(steps[max(0, row - _STEPS_BEFORE) : row + _STEPS_AFTER], incident.first_step)
    return range(near.min(), near.max() + 1)


def loss_alone(losses: pd.DataFrame) -> str:
    """`losses` are rows of `IncidentList.lone_losses`."""
    current = losses["step"][~losses["superseded"].astype(bool)]
    replaced = len(losses) - len(current)
    where = [f"{counted(len(current), 'step')}, first at {current.min():,}"] if len(current) else []
    where += [f"{counted(replaced, 'step')} that a restart replaced"] * bool(replaced)
    return f"The loss was NaN or Inf on {', and on '.join(where)}. Every gradient there was finite."


def facts(run: Run, incident: Incident) -> Iterator[Fact]:
    chain = _phase_of(run, incident).chain
    lasted = f"{counted(incident.step_count, incident.unit)} failed."
    ending = f"Finite {incident.unit}s followed." if incident.recovered else "It never recovered."
    start = incident.when.removeprefix("at ")
    remark = f"{lasted} {ending}{_replaced(run, incident)}"
    yield "Began" if start == incident.when else "Began at", start, remark
    is_traced = is_known(incident.replay)
    if incident.variables and not is_traced:
        others = incident.variables[1:]
        more = f"With {', '.join(others[:3])}{f' and {len(others) - 3} more' * (len(others) > 3)}."
        yield "Failed first", incident.variables[0], more if others else "No other variable did."
        clean = (
            "Its gradient was still finite." if incident.nearest_clean else "Every layer failed."
        )
        yield "Nearest clean layer", incident.nearest_clean or "None", clean
    if not is_traced:
        yield from _maker(incident, chain)
    if incident.spread_by is not None:
        reach = f"From {len(incident.variables):,} to {counted(incident.spread_to, 'variable')}."
        yield "Spread by", _stage(chain, incident.spread_by), reach
    elif incident.outcome:
        yield "Spread by", "No stage", "The chain passed it to no other variable."
    harmed = incident.harmed_trainable + incident.harmed_non_trainable
    if incident.harmed is None:
        yield "Weights harmed", "Unknown", "This log does not say."
    else:
        answer = f"Yes, {counted(len(harmed), 'variable')}" if harmed else "No"
        yield "Weights harmed", answer, _OUTCOMES.get(incident.outcome or "", "")


def _replaced(run: Run, incident: Incident) -> str:
    if incident.superseded:
        return " A restart replaced it."
    restarts = (r.step for r in outline(run).restarts if r.attempt > incident.attempt)
    step = min((s for s in restarts if incident.first_step < s <= incident.last_step), default=None)
    return "" if step is None else f" A restart replaced those from step {step:,}."


def _maker(incident: Incident, chain: Sequence[Stage]) -> Iterator[Fact]:
    if incident.made_by is not None:
        yield "Made by", _stage(chain, incident.made_by), "The raw gradient was finite."
    elif incident.loss_failed:
        yield "Made by", "The forward pass", "The loss failed on the same step."
    elif incident.outcome:
        yield "Made by", "The model itself", "The raw gradient had failed already."


def along_chain(run: Run, incident: Incident) -> go.Figure:
    phase = _phase_of(run, incident)
    title = f"Step {incident.first_step:,}, {'stage by stage' if phase.chain else 'by variable'}"
    norms = chain_norms(run, phase, range(incident.first_step, incident.first_step + 1))
    if not norms.measured.any():
        return style.nothing(title, "This log has no gradients by variable.")
    rows = rows_for(norms.variables)
    starts = np.cumsum([0, *(len(row.variables) for row in rows[:-1])])
    failed, measured = (
        np.logical_or.reduceat(cells.any(axis=1), starts, axis=1).T
        for cells in (norms.measured & ~np.isfinite(norms.values), norms.measured)
    )
    stages = [f"after {n}. {shorten(s.processor, 22)}" for n, s in enumerate(phase.chain)]
    columns = [escape(name).replace("after ", "after<br>", 1) for name in ["raw", *stages]]
    place = {"x": columns, "xgap": 3, "ygap": 1 + (len(rows) < 25)}
    return heatmaps.row_chart(
        title,
        "Read from left to right. The first red column is where the failure began, and one with "
        "more red is where it spread."
        if phase.chain
        else "The raw gradients. The backward pass carries a failure towards the input.",
        [
            *heatmaps.flat_cells("finite", measured & ~failed, _FINITE, **place),
            *heatmaps.flat_cells("NaN or Inf", failed, style.FAILED, **place),
        ],
        rows,
        xaxis={"type": "category", "showline": False},
        showlegend=True,
        margin={"r": 8},
    )


def failed_scalars(run: Run) -> dict[str, int]:
    """The scalar tags that hold NaN or Inf, each with the first step on which it does."""
    table = run.scalars(superseded=True)
    failed = table[~np.isfinite(table["value"]) & table["tag"].isin(scalar_tags(run))]
    firsts = failed.groupby("tag", observed=True)["step"].min().sort_values(kind="stable")
    return {str(tag): int(step) for tag, step in firsts.items()}


def _phase_of(run: Run, incident: Incident) -> Phase:
    key = incident.attempt, incident.phase
    phases = (phase for chain in chains(run) for phase in chain.phases)
    return next(phase for phase in phases if (phase.attempt, phase.phase) == key)


def _stage(chain: Sequence[Stage], index: int) -> str:
    return f"{chain[index].processor}, stage {index}"
