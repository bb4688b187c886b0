"""What `SkipSpikes` skipped, as a chart and as a table."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gradwatch.charts.drawing import style
from gradwatch.charts.drawing.lines import Line, line_chart
from gradwatch.charts.rules.chain import steps_of
from gradwatch.checks.wording import counted
from gradwatch.runs.recorded.skips import skips_in
from gradwatch.runs.reduce.chains import Chain


def skipped(chain: Chain) -> pd.DataFrame:
    """`step, epoch, batch, loss, norm, usual`, for each skip among the chain's steps."""
    parts = []
    for phase in chain.phases:
        steps = chain.state.steps.loc[chain.rows_of(phase), ["step", "epoch", "batch", "loss"]]
        skips = skips_in(chain.state.source, phase)[["step", "norm", "usual"]]
        parts.append(steps.merge(pd.DataFrame(skips), on="step"))
    table = pd.concat(parts, ignore_index=True)
    return table.drop(columns=[n for n in ("epoch", "batch", "loss") if table[n].isna().all()])


def skip_chart(chain: Chain, skips: pd.DataFrame) -> go.Figure:
    steps = chain.state.steps[np.logical_or.reduce([chain.rows_of(p) for p in chain.phases])]
    steps = steps[steps["global_norm"].notna() | ~steps["finite"]]
    is_skip = steps["step"].isin(skips["step"])
    marked = steps.loc[is_skip, "step"].to_numpy(), steps.loc[is_skip, "global_norm"].to_numpy()
    return line_chart(
        f"SkipSpikes skipped {counted(len(skips), 'update')}",
        f"The global norm of the raw gradients, on {steps_of(chain)}. A dot never reached the "
        "weights.",
        [
            Line("skipped", *marked, style.pen(1), dots=True),
            Line.of("the other steps", steps[~is_skip], "global_norm", style.pen(0)),
        ],
        smooth=False,
    )
