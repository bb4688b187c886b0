"""Makes one finding of a fault that several phases or attempts show."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from gradwatch.causes.finding import SEVERITIES, Finding
from gradwatch.checks.registry import is_event, recurs
from gradwatch.checks.wording import joined_with_and

_ATTEMPTS_NAMED = 5


def rank(finding: Finding) -> int:
    """0 for the gravest."""
    return SEVERITIES.index(finding.severity)


def is_set_up(finding: Finding) -> bool:
    """Whether it is a mistake that the first probe shows: see `learning.set_up`."""
    return "set_up" in finding.evidence


def in_hindsight(finding: Finding, overlapping: Collection[int]) -> Finding:
    """What a restart has replaced is only `info`: if it is still there, the restart shows it."""
    if finding.superseded:
        message = f"{finding.message} A restart has since replaced these steps."
        return replace(finding, severity="info", message=message)
    if finding.attempt in overlapping:
        return replace(finding, message=f"{finding.message} This is attempt {finding.attempt}.")
    return finding


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """A fault that several phases or attempts show is reported once, where it is gravest."""
    kept: dict[Hashable, Finding] = {}
    for finding in findings:
        key = _identity(finding)
        first = kept.setdefault(key, finding)
        if (rank(finding), finding.superseded) < (rank(first), first.superseded):
            kept[key] = finding
        elif finding.severity == first.severity and first is not finding:
            kept[key] = replace(first, last_step=finding.last_step)
    return list(kept.values())


def _identity(finding: Finding) -> Hashable:
    if is_set_up(finding):
        return finding.kind, finding.advice, *finding.layers
    when = (finding.attempt, finding.step) if is_event(finding.kind) else None
    what = [finding.evidence.get(key) for key in ("pattern", "updates", "threshold")]
    return finding.kind, when, *what, finding.stage, finding.tag, *finding.variables[:1]


def without_repeats(findings: Sequence[Finding], overlapping: Collection[int]) -> list[Finding]:
    """What a later attempt met again is reported there, with the attempts that met it before."""
    kept = dict(enumerate(findings))
    earlier: dict[int, set[int]] = {}
    # Backwards, since a cause must stay for as long as one of its consequences does.
    for index, finding in reversed(list(kept.items())):
        replaceable = finding.superseded or finding.attempt in overlapping
        if not (recurs(finding.kind) and replaceable) or finding.attempt is None:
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
