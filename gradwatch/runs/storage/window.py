"""The first and the latest of what a file holds: all that is kept of a run that is followed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradwatch.events.block import Records, joined
from gradwatch.events.records.reader import BlockEntry, Contents

# The first steps show the set-up, and the level that the loss started from.
_FIRST_STEPS = 64
# The latest are fewer where they are slow to read: with many variables, or in many small blocks.
_LEAST_STEPS, _MOST_STEPS = 256, 2000
_MOST_VALUES, _MOST_BLOCKS = 200_000, 100
_PROBES_BEFORE = 4


def windowed(contents: Contents) -> Contents:
    cut = len(contents.blocks) - _latest(contents.blocks)
    first, latest = list(_first_of_each_phase(contents, cut)), contents.blocks[cut:]
    since = latest[0].steps["step"][0] if latest else 0
    early = {step for block in first for step in block.steps["step"].tolist()}
    recent = sum(probe.step < since for probe in contents.probes) - _PROBES_BEFORE
    return replace(
        contents,
        is_whole=contents.is_whole and len(first) == cut,
        blocks=first + latest,
        probes=[p for i, p in enumerate(contents.probes) if i >= recent or p.step in early],
        scalars=_ends_of_each_tag(contents.scalars),
        histograms=_ends_of_each_tag(contents.histograms),
    )


def _first_of_each_phase(contents: Contents, stop: int) -> Iterator[BlockEntry]:
    steps: Counter[int | None] = Counter()
    for block in contents.blocks[:stop]:
        manifest = contents.manifests.get(block.key)
        if steps[phase := manifest.phase if manifest else None] < _FIRST_STEPS:
            steps[phase] += len(block.steps)
            yield block


def _latest(blocks: Sequence[BlockEntry]) -> int:
    """How many blocks, from the last, hold enough steps."""
    steps = values = 0
    for count, block in enumerate(reversed(blocks), 1):
        steps += len(block.steps)
        values += len(block.steps) * block.key.variables
        is_costly = values >= _MOST_VALUES or count >= _MOST_BLOCKS
        if steps >= (_LEAST_STEPS if is_costly else _MOST_STEPS):
            return count
    return len(blocks)


def _ends_of_each_tag(batches: list[Records]) -> list[Records]:
    if not batches:
        return []
    points = joined(batches, batches[0].dtype)
    order, counts = np.argsort(points["tag"], kind="stable"), np.bincount(points["tag"])
    place = np.empty(len(points), np.int64)
    place[order] = np.arange(len(points)) - np.repeat(counts.cumsum() - counts, counts)
    latest = np.clip(_MOST_VALUES // 4 // len(counts), _LEAST_STEPS, _MOST_STEPS)
    return [points[(place < _FIRST_STEPS) | (place >= counts[points["tag"]] - latest)]]
