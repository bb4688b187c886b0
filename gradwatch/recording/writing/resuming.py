"""Where a run goes on: at which step, in which phase, and in which attempt."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradwatch.events.block import Records
from gradwatch.events.records.history import History
from gradwatch.recording.writing.attempts import ATTEMPTS, Attempt, Trainee


@dataclass(frozen=True)
class Start:
    attempt: Attempt
    step: int
    warning: str | None = None


def locate(
    trainee: Trainee, initial_step: int | None, history_of: Callable[[Path], History]
) -> Start:
    own = ATTEMPTS.get(trainee.folder)
    if own and (step := own.step_for(trainee)) is not None:
        if initial_step is None:
            return Start(own, step)
        if initial_step >= own.next_step:
            return Start(own, initial_step)
    return _new_attempt(trainee, initial_step, history_of(trainee.folder))


def _new_attempt(trainee: Trainee, initial_step: int | None, history: History) -> Start:
    folder, manifest = trainee.folder, history.manifest
    if manifest is None or not len(history.steps):
        step = trainee.iterations if initial_step is None else initial_step
        return Start(Attempt(folder, step), step)
    recorded = {variable.name for variable in manifest.variables}
    steps = _current(history.steps)
    phases = np.split(steps, np.flatnonzero(np.diff(steps["iterations"]) < 0) + 1)
    # A checkpoint of other variables than the last phase's is from an earlier one.
    earlier = len(phases) > 1 and bool(trainee.names) and trainee.names != recorded
    if trainee.iterations:
        step, phase = _step_of(phases[-2 if earlier else -1], trainee), manifest.phase - earlier
    else:
        step, phase = _after_epoch(steps, trainee.epoch - 1), manifest.phase + 1
    step = step if initial_step is None else initial_step
    if step:
        return Start(Attempt(folder, step, max(phase, 0), None if earlier else manifest), step)
    warning = (
        f"{str(folder)!r} already holds a run, and this one starts at step 0, so it supersedes all "
        "of that. Use a new folder for a new run, or pass numbered=True to give each trial, fold "
        "or seed its own. To go on, restore the optimizer too, or pass initial_step."
    )
    return Start(Attempt(folder, 0), 0, warning)


def _current(steps: Records) -> Records:
    """Without the steps that a later attempt superseded."""
    least_later = np.minimum.accumulate(steps["step"][::-1])[::-1]
    current: Records = steps[np.append(steps["step"][:-1] < least_later[1:], True)]
    return current


def _step_of(steps: Records, trainee: Trainee) -> int:
    """The step that follows a checkpoint with this counter.

    Skipped and accumulated calls leave the counter alone, so several steps may fit. The epoch
    can tell them apart. Otherwise it is the last, which hides no step that the checkpoint holds.
    """
    fitting = steps[steps["iterations"] == trainee.iterations][1:]
    opening = fitting[(fitting["epoch"] == trainee.epoch) & (fitting["batch"] == 0)]
    if len(opening):
        return int(opening["step"][-1])
    before = steps[steps["iterations"] <= trainee.iterations]
    nearest = before[-1] if len(before) else steps[0]
    return max(0, int(nearest["step"] + 1 + trainee.iterations - nearest["iterations"]))


def _after_epoch(steps: Records, epoch: int) -> int:
    """With only the weights restored, `initial_epoch` is all there is to go by."""
    within = steps["step"][steps["epoch"] == epoch]
    return int(within[-1]) + 1 if epoch >= 0 and len(within) else 0
