"""The global clip that a run had, and what another threshold would have done."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts.drawing import axes, style
from gradwatch.charts.drawing.lines import Line, line_chart
from gradwatch.charts.drawing.text import number
from gradwatch.charts.markup import Fact
from gradwatch.charts.rules.chain import steps_of
from gradwatch.checks.wording import counted
from gradwatch.events.block import Floats, Records, joined
from gradwatch.runs import Run
from gradwatch.runs.outline import RAW, Phase
from gradwatch.runs.recorded.clips import GLOBAL_CLIPS, ROUNDING, measured_by
from gradwatch.runs.recorded.effects import TOLERANCE
from gradwatch.runs.reduce.chains import Chain, newest_chain
from gradwatch.runs.reduce.streaming import joint_norms
from gradwatch.runs.source import within


class GlobalClip(NamedTuple):
    stage: int
    limit: float
    # The variables that its norm is taken over.
    over: tuple[str, ...]


def global_clip(phase: Phase) -> GlobalClip | None:
    """The first global clip in its chain."""
    for index, stage in enumerate(phase.chain):
        if stage.kind in GLOBAL_CLIPS and stage.limit is not None:
            names = [variable.name for variable in phase.variables]
            return GlobalClip(index, stage.limit, measured_by(stage, names))
    return None


def norms_at_clip(run: Run, chain: Chain | None = None) -> pd.DataFrame:
    """`step, norm`: what a chain's global clip saw, or else the raw global norm on its steps.

    The default chain is the newest.
    """
    chain = chain or newest_chain(run)
    parts = [part for phase in chain.phases for part in _norms(run, chain, phase)] if chain else []
    steps, norms = joined((s for s, _ in parts), np.int64), joined((n for _, n in parts), float)
    table = pd.DataFrame({"step": steps, "norm": norms})
    table = table[within(steps, chain.chosen if chain else None)]
    return table.sort_values("step", kind="stable", ignore_index=True)


def _norms(run: Run, chain: Chain, phase: Phase) -> Iterator[tuple[Records, Floats]]:
    if clip := global_clip(phase):
        yield from joint_norms(run, phase, clip.stage, clip.over)
    else:
        table = chain.state.steps
        rows = chain.rows_of(phase) & (table["global_norm"].notna() | ~table["finite"])
        yield table["step"][rows].to_numpy(), table["global_norm"][rows].to_numpy()


def which_norm(chain: Chain) -> str:
    """What `norms_at_clip` holds, as a sentence."""
    outline, phase = chain.outline, chain.phases[-1]
    tags = [tag for tag, tap in outline.global_norm_tags.items() if tap == RAW]
    if clip := global_clip(phase):
        over = counted(len(clip.over), "variable")
        stage = f"stage {clip.stage}, {phase.chain[clip.stage].processor}"
        norm = f"The joint norm of {over} as they enter {stage}"
    elif outline.ours:
        norm = "The global norm of the raw gradients"
    elif tags:
        norm = f"The global norm logged as {tags[0]!r}"
    else:
        norm = f"The joint norm of the logged variables{' (estimated)' * outline.estimated}"
    return f"{norm}, on {steps_of(chain)}."


def facts(norms: pd.DataFrame, limit: float, ours: bool = True) -> Iterator[Fact]:
    """What a clip at `limit` would have done to the steps with a finite norm."""
    finite = norms["norm"].to_numpy()[np.isfinite(norms["norm"])]
    factors = limit / finite[finite > limit * (1 + (TOLERANCE if ours else ROUNDING))]
    share = len(factors) / max(1, len(finite))
    rows = "Steps" if ours or (np.diff(norms["step"]) <= 1).all() else "Logged points"
    yield f"{rows} clipped", f"{share:.1%}", f"{len(factors):,} of {len(finite):,}."
    pinned = np.count_nonzero(np.abs(finite - limit) <= limit * ROUNDING) / max(1, len(finite))
    if not (ours or len(factors)) and pinned > 0.5:
        yield "Already at it", f"{pinned:.1%}", "The norm was probably logged after a clip."
    if len(factors):
        yield "Their median factor", number(np.median(factors)), f"Down to {number(factors.min())}."


def what_if(norms: pd.DataFrame, limit: float, chain: Chain) -> go.Figure:
    clipped = norms.assign(norm=norms["norm"].clip(upper=limit))[np.isfinite(norms["norm"])]
    shapes = []
    if actual := global_clip(chain.phases[-1]):
        text = f"this run: {number(actual.limit)}"
        shapes.append(axes.threshold(actual.limit, text, norms["norm"].to_numpy()))
    return line_chart(
        f"The same gradients, clipped at {number(limit)}",
        f"{which_norm(chain)} A good threshold trims only the peaks. In real training, it "
        "would also change the steps that follow.",
        [
            Line.of("after the clip", clipped, "norm", style.pen(1)),
            Line.of("before the clip", norms, "norm", style.pen(0)),
        ],
        shapes=shapes,
        smooth=False,
    )
