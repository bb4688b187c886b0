"""TFRecord framing: a length, its checksum, the payload, and the payload's checksum.

`scan` gives the reader the intact records in a file, and finds its way again after damage.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np

from gradwatch.events.block import Records
from gradwatch.events.damage import CUT_SHORT, Damage

HEAD, TAIL = struct.Struct("<QI"), struct.Struct("<I")
OVERHEAD = HEAD.size + TAIL.size
MAX_RECORD_BYTES = 256 << 20

# Gives `size` bytes from `offset`, or fewer at the end of the file.
Read = Callable[[int, int], bytes]

_WINDOW = 4 << 20
# Few enough to stay in the processor's cache while they are parsed.
_BATCH_RECORDS = 1 << 14
_SEARCH_WINDOW = 16 << 10


class Batch(NamedTuple):
    """Intact records that follow one another."""

    # Where each starts, and then where the last one ends.
    bounds: Records
    payloads: list[bytes]


def checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecord files have it."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    return _head(len(payload)) + payload + TAIL.pack(checksum(payload))


@functools.lru_cache(64)
def _head(length: int) -> bytes:
    return HEAD.pack(length, checksum(struct.pack("<Q", length)))


def length_in(head: bytes) -> int | None:
    """The length of the payload that follows, or None if the head is cut or its checksum fails."""
    if len(head) < HEAD.size:
        return None
    length, expected = HEAD.unpack(head)
    return length if checksum(head[:8]) == expected else None


def payload_of(record: bytes) -> bytes | None:
    """The payload of one whole record, or None if its checksum fails."""
    payload = record[HEAD.size : -TAIL.size]
    return payload if record[-TAIL.size :] == TAIL.pack(checksum(payload)) else None


def read_file(path: Path, offset: int, size: int) -> bytes:
    """Opens the file each time: a handle that stays open misses what is appended or synced."""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def scan(name: str, read: Read, start: int, end: int) -> Iterator[Batch | Damage]:
    """Account for each byte from `start` to `end`, holding only a few megabytes at a time."""
    scanner = _Scanner(read, start, end)
    while start < end:
        batch = scanner.batch_at(start)
        if batch.payloads:
            yield batch
            start = int(batch.bounds[-1])
        else:
            cause = scanner.fault_at(start) or "the file changed while it was read"
            resume = scanner.next_record(start + 1)
            if cause == CUT_SHORT and resume < end:
                cause = "a record is cut short"
            yield Damage(name, start, resume - start, cause)
            start = resume


class _Scanner:
    def __init__(self, read: Read, start: int, end: int) -> None:
        self._read = read
        self._end = end
        self._window = b""
        self._window_start = 0
        self._stride = _BATCH_RECORDS
        # How many bytes may fail their checksum before the search for a record gives up. A file
        # full of false starts, each claiming to be long, would otherwise take quadratic time.
        self._patience = 16 * (end - start) + _WINDOW

    def batch_at(self, offset: int) -> Batch:
        """The records from `offset` up to the first fault, or to the end of the window."""
        length = length_in(self._bytes(offset, HEAD.size))
        if length is None or length > min(MAX_RECORD_BYTES, self._end - offset - OVERHEAD):
            return Batch(np.array([offset]), [])
        self._cover(offset, length + OVERHEAD)
        data, head, tail = self._window, HEAD.size, TAIL.size
        bounds = _bounds(data, offset - self._window_start, self._stride)
        payloads = [data[start + head : stop - tail] for start, stop in itertools.pairwise(bounds)]
        edges = np.fromiter(bounds, np.int64, len(bounds))
        crcs = np.fromiter(map(google_crc32c.value, payloads), np.uint32, len(payloads))
        failed = np.flatnonzero(_masked(crcs) != _words(data)[edges[1:] - tail])
        intact = int(failed[0]) if len(failed) else len(payloads)
        # What follows a fault is walked again, so walk less far where faults are many.
        self._stride = 16 if len(failed) else min(8 * self._stride, _BATCH_RECORDS)
        return Batch(edges[: intact + 1] + self._window_start, payloads[:intact])

    def fault_at(self, offset: int) -> str | None:
        """Why there is no intact record at `offset`."""
        head = self._bytes(offset, HEAD.size)
        length = length_in(head)
        if length is None:
            return CUT_SHORT if len(head) < HEAD.size else "a record's length fails its checksum"
        if length > MAX_RECORD_BYTES:
            return f"a record claims {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
        if offset + length + OVERHEAD > self._end:
            return CUT_SHORT
        if payload_of(self._bytes(offset, length + OVERHEAD)) is None:
            self._patience -= length
            return "a record fails its checksum"
        return None

    def next_record(self, offset: int) -> int:
        """Where the next intact record starts, or the end of the file."""
        for start in range(offset, self._end, _SEARCH_WINDOW):
            for head in _heads(self._bytes(start, _SEARCH_WINDOW + HEAD.size - 1)):
                if self._patience < 0:
                    return self._end
                if self.fault_at(start + head) is None:
                    return start + head
        return self._end

    def _bytes(self, offset: int, size: int) -> bytes:
        self._cover(offset, size)
        return self._window[offset - self._window_start : offset - self._window_start + size]

    def _cover(self, offset: int, size: int) -> None:
        stop = min(offset + size, self._end)
        if offset < self._window_start or stop > self._window_start + len(self._window):
            self._window = self._read(offset, min(max(size, _WINDOW), self._end - offset))
            self._window_start = offset


def _bounds(data: bytes, at: int, most: int) -> list[int]:
    """Where each whole record starts, up to the first bad head, and where the last one ends."""
    # Most records share a few lengths, so that one look-up both reads and checks a head.
    sizes: dict[bytes, int] = {}
    bounds, head_size = [at], HEAD.size
    for _ in range(most):
        head = data[at : at + head_size]
        try:
            at += sizes[head]
        except KeyError:
            if (length := length_in(head)) is None:
                break
            at += sizes.setdefault(head, length + OVERHEAD)
        bounds.append(at)
    return bounds[:-1] if at > len(data) else bounds


def _words(data: bytes) -> Records:
    """The 32-bit number that starts at each byte."""
    return np.ndarray((max(0, len(data) - 3),), "<u4", data, strides=(1,))


def _masked(crcs: Records) -> Records:
    """What `checksum` does to a CRC, for many at once. The CRC of no bytes is 0."""
    masked: Records = ((crcs >> 15) | (crcs << 17)) + np.uint32(checksum(b""))
    return masked


# A CRC is linear: that of a length is the XOR of what each of its bytes adds to that of zero.
_CRC_OF_ZERO = google_crc32c.value(bytes(8))
_CRC_OF_BYTE = np.uint32(_CRC_OF_ZERO) ^ np.array(
    [[google_crc32c.value(struct.pack("<Q", b << 8 * at)) for b in range(256)] for at in range(4)],
    np.uint32,
)


def _heads(data: bytes) -> list[int]:
    """Each place in `data` that holds a length below 4 GiB and then its checksum."""
    words = _words(data)
    places = np.flatnonzero((words[4:-4] == 0) & (words[8:] != 0))
    crc = np.full(len(places), _CRC_OF_ZERO, np.uint32)
    for place, table in enumerate(_CRC_OF_BYTE):
        crc ^= table[np.frombuffer(data, np.uint8)[places + place]]
    found: list[int] = places[_masked(crc) == words[places + 8]].tolist()
    return found
