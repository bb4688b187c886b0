"""The global clip that a run had, and what another threshold would have done."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts import style
from gradwatch.charts.lines import Line, line_chart
from gradwatch.charts.marks import horizontal
from gradwatch.charts.text import number
from gradwatch.runs import Run, overview
from gradwatch.runs.matching import matching
from gradwatch.runs.outline import Outline
from gradwatch.runs.streaming import joint_norms

_GLOBAL_CLIPS = ("GlobalNormClip", "global_clipnorm")


class GlobalClip(NamedTuple):
    stage: int
    limit: float
    # The variables that its norm is taken over.
    over: tuple[str, ...]


def global_clip(outline: Outline) -> GlobalClip | None:
    """The first global clip in the newest chain."""
    for index, stage in enumerate(outline.phases[-1].chain if outline.phases else ()):
        limits = [value for value in stage.settings.values() if isinstance(value, int | float)]
        if stage.processor in _GLOBAL_CLIPS and limits:
            pattern = stage.settings.get("norm_over")
            over = matching(pattern, outline.names) if isinstance(pattern, str) else stage.hits
            return GlobalClip(index, float(limits[0]), tuple(over))
    return None


def norms_at_clip(run: Run) -> pd.DataFrame:
    """`step, norm`: what the newest chain's global clip saw, or else the raw global norm."""
    outline = overview.outline(run)
    clip = global_clip(outline)
    if clip is None:
        table = run.steps()
        table = table[table["global_norm"].notna() | ~table["finite"]]
        return pd.DataFrame({"step": table["step"], "norm": table["global_norm"]})
    steps, norms = [np.empty(0, np.int64)], [np.empty(0)]
    for phase in (phase for phase in outline.phases if phase.chain == outline.phases[-1].chain):
        for numbers, values in joint_norms(run, phase, clip.stage, clip.over):
            steps.append(numbers)
            norms.append(values)
    return pd.DataFrame({"step": np.concatenate(steps), "norm": np.concatenate(norms)})


def facts(norms: pd.DataFrame, limit: float) -> Iterator[tuple[str, str, str]]:
    """What a clip at `limit` would have done to the steps with a finite norm."""
    finite = norms["norm"].to_numpy()[np.isfinite(norms["norm"])]
    factors = limit / finite[finite > limit]
    share = len(factors) / max(1, len(finite))
    yield "Steps clipped", f"{share:.1%}", f"{len(factors):,} of {len(finite):,}."
    if len(factors):
        yield "Their median factor", number(np.median(factors)), f"Down to {number(factors.min())}."


def what_if(norms: pd.DataFrame, limit: float, actual: GlobalClip | None) -> go.Figure:
    clipped = norms.assign(norm=norms["norm"].clip(upper=limit))[np.isfinite(norms["norm"])]
    shapes = []
    if actual:
        shapes.append(horizontal(actual.limit, f"this run: {number(actual.limit)}", norms["norm"]))
    return line_chart(
        f"The same gradients, clipped at {number(limit)}",
        "A good threshold trims only the peaks. Training itself would then have gone differently.",
        [
            Line.of("out of the clip", clipped, "norm", style.pen(1)),
            Line.of("into the clip", norms, "norm", style.pen(0)),
        ],
        shapes=shapes,
        smooth=False,
    )
