"""The one list of checks. A check joins it by its decorator, from any file in `checks/`:

    @Check("flat_loss", SoundPhase, follows=("dead",), stands_back_for=("update_ratio",))
    def flat_loss(timeline: SoundPhase) -> Iterator[Finding]:
        if timeline.progress.known and not timeline.progress.fell(MOVED):
            yield timeline.finding("warning", [], step, message, advice, evidence)

`diagnosis` runs the list, and `ordering` reads from it how the kinds relate.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gradwatch.causes.finding import Finding

Given = TypeVar("Given")
Find = Callable[[Given], Iterable[Finding]]


@dataclass(frozen=True)
class Check(Generic[Given]):
    """What a check declares. What it says of its kind holds for every check of that kind."""

    kind: str
    # `WholeRun`, `WholePhase` or `SoundPhase`: see `inputs`.
    given: type[Given]
    # Among checks with the same input, the lowest runs first, and so wins a tie in the findings.
    order: int = 100
    # Those that it also reports, by passing `kind=` to `Timeline.finding`.
    other_kinds: tuple[str, ...] = ()
    # The kinds that it can bring about, and those that can bring it about. Either side may say
    # so. No kind may lead back to itself.
    leads_to: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()
    # Its finding is left out if an earlier check found one of these kinds in the same input, and
    # `when(theirs, own)` holds.
    stands_back_for: tuple[str, ...] = ()
    when: Callable[[Finding, Finding], bool] = lambda theirs, own: theirs.at_least("warning")
    # Each event is a finding. Otherwise it is a state, which is one however many phases show it.
    is_event: bool = False
    # Whether a seeded run that starts again meets it again, at the same step.
    recurs: bool = False
    # Whether training is sound between its `step` and `last_step`, as it is between two spikes.
    is_brief: bool = False

    def __call__(self, find: Find[Given]) -> Find[Given]:
        CHECKS.append((self, find))
        CHECKS.sort(key=lambda entry: entry[0].order)
        KINDS.extend(kind for kind in (self.kind, *self.other_kinds) if kind not in KINDS)
        return find

    def stands_back(self, own: Finding, earlier: Sequence[Finding]) -> bool:
        return any(f.kind in self.stands_back_for and self.when(f, own) for f in earlier)


CHECKS: list[tuple[Check[Any], Find[Any]]] = []
KINDS: list[str] = []


def _checks_of(kind: str) -> list[Check[Any]]:
    return [check for check, _ in CHECKS if kind in (check.kind, *check.other_kinds)]


def is_event(kind: str) -> bool:
    return any(check.is_event for check in _checks_of(kind))


def recurs(kind: str) -> bool:
    return any(check.recurs for check in _checks_of(kind))


def is_brief(kind: str) -> bool:
    return any(check.is_brief for check in _checks_of(kind))


def causes_of(kind: str) -> set[str]:
    """The kinds that can bring this one about."""
    causes = {check.kind for check, _ in CHECKS if kind in check.leads_to}
    return causes.union(*(check.follows for check in _checks_of(kind)))
