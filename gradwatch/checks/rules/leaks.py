"""An optimizer's own clip that lets more than its threshold through.

Keras clips each piece of a gradient, and sums the pieces afterwards: the rows of an embedding that
a batch looks up more than once, and the replicas' shares. gradwatch's clips sum first.
"""

from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.chain.plan import Stage
from gradwatch.chain.problems import figure, listing
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.registry import Check
from gradwatch.checks.timeline import Timeline
from gradwatch.checks.wording import counted, since, times
from gradwatch.events.block import Floats, Records, global_norm

# What rounding may add to a clipped norm, and to that of weights in half precision.
SLACK, HALF_SLACK = 0.01, 0.05

# For each of the optimizer's options: what it limits, and the processor to use instead.
_OPTIONS = {
    "global_clipnorm": ("the global norm", "GlobalNormClip({0:g})"),
    "clipnorm": ("a gradient's norm", "NormClip({0:g})"),
    "clipvalue": ("an element", "ValueClip(-{0:g}, {0:g})"),
}


@Check("clip_exceeded", SoundPhase, order=30)
def clip_exceeded(timeline: SoundPhase) -> Iterator[Finding]:
    optimizer = timeline.phase.optimizer
    # A run does not say which of its variables a part of a MultiOptimizer clips.
    if optimizer is None or "parts" in optimizer.config:
        return
    for index, stage in enumerate(timeline.phase.chain):
        if stage.processor in _OPTIONS and (limit := stage.limit):
            yield from _judge(timeline, index, stage, limit)


def _judge(timeline: Timeline, index: int, stage: Stage, limit: float) -> Iterator[Finding]:
    variables = timeline.phase.variables
    half = any(variable.dtype in ("float16", "bfloat16") for variable in variables)
    allowed = limit * (1 + (HALF_SLACK if half else SLACK))
    dense = np.array([not variable.sparse for variable in variables])
    is_global = stage.kind == "global_clipnorm"

    def size(grid: Floats) -> Floats:
        return global_norm(grid) if is_global else grid.max(axis=1, initial=0)

    steps: list[int] = []
    seen, peak, peaks, in_dense = 0, 0.0, np.zeros(len(variables)), False
    for numbers, grid in _after(timeline, index, stage):
        sizes = size(grid)
        seen += len(numbers)
        if (over := sizes > allowed).any():
            steps += numbers[over].tolist()
            peak, peaks = max(peak, sizes.max()), np.maximum(peaks, grid[over].max(axis=0))
            in_dense |= bool((size(grid[over][:, dense]) > allowed).any())
    if not steps:
        return
    blamed = (peaks > (0 if is_global else allowed)) & (in_dense | ~dense)
    names = timeline.ranked(-peaks, blamed)
    cause = (
        "The optimizer clips on each replica, and then sums over the replicas."
        if in_dense
        else f"The optimizer clips the sparse gradient of {listing(names)} slice by slice, and "
        "then sums the slices of each row that a batch looks up more than once."
    )
    subject, remedy = _OPTIONS[stage.kind]
    unit = "detail step" if stage.kind == "clipvalue" else "step"
    yield timeline.finding(
        "warning",
        names,
        steps[0],
        f"{stage.kind}={limit:g} does not hold: after it, {subject} is up to {figure(peak)}, "
        f"{times(peak / limit)} the threshold. It is over on {len(steps):,} of "
        f"{counted(seen, unit)}, {since(timeline.when(steps[0]))}.",
        f"{cause} Remove {stage.kind}, and pass processors=[{remedy.format(limit)}], which sums "
        "first.",
        {"threshold": limit, "peak": peak, "steps_over": len(steps)},
        last_step=steps[-1],
        stat="max_abs" if stage.kind == "clipvalue" else "norm",
        tap="applied",
        stage=index,
    )


def _after(timeline: Timeline, index: int, stage: Stage) -> Iterator[tuple[Records, Floats]]:
    """Steps on which finite gradients left the clip, and their sizes by variable."""
    chunks = timeline.chunks(at=index + 1)
    if stage.kind == "clipvalue":
        # Elements are measured only at taps, so no stage may change them on the way to the last.
        if any(other.acts_on == "gradient" for other in timeline.phase.chain[index + 1 :]):
            return
        chunks = timeline.chunks("max_abs", at="applied")
    current = timeline.steps[timeline.current]
    for chunk in chunks:
        rows = chunk.measured.any(axis=1) & ~chunk.non_finite.any(axis=1)
        rows &= np.isin(chunk.steps, current)
        yield chunk.steps[rows], np.where(chunk.measured, chunk.values, 0.0)[rows]
