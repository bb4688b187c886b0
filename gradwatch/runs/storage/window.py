"""The first and the latest of what a file holds: all that is kept of a run that is followed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradwatch.events.block import Records, joined
from gradwatch.events.records.reader import BlockEntry, Contents

# The first steps show the set-up, and the level that the loss started from.
_FIRST_STEPS = 64
# The latest are fewer where they are slow to read: with many variables, or in many small blocks.
_LEAST_STEPS, _MOST_STEPS = 200, 2000
_MOST_VALUES, _MOST_BLOCKS = 200_000, 100
_LATEST_DOCUMENTS = 4


def windowed(contents: Contents) -> Contents:
    blocks = contents.blocks
    first = _reaching(blocks, _FIRST_STEPS, _FIRST_STEPS)
    latest = _reaching(blocks[::-1], _LEAST_STEPS, _MOST_STEPS)
    kept = blocks[:first] + blocks[max(first, len(blocks) - latest) :]
    # A phase that begins in the window is judged by its first probe, and so is the file's first.
    since = blocks[-latest].steps["step"][0] if blocks else 0
    older = sum(probe.step < since for probe in contents.probes)
    return replace(
        contents,
        is_whole=contents.is_whole and len(kept) == len(blocks),
        blocks=kept,
        probes=contents.probes[:1] + contents.probes[max(1, older - _LATEST_DOCUMENTS) :],
        scalars=_ends_of_each_tag(contents.scalars),
        histograms=_ends_of_each_tag(contents.histograms),
    )


def _reaching(blocks: Sequence[BlockEntry], least: int, most: int) -> int:
    """How many of `blocks`, from the first, hold enough steps."""
    steps = values = 0
    for count, block in enumerate(blocks, 1):
        steps += len(block.steps)
        values += len(block.steps) * block.key.variables
        if steps >= most or (steps >= least and (values >= _MOST_VALUES or count >= _MOST_BLOCKS)):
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
