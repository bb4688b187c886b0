"""Where to see a finding: on which page, for which variables and steps.

This follows from the finding's fields. A kind is named here only if it has a better view than that.
"""

from typing import Literal, NamedTuple

from gradwatch.charts.variables.close_up import MAX_LINES
from gradwatch.charts.variables.grid import Pool
from gradwatch.checks import Finding
from gradwatch.checks.merging import is_set_up
from gradwatch.checks.registry import is_event
from gradwatch.runs.outline import Outline

_TABS = {"vanishing": "depth", "no_gradient": "table"}
_MIN_CONTEXT = 50
# The column of `Run.activations` that shows a kind. For the rest it is the RMS.
_LAYER_STATS = {"dead_units": "dead_fraction", "saturated": "saturated_fraction"}


class Evidence(NamedTuple):
    """The fields after `page` are the parameters of its URL."""

    page: Literal["overview", "variables", "layers", "non-finite", "rules"]
    var: tuple[str, ...] = ()
    # None stands for the whole run.
    steps: range | None = None
    step: int | None = None
    stat: str | None = None
    at: str | None = None
    pool: Pool | None = None
    attempt: int | None = None
    scalar: str | None = None
    # The tab below the heatmap, if it is not the first.
    tab: str | None = None
    layer: tuple[str, ...] = ()


def evidence_for(finding: Finding, outline: Outline, narrowed: range | None = None) -> Evidence:
    """A range that the viewer has `narrowed` the steps to stays, if the finding shows within it."""
    evidence = _evidence(finding, outline)
    step = finding.step if evidence.step is None else evidence.step
    is_a_moment = is_event(finding.kind) or evidence.page == "layers"
    last = step if is_a_moment else max(step, finding.last_step or step)
    shows = narrowed and narrowed.start <= last and step < narrowed.stop
    if shows or finding.kind == "damaged_file":
        return evidence._replace(steps=narrowed)
    return evidence


def _evidence(finding: Finding, outline: Outline) -> Evidence:
    known = set(outline.names)
    variables = tuple(name for name in finding.variables if name in known)[:MAX_LINES]
    is_hidden = finding.superseded or finding.attempt in outline.overlapping
    attempt = finding.attempt if is_hidden else None
    kind, step = finding.kind, finding.step
    if kind == "non_finite":
        return Evidence("non-finite", variables, step=step, attempt=attempt, scalar=finding.tag)
    if kind in ("always_clipped", "chain_changed") or (
        finding.stage is not None and not finding.stat
    ):
        return Evidence("rules", variables, step=step, attempt=attempt)
    if kind in ("damaged_file", "missing_steps", "overlapping_writers"):
        return Evidence("overview")
    is_of_layers = finding.layers and (is_set_up(finding) or kind == "not_learning")
    if is_of_layers or kind in (*_LAYER_STATS, "data_scale", "loss_mismatch"):
        stat = "max_logit" if "max_logit" in finding.evidence else _LAYER_STATS.get(kind, "rms")
        # The set-up is judged by the first probe, and stuck units by the last.
        probed = finding.last_step if kind in _LAYER_STATS and not is_set_up(finding) else step
        layers = tuple(finding.layers[:MAX_LINES])
        return Evidence("layers", step=probed, stat=stat, attempt=attempt, layer=layers)
    steps = _with_context(finding, outline)
    if kind == "loss_scale" or not variables:
        # The Overview draws the global norm anyway.
        scalar = None if finding.tag in outline.global_norm_tags else finding.tag
        return Evidence("overview", steps=steps, step=step, scalar=scalar)
    return Evidence(
        "variables",
        variables,
        steps,
        step,
        finding.stat if finding.stat in outline.stats else None,
        finding.tap if finding.tap in outline.taps else None,
        "min" if kind in ("vanishing", "dead") else None,
        attempt,
        tab=_TABS.get(kind),
    )


def _with_context(finding: Finding, outline: Outline) -> range | None:
    """The finding's steps, and enough on both sides to see what is normal."""
    last = outline.steps.stop - 1 if finding.last_step is None else finding.last_step
    # Another tool may log only every thousandth step.
    least = _MIN_CONTEXT if outline.ours else (outline.steps.stop - outline.steps.start) // 10
    margin = max(least, (last - finding.step) // 2)
    steps = range(
        max(outline.steps.start, finding.step - margin), min(outline.steps.stop, last + margin + 1)
    )
    return None if not steps or steps == outline.steps else steps
