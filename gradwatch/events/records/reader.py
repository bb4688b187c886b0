"""Reads one event file into `Contents`, and later only what has been added to it."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2

from gradwatch.events import tags
from gradwatch.events.block import Records
from gradwatch.events.damage import Damage, MalformedError, NewerFormatError
from gradwatch.events.inspections import Cut, Replay
from gradwatch.events.manifest import Audit, Manifest, decode_document, decode_manifest
from gradwatch.events.records.framing import HEAD, OVERHEAD, Batch, Read, checksum, payload_of, scan
from gradwatch.events.records.lookalikes import read_lookalikes
from gradwatch.events.records.summaries import HISTOGRAM, SCALAR, measures_of, scalar_of
from gradwatch.events.unpacking import BlockKey, PackedBlock

_PACKED = (tags.BLOCK, tags.MANIFEST, tags.AUDIT, tags.PROBE, tags.REPLAY, tags.CUT)
_FINGERPRINT_BYTES = 64
# Points on their way into an array.
_Rows = list[tuple[float, ...]]
_CHANGED = "a record has changed since it was first read"


@dataclass(frozen=True)
class BlockEntry:
    """Where a packed block lies, inside its record. Only its steps are kept in memory."""

    offset: int
    size: int
    checksum: int
    key: BlockKey
    steps: Records  # STEP


class ProbeEntry(NamedTuple):
    """A probe as it is stored. A long run has thousands, so each is decoded only when wanted."""

    step: int
    offset: int
    data: bytes


class SessionStart(NamedTuple):
    """A `SessionLog.START`: what was written before it for `step` and later no longer counts."""

    step: int
    offset: int


@dataclass
class Contents:
    """A file as far as it has been read, in the order written. Each read gives a new one."""

    # The wall time of the first record.
    started: float = 0.0
    tags: tuple[str, ...] = ()
    scalars: list[Records] = field(default_factory=list)  # SCALAR
    histograms: list[Records] = field(default_factory=list)  # HISTOGRAM
    # The newest comes last.
    manifests: dict[BlockKey, Manifest] = field(default_factory=dict)
    blocks: list[BlockEntry] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    probes: list[ProbeEntry] = field(default_factory=list)
    replays: list[Replay] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    starts: list[SessionStart] = field(default_factory=list)
    # False once blocks have been forgotten, so that a gap in the steps is no fault of the file.
    is_whole: bool = True


class _TagIds(dict[bytes, int]):
    def __missing__(self, tag: bytes) -> int:
        return self.setdefault(tag, len(self))


class EventReader:
    """Follows the file that `read` reads. `name` stands for it in messages."""

    def __init__(self, name: str, read: Read) -> None:
        self._name = name
        self._read = read
        self._offset = 0
        self._fingerprint = b""
        self._found = Contents()
        # The damage after the last intact record.
        self._tail: list[Damage] = []
        self._tag_ids = _TagIds()
        self._last_manifest = b""

    def is_same_file(self) -> bool:
        """Whether what was read is still there. A longer copy counts as the same file."""
        return self._last_bytes() == self._fingerprint

    def read_to(self, size: int) -> Contents:
        """Read on, up to byte `size`. Damage at the very end is tried again next time."""
        self._tail = []
        try:
            for found in scan(self._name, self._read, self._offset, size):
                if isinstance(found, Damage):
                    self._tail.append(found)
                else:
                    self._take(found)
                    self._found.damage += self._tail
                    self._tail = []
        finally:
            self._fingerprint = self._last_bytes()
        return self._contents()

    def keep(self, choose: Callable[[Contents], Contents]) -> Contents:
        """Of what has been read, keep only what `choose` returns."""
        self._found = choose(self._found)
        return self._contents()

    def _contents(self) -> Contents:
        contents = Contents(*map(copy.copy, vars(self._found).values()))
        contents.tags = tuple(tag.decode(errors="replace") for tag in self._tag_ids)
        contents.damage = sorted(contents.damage + self._tail)
        return contents

    def _last_bytes(self) -> bytes:
        size = min(self._offset, _FINGERPRINT_BYTES)
        return self._read(self._offset - size, size) if size else b""

    def _take(self, batch: Batch) -> None:
        found, others = read_lookalikes(batch, self._tag_ids)
        scalars: _Rows = []
        histograms: _Rows = []
        for index in others:
            offset, payload = int(batch.bounds[index]), batch.payloads[index]
            try:
                self._take_record(offset, payload, scalars, histograms)
            except MalformedError as error:
                size = len(payload) + OVERHEAD
                self._found.damage.append(Damage(self._name, offset, size, str(error)))
        points = np.concatenate([*found, np.array(scalars, SCALAR)])
        unread = [self._tag_ids.get(tag.encode(), -1) for tag in (tags.LOSS, tags.LEARNING_RATE)]
        points = points.compress((points["tag"] != unread[0]) & (points["tag"] != unread[1]))
        if len(points):
            self._found.scalars.append(points.take(np.argsort(points["offset"], kind="stable")))
        if histograms:
            self._found.histograms.append(np.array(histograms, HISTOGRAM))
        if not self._offset:
            with contextlib.suppress(MalformedError):
                self._found.started = float(np.nan_to_num(_parse(batch.payloads[0]).wall_time))
        self._offset = int(batch.bounds[-1])

    def _take_record(self, offset: int, payload: bytes, scalars: _Rows, histograms: _Rows) -> None:
        event, size = _parse(payload), len(payload) + OVERHEAD
        if event.session_log.status == event_pb2.SessionLog.START:
            self._found.starts.append(SessionStart(event.step, offset))
        where = (event.step, event.wall_time, offset)
        for value in event.summary.value:
            # The oldest tensor summaries have no tag but their node's name.
            tag = value.tag or value.node_name
            if tag in _PACKED and value.metadata.plugin_data.plugin_name == tags.PLUGIN:
                data = value.tensor.tensor_content
                place = offset + HEAD.size + _place_of(data, payload)
                self._take_packed(tag, data, place, event.step)
            elif (number := scalar_of(value)) is not None:
                scalars.append((self._tag_ids[tag.encode()], *where, number))
            # Beside a manifest, histograms only repeat the blocks for stock TensorBoard.
            elif not self._found.manifests and (measures := measures_of(value)):
                histograms.append((self._tag_ids[tag.encode()], *where, size, *measures))

    def _take_packed(self, tag: str, data: bytes, offset: int, step: int) -> None:
        if tag == tags.BLOCK:
            block = PackedBlock(data)
            entry = BlockEntry(offset, len(data), checksum(data), block.key, block.steps())
            self._found.blocks.append(entry)
        elif tag == tags.AUDIT:
            self._found.audits.append(decode_document(data, Audit))
        elif tag == tags.PROBE:
            self._found.probes.append(ProbeEntry(step, offset, data))
        elif tag == tags.REPLAY:
            self._found.replays.append(decode_document(data, Replay))
        elif tag == tags.CUT:
            self._found.cuts.append(decode_document(data, Cut))
        elif not data or data != self._last_manifest:
            try:
                manifest = decode_manifest(data)
            except NewerFormatError as error:
                raise NewerFormatError(f"{self._name} {error}") from None
            key = BlockKey(manifest.id, len(manifest.variables), len(manifest.chain) + 1)
            self._found.manifests.pop(key, None)
            self._found.manifests[key] = manifest
            self._last_manifest = data


def values_in(record: bytes) -> list[summary_pb2.Summary.Value]:
    """The values of a record that is read a second time."""
    payload = payload_of(record)
    if payload is None:
        raise MalformedError(_CHANGED)
    return list(_parse(payload).summary.value)


def block_in(data: bytes, entry: BlockEntry, columns: Records | None = None) -> PackedBlock:
    """A block from bytes that are read a second time."""
    if checksum(data) != entry.checksum:
        raise MalformedError(_CHANGED)
    return PackedBlock(data, columns)


def _place_of(data: bytes, payload: bytes) -> int:
    """`payload.find(data)`, which is slow to start on a long `data`."""
    guess = payload.find(data[:64])
    return guess if payload.startswith(data, guess) else payload.find(data)


def _parse(payload: bytes) -> event_pb2.Event:
    try:
        return event_pb2.Event.FromString(payload)
    except DecodeError:
        raise MalformedError("a record is not an event") from None
