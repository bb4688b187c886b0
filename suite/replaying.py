"""Writes a recorded run again, a few steps at a time, as if it were still training."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gradwatch import Run
from gradwatch.events.block import GRADIENT_DETAIL, WEIGHT_DETAIL, Block, Records
from gradwatch.events.inspections import Inspection, Probe
from gradwatch.events.manifest import Manifest, decode_document
from gradwatch.events.records.reader import BlockEntry, block_in
from gradwatch.events.records.writer import EventWriter
from gradwatch.events.tags import repeats_blocks
from gradwatch.runs.run import snapshot
from gradwatch.runs.storage.files import LogFile


def replay(run: Run, folder: Path, pauses: Sequence[int]) -> Iterator[int]:
    """Yields each step of `pauses`, when it is the last that `folder` holds."""
    for file in snapshot(run).files:
        writer, contents, written = EventWriter(folder), file.contents, -1
        current = None
        for entry in contents.blocks:
            if (manifest := contents.manifests[entry.key]) is not current:
                writer.add_manifest(current := manifest)
            block = _unpacked(file, entry, manifest)
            cuts = np.flatnonzero(np.isin(entry.steps["step"], pauses)) + 1
            for start, stop in itertools.pairwise(sorted({0, *cuts.tolist(), len(entry.steps)})):
                writer.add_block(block.part(start, stop))
                step = int(entry.steps["step"][stop - 1])
                _add_documents(writer, file, range(written + 1, step + 1))
                writer.flush()
                if (written := step) in pauses:
                    yield step
        _add_documents(writer, file, range(written + 1, 1 << 62))
        writer.flush()


def _unpacked(file: LogFile, entry: BlockEntry, manifest: Manifest) -> Block:
    packed = block_in(file.fetch(entry.offset, entry.size), entry)

    def details(position: int, dtype: np.dtype[np.generic]) -> Records:
        table = np.zeros((entry.steps["detail"].sum(), entry.key.variables), dtype)
        for name, values in packed.details(position, dtype.names or ()).items():
            table[name] = values
        return table

    gradients = {tap.position: details(tap.position, GRADIENT_DETAIL) for tap in manifest.taps}
    weights = details(0, WEIGHT_DETAIL)
    return Block(manifest.id, entry.steps, list(packed.norms()), gradients, weights)


def _add_documents(writer: EventWriter, file: LogFile, steps: range) -> None:
    contents = file.contents
    probes = (decode_document(p.data, Probe) for p in contents.probes if p.step in steps)
    documents: list[Inspection] = [*probes, *contents.replays, *contents.cuts]
    for document in documents:
        if document.step in steps:
            writer.add_inspection(document)
    for audit in (audit for audit in contents.audits if audit.step in steps):
        writer.add_audit(audit)
    for points in contents.scalars:
        for point in points[(points["step"] >= steps.start) & (points["step"] < steps.stop)]:
            if not repeats_blocks(tag := contents.tags[point["tag"]]):
                writer.add_scalars(point["step"], point["wall_time"], {tag: point["value"]})
