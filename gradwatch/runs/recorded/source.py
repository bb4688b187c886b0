"""The `Source` of a run that gradwatch recorded: its manifests give the outline."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from gradwatch.chain.dialects import dialect_of
from gradwatch.events.block import STEP, Records, joined
from gradwatch.events.manifest import Manifest
from gradwatch.events.records.reader import BlockEntry
from gradwatch.events.stats import STATS
from gradwatch.runs.outline import APPLIED, RAW, Outline, Phase, Restart, Variable
from gradwatch.runs.recorded.blocks import BlockStretch
from gradwatch.runs.source import Source, steps_table
from gradwatch.runs.storage.files import LogFile
from gradwatch.runs.storage.restarts import overlaps_in, true_restarts
from gradwatch.runs.storage.series import ages

# About how many values a stretch holds: few enough to stay in the processor's cache.
_STRETCH_CELLS = 1 << 17
_STRETCH_BYTES = 8 << 20


class Recorded(Source):
    stretches: list[BlockStretch]

    def __init__(self, files: Sequence[LogFile]) -> None:
        blocks = [[b for b in f.contents.blocks if b.key in f.contents.manifests] for f in files]
        numbers = [joined((block.steps["step"] for block in found), np.int64) for found in blocks]
        self.stretches = [
            stretch
            for file, found, age in zip(files, blocks, ages(numbers), strict=True)
            for stretch in _stretches(file, found, age > 0)
        ]
        manifests = [manifest for file in files for manifest in file.contents.manifests.values()]
        taps = dict.fromkeys(tap.name for manifest in manifests for tap in manifest.taps)
        written = {file: steps for file, steps in zip(files, numbers, strict=True) if len(steps)}
        starts = [Restart(int(steps[0]), file.attempt) for file, steps in written.items()]
        overlaps = overlaps_in(
            {f: {"": range(n.min(), int(n.max()) + 1)} for f, n in written.items()}
        )
        self.outline = Outline(
            ours=True,
            variables=_merge_variables(manifests),
            taps=tuple(sorted(taps, key=lambda name: (name != RAW, name == APPLIED))),
            stats=tuple(STATS),
            estimated_updates=frozenset(
                v.name for manifest in manifests for v in manifest.variables if v.estimated_update
            ),
            phases=tuple(_phases(self.stretches)),
            restarts=true_restarts(starts[1:], overlaps),
            overlaps=overlaps,
            audits={f.attempt: tuple(f.contents.audits) for f in files if f.contents.audits},
            replays={f.attempt: tuple(f.contents.replays) for f in files if f.contents.replays},
            cuts={f.attempt: tuple(f.contents.cuts) for f in files if f.contents.cuts},
            notices=() if self.stretches else ("This run has no readable steps yet.",),
            dialect=dialect_of(manifests[-1].versions if manifests else ()),
        )

    def steps(self) -> pd.DataFrame:
        stretches, lengths = self.stretches, [len(stretch.steps) for stretch in self.stretches]
        return steps_table(
            joined((entry.steps for stretch in stretches for entry in stretch.entries), STEP),
            np.repeat(np.array([stretch.phase for stretch in stretches], np.int64), lengths),
            np.repeat(np.array([stretch.attempt for stretch in stretches], np.int64), lengths),
            joined((stretch.superseded for stretch in stretches), bool),
        )


def _stretches(
    file: LogFile, blocks: Sequence[BlockEntry], superseded: Records
) -> Iterator[BlockStretch]:
    row = 0
    for key, alike in itertools.groupby(blocks, lambda block: block.key):
        manifest = file.contents.manifests[key]
        names = tuple(variable.name for variable in manifest.variables)
        sizes = np.array([max(1, variable.size) for variable in manifest.variables], np.float64)
        for entries in _gather(alike):
            steps = joined((entry.steps for entry in entries), STEP)
            yield BlockStretch(
                key=(file.serial, entries[0].offset, entries[-1].offset),
                attempt=file.attempt,
                phase=manifest.phase,
                variables=names,
                steps=steps["step"].copy(),
                superseded=superseded[row : row + len(steps)],
                detail=steps["detail"] != 0,
                file=file,
                manifest=manifest,
                sizes=sizes,
                entries=entries,
            )
            row += len(steps)


def _gather(blocks: Iterable[BlockEntry]) -> Iterator[list[BlockEntry]]:
    """Slow training writes many small blocks, and to read them one by one would be slow too."""
    group: list[BlockEntry] = []
    cells = 0
    for block in blocks:
        if group and (cells >= _STRETCH_CELLS or block.offset - group[0].offset > _STRETCH_BYTES):
            yield group
            group, cells = [], 0
        group.append(block)
        cells += len(block.steps) * block.key.variables
    yield group


def _phases(stretches: Sequence[BlockStretch]) -> Iterator[Phase]:
    groups: dict[tuple[int, int], list[BlockStretch]] = {}
    for stretch in stretches:
        groups.setdefault((stretch.attempt, stretch.phase), []).append(stretch)
    for (attempt, phase), group in groups.items():
        manifests = [m for m in group[0].file.contents.manifests.values() if m.phase == phase]
        newest = manifests[-1]
        yield Phase(
            attempt,
            phase,
            first_step=min(int(stretch.steps.min()) for stretch in group),
            last_step=max(int(stretch.steps.max()) for stretch in group),
            superseded=all(stretch.superseded.all() for stretch in group),
            variables=_merge_variables(manifests),
            chain=newest.chain,
            taps=newest.taps,
            optimizer=newest.optimizer,
            versions=newest.versions,
        )


def _merge_variables(manifests: Sequence[Manifest]) -> tuple[Variable, ...]:
    """All the variables, in forward order.

    The longest list sets the order. A variable that it lacks goes before the next one that it
    shares with its own list, or else last.
    """
    newest = {v.name: v for manifest in manifests for v in manifest.variables}
    lists = dict.fromkeys(tuple(v.name for v in manifest.variables) for manifest in manifests)
    order: list[str] = []
    for names in sorted(lists, key=len, reverse=True):
        known = set(order)
        before: dict[str, list[str]] = {}
        waiting: list[str] = []
        for name in names:
            if name in known:
                before[name], waiting = waiting, []
            else:
                waiting.append(name)
        order = [name for old in order for name in (*before.get(old, ()), old)] + waiting
    return tuple(
        Variable(v.name, v.shape, v.size, v.dtype, v.sparse) for v in map(newest.__getitem__, order)
    )
