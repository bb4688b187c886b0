"""Variables that have no gradient at all."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradwatch.causes import origins
from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import listing
from gradwatch.checks.inputs import SoundPhase, WholeRun
from gradwatch.checks.registry import Check
from gradwatch.checks.wording import layers_of
from gradwatch.events.inspections import Cut


@Check("no_gradient", SoundPhase, order=10)
def no_gradient(timeline: SoundPhase) -> Iterator[Finding]:
    # In another tool's log, a variable with no points may only have gone unlogged.
    # PyTorch alone steps on with no gradient at all, and its global norm is then missing too.
    all_cut = "torch" in timeline.phase.versions and np.isnan(timeline.column("global_norm")).all()
    if not timeline.outline.ours or not (timeline.profile.ever_measured.any() or all_cut):
        return
    dropped = {n for stage in timeline.phase.chain for rule in stage.rules for n in rule.dropped}
    missing = timeline.output_first(~timeline.profile.ever_measured)
    if variables := [name for name in missing if name not in dropped]:
        finding = timeline.finding(
            "warning",
            variables,
            timeline.phase.first_step,
            f"The loss does not depend on {listing(variables)}: the gradient is None on every "
            "step, so nothing is learned there.",
            f"Follow {variables[0]!r} to the loss, and look for an unused output, "
            f"{timeline.dialect.cuts}. If it is meant to stay fixed, {timeline.dialect.freeze}.",
            {"variables_without": len(variables), "variables": len(timeline.names)},
            stat="norm",
        )
        cuts = timeline.outline.cuts.get(timeline.phase.attempt, ())
        yield _traced(finding, next((c for c in cuts if variables[0] in c.variables), None))


@Check("no_gradient", WholeRun, order=15)
def refused(whole: WholeRun) -> Iterator[Finding]:
    """The optimizer raised, so the run has no step to show it."""
    for attempt, cuts in whole.outline.cuts.items():
        if not (total := [cut for cut in cuts if cut.is_total]):
            continue
        lead = max(total, key=lambda cut: (cut.step, cut.origin.where != "unknown"))
        variables = [n for cut in total if cut.step == lead.step for n in reversed(cut.variables)]
        mended = any(
            (phase.attempt, phase.last_step) >= (attempt, lead.step)
            for phase in whole.outline.phases
        )
        finding = Finding(
            "no_gradient",
            "error",
            variables,
            lead.step,
            "No variable has a gradient, so the optimizer refused to train.",
            lead.origin.advice,
            {"variables_without": len(variables), "variables": len(variables)},
            attempt=attempt,
            superseded=mended or attempt < max(whole.outline.cuts),
            layers=layers_of(variables),
        )
        yield _traced(finding, lead)


def _traced(finding: Finding, cut: Cut | None) -> Finding:
    if cut is None or (origin := cut.origin).where == "unknown":
        return finding
    layers = [*filter(None, [origin.layer]), *finding.layers]
    return replace(
        finding,
        message=f"{origin.cause}{origins.place(origin)} has no derivative. {finding.message}",
        advice=origin.advice,
        layers=[*dict.fromkeys(layers)],
        origin=origin,
    )
