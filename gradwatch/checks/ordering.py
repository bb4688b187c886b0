"""Makes `diagnose`'s list: a finding for each cause, worst first, then what followed from it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from gradwatch.causes.finding import Finding
from gradwatch.checks.failures.loss_scale import is_no_overflow
from gradwatch.checks.merging import in_hindsight, is_set_up, merged, rank, without_repeats
from gradwatch.checks.registry import causes_of, is_brief

# A consequence begins no later than this many steps after its cause ends.
REACH = 20
# What a mistake in the set-up can bring about.
_SYMPTOMS = (
    *("non_finite", "loss_scale", "exploding", "vanishing", "spike", "loss_spike", "dead"),
    *("dead_units", "saturated", "update_ratio", "always_clipped", "not_learning"),
)


def in_order(findings: Iterable[Finding], overlapping: Collection[int]) -> list[Finding]:
    """`overlapping` attempts were written at the same time, as by the ranks of one job."""
    distinct = merged(in_hindsight(finding, overlapping) for finding in findings)
    kept = _without_symptoms(_with_set_up(distinct))
    # A suspicion takes on the severity of its consequences, so only a first pass tells which are
    # harmless. The second runs without those, so that nothing follows from a dropped finding.
    harmless = [f for f in _by_cause(kept) if is_set_up(f) and _says_nothing(f, ())]
    ordered = _by_cause(f for f in kept if f not in harmless)
    return without_repeats([f for f in ordered if not _says_nothing(f, ordered)], overlapping)


def _with_set_up(findings: Sequence[Finding]) -> list[Finding]:
    """A mistake in the set-up joins the finding of its own kind that it explains."""
    kept = list(findings)
    for mistake in filter(is_set_up, findings):
        # Weights so large that they saturate may still make the gradient explode.
        kinds = (mistake.kind, "exploding") if mistake.kind == "saturated" else (mistake.kind,)
        same = (f for f in kept if f.kind in kinds and not is_set_up(f))
        symptom = next((f for f in same if _can_cause(mistake, f)), None)
        if symptom and symptom.kind != "loss_scale":
            kept.remove(symptom)
            kept[kept.index(mistake)] = replace(
                symptom,
                severity=min(symptom, mistake, key=rank).severity,
                step=mistake.step,
                message=f"{mistake.message} {symptom.message}",
                advice=mistake.advice,
                # The cause of a stall is then no longer "unknown".
                evidence=symptom.evidence | mistake.evidence | {"cause": "set-up"},
                layers=mistake.layers,
            )
    return kept


def _without_symptoms(findings: Sequence[Finding]) -> list[Finding]:
    """What a proven mistake brings about at once has no cure of its own. A NaN is still told."""
    proven = [f for f in findings if f.evidence.get("set_up") == "proven" and f.at_least("warning")]
    return [
        f
        for f in findings
        if is_set_up(f)
        or f.kind == "non_finite"
        or not any(_can_cause(mistake, f) and f.step <= mistake.step + REACH for mistake in proven)
    ]


def _says_nothing(finding: Finding, findings: Sequence[Finding]) -> bool:
    """Odd first weights that did no harm, or a stall that another finding explains."""
    if is_set_up(finding):
        is_harmless = not finding.at_least("warning") and finding.stat is None
        return is_harmless and finding.kind not in ("data_scale", "loss_mismatch")
    return finding.kind == "not_learning" and any(
        other is not finding
        and other.at_least("warning")
        and (other.attempt, other.phase) == (finding.attempt, finding.phase)
        and not is_brief(other.kind)
        for other in findings
    )


def _by_cause(findings: Iterable[Finding]) -> list[Finding]:
    distinct = sorted(findings, key=lambda f: (f.step, not is_set_up(f), _depth(f.kind)))
    causes = [_cause(finding, distinct) for finding in distinct]

    def family(root: int) -> Iterator[Finding]:
        """A finding and all that followed from it. It is as grave as the gravest of those."""
        effects = [
            effect if effect.follows else _following(effect, distinct[root])
            for index, cause in enumerate(causes)
            if cause == root
            for effect in family(index)
        ]
        yield replace(distinct[root], severity=min([distinct[root], *effects], key=rank).severity)
        yield from effects

    families = [list(family(index)) for index, cause in enumerate(causes) if cause is None]
    flat = (finding for members in families for finding in members)
    # A stall with nothing to blame goes after all that does name something.
    return sorted(flat, key=lambda f: (rank(f), f.evidence.get("cause") == "unknown"))


def _following(effect: Finding, cause: Finding) -> Finding:
    advice = f"Cure the {cause.kind} finding first: this probably follows from it. {effect.advice}"
    return replace(effect, follows=cause.kind, advice=advice)


def _depth(kind: str) -> int:
    """The length of the longest line of causes that leads to `kind`."""
    return max((_depth(cause) + 1 for cause in causes_of(kind)), default=0)


def _cause(effect: Finding, findings: list[Finding]) -> int | None:
    """The index of the nearest finding that can have brought `effect` about."""
    if is_set_up(effect):
        return None
    kinds = causes_of(effect.kind)
    likely = (i for i, cause in enumerate(findings) if cause.kind in kinds or is_set_up(cause))
    return max((index for index in likely if _can_cause(findings[index], effect)), default=None)


def _can_cause(cause: Finding, effect: Finding) -> bool:
    if cause.attempt != effect.attempt or effect.phase not in (None, cause.phase):
        return False
    if effect.kind == "always_clipped" and not effect.at_least("warning"):
        return False  # healthy training has it too
    origin = effect.origin
    if origin and origin.where in ("inputs", "weights", "chain"):
        return False
    if origin and origin.where == "targets":
        return cause.kind == "loss_mismatch" and origin.op is not None
    if not is_set_up(cause):
        leads = cause.kind in causes_of(effect.kind) and cause.at_least("warning")
        return leads and cause.step <= effect.step <= _end(cause) + REACH
    # An op that is undefined on its arguments fails whatever else is wrong.
    if effect.kind not in _SYMPTOMS or is_no_overflow(effect):
        return False
    return cause.at_least("warning") or effect.step <= cause.step + REACH


def _end(finding: Finding) -> int:
    return (
        finding.step if is_brief(finding.kind) or finding.last_step is None else finding.last_step
    )
