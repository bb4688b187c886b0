"""Puts findings in order: one for each cause, worst first, and consequences after their cause."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from gradwatch.checks.finding import SEVERITIES, Finding, Kind

# What each kind can bring about. Nothing here may lead back to itself.
LEADS_TO: dict[Kind, tuple[Kind, ...]] = {
    "update_ratio": ("exploding", "spike", "dead", "vanishing", "always_clipped", "non_finite"),
    "exploding": ("dead", "vanishing", "always_clipped", "loss_scale", "non_finite"),
    "spike": ("dead", "vanishing", "non_finite"),
    "non_finite": ("loss_scale",),
}
# A consequence begins no later than this many steps after its cause ends.
REACH = 20
# These are events. The other kinds are states, which a later phase may carry on.
_EVENTS = ("spike", "non_finite", "chain_changed")


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    distinct = sorted(_merged(findings), key=lambda f: (f.step, _depth(f.kind)))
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
    return sorted((finding for members in families for finding in members), key=_rank)


def _following(effect: Finding, cause: Finding) -> Finding:
    advice = f"Cure the {cause.kind} finding first: this probably follows from it. {effect.advice}"
    return replace(effect, follows=cause.kind, advice=advice)


def _rank(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def _depth(kind: Kind) -> int:
    """The length of the longest line of causes that leads to `kind`."""
    return max((_depth(cause) + 1 for cause, led in LEADS_TO.items() if kind in led), default=0)


def _cause(effect: Finding, findings: list[Finding]) -> int | None:
    """The index of the nearest finding that can have brought `effect` about."""
    candidates = [
        index
        for index, cause in enumerate(findings)
        if effect.kind in LEADS_TO.get(cause.kind, ())
        and cause.at_least("warning")
        and cause.attempt == effect.attempt
        and cause.step <= effect.step <= _end(cause) + REACH
    ]
    return candidates[-1] if candidates else None


def _end(finding: Finding) -> int:
    # Between two spikes, training is sound.
    if finding.kind == "spike" or finding.last_step is None:
        return finding.step
    return finding.last_step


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
    when = (finding.attempt, finding.step) if finding.kind in _EVENTS else None
    what = [finding.evidence.get(key) for key in ("pattern", "updates")]
    return finding.kind, when, *what, finding.stage, finding.tag, *finding.variables[:1]
