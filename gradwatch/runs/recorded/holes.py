"""Steps that training took, and that gradwatch's files lack."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradwatch.events.block import STEP, Outcome, Records, joined
from gradwatch.events.damage import CUT_SHORT
from gradwatch.runs.run import Run, is_whole, snapshot
from gradwatch.runs.storage.files import LogFile

# A kill costs two seconds or so. The pace of training is not steady, so this is generous.
_KILL_SECONDS = 10
_PACE_STEPS = 200


class Hole(NamedTuple):
    first: int
    last: int
    attempt: int
    # The attempt was killed, and the next one went on from a checkpoint a few seconds ahead.
    by_a_kill: bool = False

    @property
    def size(self) -> int:
        return self.last - self.first + 1


class _Written(NamedTuple):
    """What one attempt's file shows of its steps."""

    file: LogFile
    steps: Records  # STEP, in step order
    # Where the block of each step lies.
    offsets: Records
    # The first step that the attempt took, if that is known.
    began: int | None

    def is_damaged(self, start: float, stop: float) -> bool:
        spans = self.file.contents.damage
        return any(start < span.offset < stop and span.cause != CUT_SHORT for span in spans)


def holes(run: Run) -> list[Hole]:
    """In step order. Left out are steps that a later attempt took again, or that damage cost."""
    if not is_whole(run):
        return []
    state = snapshot(run)
    attempts = [_written(file) for file in state.files if file.ours]
    found: list[Hole] = []
    before: _Written | None = None
    for attempt in attempts:
        own = list(_within(attempt, before))
        start = min([hole.first for hole in own] + attempt.steps["step"][:1].tolist(), default=None)
        if start is None:
            continue
        # A file that cannot be read may hold the steps between two others.
        if before and not state.lost:
            found += _between(before, attempt, start)
        found = [h._replace(last=min(h.last, start - 1)) for h in found if h.first < start] + own
        before = attempt
    return found


def _written(file: LogFile) -> _Written:
    blocks = file.contents.blocks
    steps = joined((block.steps for block in blocks), STEP)
    offsets = np.repeat([block.offset for block in blocks], [len(block.steps) for block in blocks])
    if (np.diff(steps["step"]) < 0).any():
        order = np.argsort(steps["step"], kind="stable")
        steps, offsets = steps[order], offsets[order]
    known = (m.first_step for m in file.contents.manifests.values() if m.first_step is not None)
    return _Written(file, steps, offsets, min((max(0, step) for step in known), default=None))


def _within(attempt: _Written, before: _Written | None) -> Iterator[Hole]:
    file, steps, offsets, began = attempt
    numbers = steps["step"]
    has_start = len(steps) and not attempt.is_damaged(-1, offsets[0])
    if has_start and began is not None and began < numbers[0]:
        yield Hole(began, int(numbers[0]) - 1, file.attempt)
    for row in np.flatnonzero(np.diff(numbers) > 1).tolist():
        if not (_was_asked_for(steps, row) or attempt.is_damaged(offsets[row], offsets[row + 1])):
            yield Hole(int(numbers[row]) + 1, int(numbers[row + 1]) - 1, file.attempt)
    if (last := file.unwritten_to) is not None:
        if len(steps):
            began = int(numbers[-1]) + 1
        elif began is None:
            # With nothing written, it can only be taken to have gone on where the last one ended.
            began = min(last, _last_step(before) + 1) if before else 0
        if began <= last:
            yield Hole(began, last, file.attempt)


def _was_asked_for(steps: Records, row: int) -> bool:
    """Whether `initial_step` made the jump after `row`: then the optimizer's counter made none."""
    before, after = steps[row], steps[row + 1]
    stands_still = before["outcome"] == after["outcome"] == Outcome.SKIPPED
    if stands_still or after["batch"] > 0 or not (after["iterations"] or steps["iterations"].any()):
        return False
    if after["iterations"] >= before["iterations"]:
        return bool(after["iterations"] <= before["iterations"] + 1)
    # A new optimizer took its first step. The old one's last are missing if its epoch is short.
    cut_off = steps["batch"][: row + 1].max() > before["batch"]
    return bool(after["iterations"] <= 1 and not cut_off)


def _between(before: _Written, after: _Written, start: int) -> Sequence[Hole]:
    """The steps that led to a checkpoint, but never reached the file."""
    first = _last_step(before) + 1
    if first >= start or not (len(before.steps) and len(after.steps)):
        return []
    old, new = before.steps[-1], after.steps[0]
    damaged = before.is_damaged(before.offsets[-1], math.inf)
    # After `initial_step`, the counter has gone no further than the steps that are known of.
    known = int(new["step"]) - int(old["step"]) - (start - first)
    counted = int(new["iterations"]) - int(old["iterations"])
    if counted <= known or damaged or after.is_damaged(-1, after.offsets[0]):
        return []
    recent = before.steps[-_PACE_STEPS:]
    pace = (old["wall_time"] - recent["wall_time"][0]) / max(1, old["step"] - recent["step"][0])
    # One slow step may take longer than that.
    brief = start - first <= 1 or bool((start - first) * pace <= _KILL_SECONDS)
    if brief and any(span.offset > before.offsets[-1] for span in before.file.contents.damage):
        return []
    return [Hole(first, start - 1, before.file.attempt, brief)]


def _last_step(attempt: _Written) -> int:
    return int(max([*attempt.steps["step"][-1:].tolist(), attempt.file.unwritten_to or 0]))
