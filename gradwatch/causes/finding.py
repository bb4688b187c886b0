"""`Finding`. It is here, and not in `checks`, since training must not import what reads runs."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from gradwatch.events.inspections import Origin

Severity = Literal["error", "warning", "info"]
# Worst first.
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
Evidence = dict[str, int | float | str]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, or worth knowing about it.

    `message`, `advice` and `evidence` are for people, and may change between releases. The fields
    after them say where to look, and are None where they are unknown or do not apply.
    """

    kind: str
    severity: Severity
    # Most to blame first.
    variables: list[str]
    # Where it began.
    step: int
    message: str
    advice: str
    evidence: Evidence = field(default_factory=dict)

    last_step: int | None = None
    # Those of `step`. Both count from 0.
    epoch: int | None = None
    batch: int | None = None
    attempt: int | None = None
    phase: int | None = None
    # Whether a restart replaced the steps, so that tables show them only with `superseded=True`.
    superseded: bool = False
    # The stat and the tap of `Run.stats` that show it, or else the tag of `Run.scalars`.
    stat: str | None = None
    tap: str | None = None
    tag: str | None = None
    # The `stage` of `Run.rules` that it is about.
    stage: int | None = None
    # The kind of the finding that probably brought this one about, and comes before it.
    follows: str | None = None
    # Most to blame first. They need have no weights.
    layers: list[str] = field(default_factory=list)
    # Where a NaN was born, or the path to the loss was cut, if a replay has looked.
    origin: Origin | None = None

    def __setstate__(self, state: dict[str, object]) -> None:
        """Older pickles have no `layers`."""
        vars(self).update({"layers": []} | state)

    def at_least(self, severity: Severity) -> bool:
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(severity)
