"""Faults in the record, and not in training: missing steps, several writers and damaged bytes."""

from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.checks.inputs import WholeRun
from gradwatch.checks.registry import Check
from gradwatch.checks.wording import counted, joined_with_and
from gradwatch.events.damage import CUT_SHORT, UNREADABLE
from gradwatch.runs.recorded.holes import holes

_NAMED = 4


@Check("missing_steps", WholeRun, order=40)
def missing_steps(whole: WholeRun) -> Iterator[Finding]:
    if not (found := holes(whole.run)):
        return
    missing = sum(hole.size for hole in found)
    # The tables may show an earlier attempt's steps where a restart's first ones are missing.
    steps = whole.run.steps()["step"].to_numpy()
    inside = np.searchsorted(steps, [[hole.first, hole.last + 1] for hole in found])
    total = missing + len(steps) - int(np.diff(inside).sum())
    grave = [hole for hole in found if not hole.by_a_kill]
    which = [f"{h.first:,}" + f" to {h.last:,}" * (h.size > 1) for h in found]
    yield Finding(
        "missing_steps",
        "warning" if grave else "info",
        [],
        found[0].first,
        f"{missing:,} of {counted(total, 'step')} {'is' if missing == 1 else 'are'} missing, and "
        f"went unchecked: {joined_with_and(which, _NAMED)}.",
        "Training warned of the cause. If the disk was full, make room. In a custom loop, call "
        "watcher.step() more often, and take every step while gradwatch is attached."
        if grave
        else "Training was killed before it could write them, and resumed from a later checkpoint.",
        {"missing_steps": missing, "steps": total, "places": len(found)},
        last_step=found[-1].last,
        attempt=found[0].attempt,
    )


@Check("overlapping_writers", WholeRun, order=50)
def overlapping_writers(whole: WholeRun) -> Iterator[Finding]:
    if not (attempts := sorted(whole.outline.overlapping)):
        return
    named = joined_with_and([*map(str, attempts)], _NAMED)
    yield Finding(
        "overlapping_writers",
        "warning",
        [],
        min(overlap.step for overlap in whole.outline.overlaps),
        f"Attempts {named} wrote the same steps to this folder at the same "
        "time, so they are no restarts. Each was checked, but tables and charts take the last one "
        "for the run, and call the others superseded.",
        "Give each process its own folder, or let only rank 0 write. To read one of these alone, "
        f"use open_run(path, attempt={attempts[0]}).",
        {"writers": len(attempts)},
    )


# Last of all, because some damage shows only when a block is read.
@Check("damaged_file", WholeRun, order=1000)
def damaged_file(whole: WholeRun) -> Iterator[Finding]:
    if not (damage := whole.run.damage):
        return
    # A file that is still being written ends inside a record too.
    corrupt = [span for span in damage if span.cause != CUT_SHORT]
    lead, lost = (corrupt or damage)[0], sum(span.bytes for span in damage)
    steps = whole.outline.steps or range(1)
    places = f" in {len(damage):,} places" if len(damage) > 1 else ""
    advice = "The writer is still at work, or was killed. Only that last record is missing."
    if lead.cause.startswith(UNREADABLE):
        advice = "Those steps went unchecked. Try again, or check the file's permissions."
    elif corrupt:
        advice = (
            "All else was read, but those steps went unchecked. If this is a copy, copy it again."
        )
    yield Finding(
        "damaged_file",
        "warning" if corrupt else "info",
        [],
        steps[0] if corrupt else steps[-1],
        f"{counted(lost, 'byte')}{places} could not be read. At byte "
        f"{lead.offset:,} of {PurePath(lead.file).name!r}: {lead.cause}.",
        advice,
        {"bytes": lost, "places": len(damage), "file": lead.file, "offset": lead.offset},
    )
