"""A mistake in the set-up."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Mistake:
    # The kind of the finding that it becomes.
    kind: str
    # Most to blame first.
    layers: list[str]
    message: str
    advice: str
    # If not, some models train well all the same, and it counts only once this one does not.
    is_proven: bool = False
    evidence: dict[str, float] = field(default_factory=dict)
