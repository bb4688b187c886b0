"""Makes `diagnose`'s list: a finding for each cause, worst first, then what followed from it."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from gradwatch.checks.finding import SEVERITIES, Finding
from gradwatch.checks.registry import causes_of, checks_of
from gradwatch.checks.wording import joined_with_and

# A consequence begins no later than this many steps after its cause ends.
REACH = 20
_ATTEMPTS_NAMED = 5
# What a mistake in the set-up can bring about.
_SYMPTOMS = (
    *("non_finite", "loss_scale", "exploding", "vanishing", "spike", "loss_spike", "dead"),
    *("dead_units", "saturated", "update_ratio", "always_clipped", "not_learning"),
)


def in_order(findings: Iterable[Finding], overlapping: Collection[int]) -> list[Finding]:
    """`overlapping` attempts were written at the same time, as by the ranks of one job."""
    distinct = _merged(_in_hindsight(finding, overlapping) for finding in findings)
    kept = _without_symptoms(_with_set_up(distinct))
    # A suspicion is as grave as what followed from it. Nothing may follow from one that is dropped.
    harmless = [f for f in _by_cause(kept) if _is_set_up(f) and _says_nothing(f, ())]
    ordered = _by_cause(f for f in kept if f not in harmless)
    return _without_repeats([f for f in ordered if not _says_nothing(f, ordered)], overlapping)


def _is_set_up(finding: Finding) -> bool:
    return "set_up" in finding.evidence


def _with_set_up(findings: Sequence[Finding]) -> list[Finding]:
    """A mistake in the set-up joins the finding of its own kind that it explains."""
    kept = list(findings)
    for mistake in filter(_is_set_up, findings):
        # Weights so large that they saturate may still make the gradient explode.
        kinds = (mistake.kind, "exploding") if mistake.kind == "saturated" else (mistake.kind,)
        same = (f for f in kept if f.kind in kinds and not _is_set_up(f))
        symptom = next((f for f in same if _can_cause(mistake, f)), None)
        if symptom and symptom.kind != "loss_scale":
            kept.remove(symptom)
            kept[kept.index(mistake)] = replace(
                symptom,
                severity=min(symptom, mistake, key=_rank).severity,
                step=mistake.step,
                message=f"{mistake.message} {symptom.message}",
                advice=mistake.advice,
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
        if _is_set_up(f)
        or f.kind == "non_finite"
        or not any(_can_cause(mistake, f) and f.step <= mistake.step + REACH for mistake in proven)
    ]


def _says_nothing(finding: Finding, findings: Sequence[Finding]) -> bool:
    """Odd first weights that did no harm, or a stall that another finding explains."""
    if _is_set_up(finding):
        is_harmless = not finding.at_least("warning") and finding.stat is None
        return is_harmless and finding.kind not in ("data_scale", "loss_mismatch")
    return finding.kind == "not_learning" and any(
        other is not finding
        and other.at_least("warning")
        and (other.attempt, other.phase) == (finding.attempt, finding.phase)
        and not any(check.is_brief for check in checks_of(other.kind))
        for other in findings
    )


def _in_hindsight(finding: Finding, overlapping: Collection[int]) -> Finding:
    """What a restart has replaced is only `info`: if it is still there, the restart shows it."""
    if finding.superseded:
        message = f"{finding.message} A restart has since replaced these steps."
        return replace(finding, severity="info", message=message)
    if finding.attempt in overlapping:
        return replace(finding, message=f"{finding.message} This is attempt {finding.attempt}.")
    return finding


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """A fault that several phases or attempts show is reported once, where it is gravest."""
    kept: dict[Hashable, Finding] = {}
    for finding in findings:
        key = _identity(finding)
        first = kept.setdefault(key, finding)
        if (_rank(finding), finding.superseded) < (_rank(first), first.superseded):
            kept[key] = finding
        elif finding.severity == first.severity and first is not finding:
            kept[key] = replace(first, last_step=finding.last_step)
    return list(kept.values())


def _identity(finding: Finding) -> Hashable:
    is_event = any(check.is_event for check in checks_of(finding.kind))
    when = (finding.attempt, finding.step) if is_event else None
    what = [finding.evidence.get(key) for key in ("pattern", "updates", "threshold")]
    if _is_set_up(finding):
        return finding.kind, finding.advice, *finding.layers
    return finding.kind, when, *what, finding.stage, finding.tag, *finding.variables[:1]


def _by_cause(findings: Iterable[Finding]) -> list[Finding]:
    distinct = sorted(findings, key=lambda f: (f.step, not _is_set_up(f), _depth(f.kind)))
    causes = [_cause(finding, distinct) for finding in distinct]

    def family(root: int) -> Iterator[Finding]:
        """A finding and all that followed from it. It is as grave as the gravest of those."""
        effects = [
            effect if effect.follows else _following(effect, distinct[root])
            for index, cause in enumerate(causes)
            if cause == root
            for effect in family(index)
        ]
        yield replace(distinct[root], severity=min([distinct[root], *effects], key=_rank).severity)
        yield from effects

    families = [list(family(index)) for index, cause in enumerate(causes) if cause is None]
    flat = (finding for members in families for finding in members)
    # A stall with nothing to blame goes after all that does name something.
    return sorted(flat, key=lambda f: (_rank(f), f.evidence.get("cause") == "unknown"))


def _following(effect: Finding, cause: Finding) -> Finding:
    advice = f"Cure the {cause.kind} finding first: this probably follows from it. {effect.advice}"
    return replace(effect, follows=cause.kind, advice=advice)


def _rank(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def _depth(kind: str) -> int:
    """The length of the longest line of causes that leads to `kind`."""
    return max((_depth(cause) + 1 for cause in causes_of(kind)), default=0)


def _cause(effect: Finding, findings: list[Finding]) -> int | None:
    """The index of the nearest finding that can have brought `effect` about."""
    if _is_set_up(effect):
        return None
    kinds = causes_of(effect.kind)
    likely = (i for i, cause in enumerate(findings) if cause.kind in kinds or _is_set_up(cause))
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
    if not _is_set_up(cause):
        leads = cause.kind in causes_of(effect.kind) and cause.at_least("warning")
        return leads and cause.step <= effect.step <= _end(cause) + REACH
    # An op that is undefined on its arguments fails whatever else is wrong.
    if effect.kind not in _SYMPTOMS or (
        origin and origin.where != "unknown" and not origin.overflowed
    ):
        return False
    return cause.at_least("warning") or effect.step <= cause.step + REACH


def _end(finding: Finding) -> int:
    is_brief = any(check.is_brief for check in checks_of(finding.kind))
    return finding.step if is_brief or finding.last_step is None else finding.last_step


def _without_repeats(findings: Sequence[Finding], overlapping: Collection[int]) -> list[Finding]:
    """What a later attempt met again is reported there, with the attempts that met it before."""
    kept = dict(enumerate(findings))
    earlier: dict[int, set[int]] = {}
    # Backwards, since a cause must stay for as long as one of its consequences does.
    for index, finding in reversed(list(kept.items())):
        replaceable = finding.superseded or finding.attempt in overlapping
        recurs = any(check.recurs for check in checks_of(finding.kind))
        if not (recurs and replaceable) or finding.attempt is None:
            continue
        repeats = [place for place, other in kept.items() if _repeats(other, finding)]
        if repeats and not any(_follows(other, finding) for other in kept.values()):
            latest = max(repeats, key=lambda place: kept[place].attempt or 0)
            earlier.setdefault(latest, set()).update({finding.attempt}, earlier.pop(index, ()))
            del kept[index]
    return [_also_in(f, sorted(earlier[i])) if i in earlier else f for i, f in kept.items()]


def _repeats(later: Finding, finding: Finding) -> bool:
    same = [(f.kind, f.step, f.tag, f.stage, f.variables[:1]) for f in (later, finding)]
    is_later = (later.attempt or 0) > (finding.attempt or 0)
    return is_later and same[0] == same[1] and later.at_least(finding.severity)


def _follows(effect: Finding, cause: Finding) -> bool:
    return effect.follows == cause.kind and effect.attempt == cause.attempt


def _also_in(finding: Finding, attempts: list[int]) -> Finding:
    where = f"attempt{'s' * (len(attempts) > 1)} {joined_with_and([*map(str, attempts)])}"
    if len(attempts) > _ATTEMPTS_NAMED:
        where = f"{len(attempts):,} earlier attempts"
    return replace(
        finding,
        message=f"{finding.message} The same happened at that step in {where}.",
        evidence=finding.evidence | {"earlier_attempts": len(attempts)},
    )
