"""TFRecord framing: a length, its checksum, the payload, and the payload's checksum."""

import struct

import google_crc32c

HEAD = struct.Struct("<QI")
TAIL = struct.Struct("<I")


def checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecord files have it."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    head = HEAD.pack(len(payload), checksum(struct.pack("<Q", len(payload))))
    return b"".join((head, payload, TAIL.pack(checksum(payload))))
