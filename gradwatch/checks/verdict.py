"""A run's findings summed up in a line of plain text."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.causes import origins
from gradwatch.causes.finding import SEVERITIES, Finding
from gradwatch.checks.merging import is_set_up
from gradwatch.checks.wording import counted, opening, since
from gradwatch.runs.outline import Outline

# Any other kind is spelled out: "damaged_file" becomes "Damaged file".
_KIND_NAMES = {
    "non_finite": "NaN or Inf",
    "spike": "Gradient spike",
    "exploding": "Exploding gradients",
    "vanishing": "Vanishing gradients",
    "dead": "Dead gradient",
    "update_ratio": "Updates of the wrong size",
    "scale_cancelled": "Scale cancelled by the optimizer",
    "unmatched_pattern": "Pattern matches nothing",
    "loss_scale": "Loss scale in trouble",
    "clip_exceeded": "Clip does not hold",
    "overlapping_writers": "Several writers at once",
    "loss_mismatch": "Head, loss and targets do not fit",
    "data_scale": "Data off scale",
    "saturated": "Saturated units",
    "loss_spike": "Loss out of control",
}
_TIMELESS = ("unmatched_pattern", "shadowed_pattern", "damaged_file", "overlapping_writers")


class Verdict(NamedTuple):
    # A severity, or "ok".
    level: str
    answer: str
    remark: str

    @property
    def word(self) -> str:
        """For a table of runs."""
        return "unchecked" if self.level == "info" else self.level


def verdict_of(findings: Sequence[Finding], outline: Outline) -> Verdict:
    """It claims no more than the data can show."""
    counts = Counter(finding.severity for finding in findings)
    nouns = {"error": "error", "warning": "warning", "info": "note"}
    tally = ", ".join(counted(counts[level], nouns[level]) for level in SEVERITIES if counts[level])
    tally += "." * bool(tally)
    if findings and (worst := findings[0]).at_least("warning"):
        when = onset(worst, ", ", outline.steps.start)
        return Verdict(worst.severity, kind_name(worst.kind) + _place(worst) + when, tally)
    if not (outline.steps and (outline.variables or outline.global_norm_tags)):
        return Verdict("info", "No gradients to check", tally)
    what = "Every recorded gradient" if outline.ours else "What this log holds of the gradients"
    return Verdict("ok", "No problems found", f"{what} was checked. {tally}".strip())


def kind_name(kind: str) -> str:
    return _KIND_NAMES.get(kind) or opening(kind.replace("_", " "))


def onset(found: Finding, lead: str, start: int | None = None) -> str:
    """`lead` and when it began, unless it has no step or has been so from the `start`."""
    when = str(found.evidence.get("when", f"at step {found.step:,}"))
    if found.kind in ("non_finite", "spike", "chain_changed"):
        return lead + when
    if found.kind in _TIMELESS or found.step == start:
        return ""
    return lead + (when if found.last_step == found.step else since(when))


def _place(found: Finding) -> str:
    """A replay knows better than the gradients, which blame the head for any forward NaN."""
    if (origin := found.origin) and origin.where != "unknown":
        return _inside(origins.part(origin))
    is_of_layers = is_set_up(found) or not found.stat
    names = found.layers if is_of_layers else found.variables
    return _inside(names[0]) if names else ""


def _inside(name: str) -> str:
    """The layers of PyTorch's `Sequential` have only numbers for names."""
    return f" in {'layer ' * name.replace('.', '').isdigit()}{name}"
