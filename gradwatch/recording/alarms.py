"""What the host does about non-finite steps: say so, audit the weights, and raise for a check."""

import contextlib
import shlex
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradwatch.causes import origins
from gradwatch.chain.problems import NonFiniteGradientError, listing, tell
from gradwatch.events.block import STEP, Outcome, Records, joined
from gradwatch.events.inspections import Origin
from gradwatch.events.manifest import Audit
from gradwatch.recording.backend import LEAST_SCALE, Backend
from gradwatch.recording.failures import Failure, bad_update
from gradwatch.recording.writing.blocks import Steps

# A lasting NaN must not cost a pass over the weights on every drain.
_SECONDS_BETWEEN_AUDITS = 30


class Alarms:
    def __init__(self, backend: Backend, verbose: bool) -> None:
        self._backend = backend
        self._verbose = verbose
        self._first: Failure | None = None
        # With replay, a failure is told only once that has had its turn.
        self.awaits_replay = self.has_told = False
        # The first step of the earliest run of failures that is not yet explained.
        self.pending: Failure | None = None
        self.is_sound = True
        self._origins: dict[int, Origin] = {}
        # The last two steps, for `bad_update`.
        self._latest: Records = np.empty(0, STEP)
        # By a check's stage: the first of its failures in a row.
        self._streaks: dict[int, Failure] = {}
        self._tripped: tuple[Failure, int] | None = None
        # What the device itself says, since the row that tripped a check can be lost.
        self.held = False
        self._unaudited = False
        self._next_audit = 0.0
        self._audit: Audit | None = None

    def inspect(self, steps: Steps) -> None:
        facts = steps.facts
        finite = np.logical_and.reduce([np.isfinite(n).all(axis=1) for n in steps.block.norms])
        self._unaudited |= not finite.all()
        # Overflow is how a loss scaler finds its scale.
        failures = np.flatnonzero(~finite & (facts["outcome"] != Outcome.OVERFLOW))
        if len(failures) and self._first is None:
            self._first = Failure.at(steps, int(failures[0]))
            if not self.awaits_replay:
                self.explain(self._first, None)
        if self.awaits_replay:
            self._note_beginning(steps, finite)
        # A skipped spike names its stage too, but has no streak.
        for row in np.flatnonzero((facts["check"] >= 0) & (facts["streak"] > 0)).tolist():
            check = int(facts["check"][row])
            if facts["streak"][row] == 1 or check not in self._streaks:
                self._streaks[check] = Failure.at(steps, row)
            if facts["tripped"][row] and self._tripped is None:
                self._tripped = self._streaks[check], int(facts["streak"][row])

    def _note_beginning(self, steps: Steps, finite: Records) -> None:
        """This must agree with the backend on which step to keep."""
        rows = steps.block.steps
        routine = (rows["outcome"] == Outcome.OVERFLOW) & ~(rows["loss_scale"] <= LEAST_SCALE)
        failed = (~finite & ~routine) | (rows["has_loss"] & ~np.isfinite(rows["loss"]))
        beginnings = np.flatnonzero(failed & ~np.append(not self.is_sound, failed[:-1]))
        if len(beginnings) and self.pending is None:
            row = int(beginnings[0])
            before = joined([self._latest, rows[:row]], STEP)[-2:]
            self.pending = replace(Failure.at(steps, row), bad_update=bad_update(before, steps))
        self.is_sound, self._latest = not failed[-1], joined([self._latest, rows[-2:]], STEP)[-2:]

    def take_pending(self) -> Failure | None:
        failure, self.pending = self.pending, None
        return failure

    def explain(self, failure: Failure, origin: Origin | None, *, quietly: bool = False) -> None:
        """Print one line, for the first failure only."""
        known = origin is not None and origin.where != "unknown"
        if origin:
            self._origins[failure.step] = origin
        if self._verbose and not (self.has_told or quietly) and (known or failure.variables):
            sentences = [origins.sentence(origin, failure.step)] if origin and known else []
            if failure.variables:
                sentences.append(f"{'Non' if known else 'non'}-finite gradient {failure}.")
            tell(f"gradwatch: {' '.join(sentences)}")
            self._first = self._first or failure
        self.has_told |= quietly or known or bool(failure.variables)

    @property
    def tripped(self) -> bool:
        return self.held or self._tripped is not None

    def take_error(self, folder: Path) -> NonFiniteGradientError | None:
        """That of a check which holds the updates. They are then let through again."""
        if not self.tripped:
            return None
        tripped, self._tripped, self.held = self._tripped, None, False
        self._streaks.clear()
        self._backend.release()
        if tripped is None:
            return NonFiniteGradientError(
                "CheckGradient met NaN or Inf on a step that could not be recorded, and has held "
                "every update since. It reached no trainable weight or optimizer state."
            )
        failure, count = tripped
        what = "met NaN or Inf" if count == 1 else f"skipped {count} steps in a row, the first"
        origin = self._origins.get(failure.step)
        sentences = [
            f"{origins.sentence(origin, failure.step)} {origin.advice}".strip() if origin else None,
            f"CheckGradient {what} {failure}. It reached no trainable weight or optimizer state.",
            self._damage(),
            f"To see how it began, run: {_command(folder)}",
        ]
        message = " ".join(filter(None, sentences))
        return NonFiniteGradientError(
            message, failure.step, failure.variables, failure.epoch, failure.batch, origin
        )

    def audit(self, step: int, *, urgent: bool) -> tuple[Audit | None, str | None]:
        """An audit if one is owed, and a warning if it finds damage that would stay hidden."""
        urgent = urgent or self.tripped
        if not self._unaudited or (not urgent and time.monotonic() < self._next_audit):
            return None, None
        self._unaudited, self._next_audit = False, time.monotonic() + _SECONDS_BETWEEN_AUDITS
        known = self._audit is not None and self._audit.non_trainable
        self._audit = audit = self._backend.audit(step)
        hidden = not (known or audit.trainable or self.tripped)
        return audit, self._damage() if hidden else None

    def _damage(self) -> str | None:
        if self._audit is None or not self._audit.non_trainable:
            return None
        return (
            f"A non-finite step left NaN or Inf in {listing(self._audit.non_trainable, 6)}, which "
            "the forward pass updates even when the optimizer skips. Validation and prediction "
            "will be wrong until you restore them from a checkpoint."
        )

    def farewell(self, folder: Path) -> None:
        if self._first:
            self.explain(self._first, None)
        if self._verbose and self._first:
            tell(f"gradwatch: to see how the NaN began, run: {_command(folder)}")


def _command(folder: Path) -> str:
    with contextlib.suppress(OSError, ValueError):  # the working folder is gone, or elsewhere
        folder = folder.relative_to(Path.cwd())
    return f"gradwatch serve {shlex.quote(str(folder))}"
