"""Writes one attempt's event file, for `recording`."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tensorboard.compat.proto import event_pb2, types_pb2

from gradwatch.events import tags
from gradwatch.events.block import Block
from gradwatch.events.inspections import Inspection
from gradwatch.events.manifest import Audit, Manifest, encode_document
from gradwatch.events.packing import pack_block
from gradwatch.events.records.framing import frame
from gradwatch.events.records.names import names_after, own_files, shortfall_name
from gradwatch.events.records.scalars import Series, scalar_event, scalar_events

# These bound what one bad byte can cost, and what a reader holds at once.
_CELLS_PER_BLOCK = 1 << 16
_STEPS_PER_BLOCK = 256
_MANIFEST_INTERVAL = 1 << 20


@dataclass(frozen=True)
class Histogram:
    """Signed values as stock TensorBoard draws them. `counts` lie evenly from `low` to `high`."""

    low: float
    high: float
    size: int
    total: float
    sum_squares: float
    counts: Sequence[float]


class EventWriter:
    """Gathers records until `flush` appends them. One thread at a time may use it.

    The file is new, and is open only while flushing, so a writer that is dropped leaks nothing.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = _create_file(folder)
        self._before = next((p for p in reversed(own_files(folder)) if p != self.path), None)
        self._size_before = _size(self._before)
        # The last step among the pending records, and the file that tells of one not written.
        self._last_step: int | None = None
        self._shortfall: Path | None = None
        self._pending: list[bytes] = []
        self._size = 0
        self.manifest: Manifest | None = None
        self._until_manifest = 0

    def has_rival(self) -> bool:
        """Whether the attempt before this one is still writing."""
        return _size(self._before) > self._size_before

    def add_manifest(self, manifest: Manifest) -> None:
        """Start the blocks that `manifest` describes. It is repeated after the first of them."""
        self.manifest = manifest
        self.repeat_manifest()
        self._until_manifest = 0

    def repeat_manifest(self) -> None:
        """Write the manifest again, so that damage to one copy does not cost the run."""
        if self.manifest:
            self._add_packed(tags.MANIFEST, encode_document(self.manifest), 0)
            self._until_manifest = _MANIFEST_INTERVAL

    def add_block(self, block: Block) -> None:
        """Add `block`, in parts if it is large, and the plain scalars that go with it."""
        self._last_step = int(block.steps["step"][-1])
        for part in _split(block):
            self._add_packed(tags.BLOCK, pack_block(part), int(part.steps["step"][-1]))
            self._add(*_plain_scalars(part))
            if self._until_manifest <= 0:
                self.repeat_manifest()

    def add_audit(self, audit: Audit) -> None:
        self._add_packed(tags.AUDIT, encode_document(audit), audit.step)

    def add_inspection(self, document: Inspection) -> None:
        tag = f"{tags.PLUGIN}/{type(document).__name__.lower()}"
        self._add_packed(tag, encode_document(document), document.step)

    def add_scalars(self, step: int, wall_time: float, values: Mapping[str, float]) -> None:
        self._add(scalar_event(step, wall_time, values))

    def add_histograms(self, step: int, wall_time: float, values: Mapping[str, Histogram]) -> None:
        event = event_pb2.Event(step=step, wall_time=wall_time)
        for tag, histogram in values.items():
            limits = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)[1:]
            histo = event.summary.value.add(tag=tag).histo
            histo.min, histo.max, histo.num = histogram.low, histogram.high, histogram.size
            histo.sum, histo.sum_squares = histogram.total, histogram.sum_squares
            histo.bucket_limit.extend(limits.tolist())
            histo.bucket.extend(histogram.counts)
        self._add(event.SerializeToString())

    def flush(self) -> None:
        """Hand the records to the operating system, so that they outlive this process.

        On `OSError` they are lost, the file keeps only whole records, and writing can go on.
        """
        records, self._pending = self._pending, []
        last_step, self._last_step = self._last_step, None
        if not self._size:
            version = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
            records.insert(0, frame(version.SerializeToString()))
        try:
            self._append(b"".join(records))
        except OSError:
            self._until_manifest = 0
            if last_step is not None:
                self._note_shortfall(self.path.with_name(shortfall_name(self.path.name, last_step)))
            raise
        if last_step is not None:
            self._note_shortfall(None)

    def _append(self, data: bytes) -> None:
        if not data:
            return
        with self.path.open("r+b", buffering=0) as file:
            try:
                file.seek(self._size)
                written = 0
                while written < len(data):
                    written += file.write(data[written:])
            except OSError:
                file.truncate(self._size)
                raise
        self._size += len(data)

    def _note_shortfall(self, path: Path | None) -> None:
        with contextlib.suppress(OSError):
            if path:
                path.touch()
            if self._shortfall and self._shortfall != path:
                self._shortfall.unlink(missing_ok=True)
            self._shortfall = path

    def _add_packed(self, tag: str, payload: bytes, step: int) -> None:
        event = event_pb2.Event(step=step, wall_time=time.time())
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = tags.PLUGIN
        value.tensor.dtype = types_pb2.DT_UINT8
        value.tensor.tensor_shape.dim.add(size=len(payload))
        value.tensor.tensor_content = payload
        self._add(event.SerializeToString())

    def _add(self, *events: bytes) -> None:
        records = b"".join(map(frame, events))
        self._pending.append(records)
        self._until_manifest -= len(records)


def _plain_scalars(block: Block) -> list[bytes]:
    """An event for each step, for stock TensorBoard to draw."""
    steps, rates = block.steps, block.steps["learning_rate"]
    always, detail = np.ones(len(steps), bool), steps["detail"]
    is_rate_due = ~np.isnan(rates) & (detail | (rates != np.append(np.nan, rates[:-1])))
    by_tag = {
        tags.GLOBAL_NORM: Series(steps["global_norm"], always),
        tags.NON_FINITE: Series((~np.isfinite(block.norms[0])).sum(axis=1, dtype=float), always),
        tags.LOSS: Series(steps["loss"], steps["has_loss"]),
        tags.LEARNING_RATE: Series(rates, is_rate_due),
        tags.MEAN_ABS_GRAD: Series(steps["mean_abs_grad"], detail),
        tags.MEAN_ABS_WEIGHT: Series(steps["mean_abs_weight"], detail),
    }
    return scalar_events(steps["step"], steps["wall_time"], by_tag)


def _create_file(folder: Path) -> Path:
    names = names_after((path.name for path in folder.iterdir()), int(time.time()))
    while True:
        # Another process may take the name first.
        with contextlib.suppress(FileExistsError):
            path = folder / next(names)
            path.touch(exist_ok=False)
            return path


def _size(path: Path | None) -> int:
    try:
        return path.stat().st_size if path else 0
    except OSError:
        return 0


def _split(block: Block) -> Iterator[Block]:
    steps, variables = block.norms[0].shape
    length = min(_STEPS_PER_BLOCK, max(1, _CELLS_PER_BLOCK // max(1, variables)))
    return (block.part(start, start + length) for start in range(0, steps, length))
