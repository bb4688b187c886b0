"""Replays recorded runs step by step, to score what would have been told while they trained."""

import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gradwatch as gw
from gradwatch.live.follower import Follower
from suite.replaying import replay

_EVERY_STEP = range(100_000)
# Each of the first 40 steps, and then steps that lie 5% apart.
_THINNED = [*range(40), *(round(40 * 1.05**power) for power in range(160))]


def report(is_faulty: Mapping[Path, bool], every_step: bool) -> Iterator[str]:
    """A fault's delay counts from the step at which `diagnose` says that it began."""
    pauses, delays, alarms = _EVERY_STEP if every_step else _THINNED, [], 0
    for folder, faulty in is_faulty.items():
        runs = gw.find_runs(folder)
        run, told = next(((r, t) for r in runs if (t := first_told(r, pauses))), (None, None))
        if run and told and faulty:
            onset = min(f.step for f in (told[1], *gw.diagnose(run)) if f.at_least("warning"))
            delays.append(told[0] - onset)
        elif told:
            alarms += 1
            yield f"  {folder.name}: a live {told[1].kind} at step {told[0]}"
    faults = sum(is_faulty.values())
    yield f"a live warning on {alarms} of {len(is_faulty) - faults} healthy runs"
    median = f", a median {statistics.median(delays):g} steps late" if delays else ""
    yield f"a live warning on {len(delays)} of {faults} faulty runs{median}"


def first_told(run: gw.Run, pauses: Sequence[int]) -> tuple[int, gw.Finding] | None:
    """The step by which the first finding was told, and that finding."""
    with tempfile.TemporaryDirectory() as folder:
        follower = None
        for step in replay(run, Path(folder), pauses):
            follower = follower or Follower(gw.open_run(folder), replay_seconds=0)
            if findings := follower.look():
                return step, findings[0]
    return None
