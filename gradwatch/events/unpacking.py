"""Reads a packed block, one section at a time and only as far as is asked."""

import functools
import itertools
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwatch.events.block import ABSENT, STEP, Floats, Outcome, Records
from gradwatch.events.damage import MalformedError
from gradwatch.events.packing import GRADIENT_SECTIONS, HEADER, SECTION, WEIGHT_SECTIONS, Kind

# Far above what the writer makes.
MAX_STEPS_IN_BLOCK, MAX_CELLS_IN_BLOCK = 1 << 16, 1 << 20
# From this many bytes, to copy planes one by one is faster than to transpose them.
_LONG_PLANE = 2048
# Under this many, it is faster to transpose all fields at once.
_SHORT_PLANE = 256
_FACTOR = np.dtype("<f8")
_NORM_TYPES = np.dtype("<f4"), np.dtype("<f8")
_CHANGES = Kind.COLUMN_FACTORS, Kind.ROW_FACTORS, Kind.COLUMNS
_Bytes = bytes | memoryview


class BlockKey(NamedTuple):
    """What a block and its manifest must agree on."""

    manifest_id: int
    variables: int
    positions: int


class PackedBlock:
    """The inverse of `pack_block`. Any method raises `MalformedError` on nonsense.

    With `columns`, only those variables are unpacked.
    """

    def __init__(self, data: bytes, columns: Records | None = None) -> None:
        try:
            manifest_id, steps, detail_steps, variables, positions = HEADER.unpack_from(data)
            self._sections = _sections(memoryview(data))
        except struct.error:
            raise MalformedError("a block is cut short") from None
        if steps > MAX_STEPS_IN_BLOCK or steps * variables > MAX_CELLS_IN_BLOCK:
            raise MalformedError(
                f"a block has {steps:,} steps of {variables:,} variables, and the limits are "
                f"{MAX_STEPS_IN_BLOCK:,} steps and {MAX_CELLS_IN_BLOCK:,} values"
            )
        self.key = BlockKey(manifest_id, variables, positions)
        self._columns = slice(None) if columns is None else columns
        self._shape = (steps, variables)
        self._detail_shape = (detail_steps, variables)

    def steps(self) -> Records:
        """STEP [steps]."""
        steps = _records(self._section(Kind.STEPS, 0), STEP, self._shape[0])
        if np.count_nonzero(steps["detail"]) != self._detail_shape[0]:
            raise MalformedError("a block miscounts its detail steps")
        if not len(steps) or steps["outcome"].max() > max(Outcome):
            raise MalformedError("a block has no steps, or an unknown outcome")
        return steps

    def norms(self) -> Iterator[Floats]:
        """[steps, variables] at each position in turn. An unchanged one is the same array."""
        return norms_along([self])

    def details(self, position: int, fields: Sequence[str]) -> dict[str, Records]:
        """[detail steps, variables] for each of `fields` that the block holds at `position`."""
        if (alias := self._sections.get((Kind.SAME_DETAILS, position))) is not None:
            position = int.from_bytes(alias, "little")
        found: dict[str, Records] = {}
        shape = self._detail_shape
        for kind, itemsize, head in _sections_of(tuple(fields)):
            data = self._sections.get((kind, 0 if kind in WEIGHT_SECTIONS else position))
            if data is not None:
                # The fields that lie after these are not even inflated.
                planes = _inflate(data, itemsize, math.prod(shape), head.itemsize)
                found |= _fields(planes.reshape(len(planes), *shape)[..., self._columns], head)
        return found

    def _change(self, position: int) -> tuple[Kind, bytes] | None:
        """What blocks must share for the stage before `position` to be applied to all at once."""
        for kind in _CHANGES:
            if (data := self._sections.get((kind, position))) is not None:
                is_masked = kind != Kind.COLUMN_FACTORS
                return kind, bytes(data[: -(-self.key.variables // 8)] if is_masked else data)
        return None

    def _section(self, kind: Kind, position: int) -> memoryview:
        if (kind, position) not in self._sections:
            raise MalformedError(f"a block has no section of {kind.name.lower()}")
        return self._sections[kind, position]


def norms_along(blocks: Sequence[PackedBlock], first: int = 0) -> Iterator[Floats]:
    """`PackedBlock.norms` of neighbours as one, which is much faster if they are small.

    They have the same key and columns. Up to the position `first`, stages work in place.
    """
    raw = [_plain(b._section(Kind.NORMS, 0), *b._shape)[:, b._columns] for b in blocks]
    with np.errstate(invalid="ignore"):
        norms = np.concatenate(raw, dtype=np.float64)
    if not first:
        yield norms
    for position in range(1, blocks[0].key.positions):
        changes = [block._change(position) for block in blocks]
        if any(changes):
            before, norms, stop = norms, np.empty_like(norms) if position > first else norms, 0
            remaining = iter(blocks)
            for change, same in itertools.groupby(changes):
                alike = [next(remaining) for _ in same]
                rows = slice(stop, stop := stop + sum(block._shape[0] for block in alike))
                if change is None:
                    norms[rows] = before[rows]
                else:
                    with np.errstate(all="ignore"):
                        _apply(*change, alike, position, before[rows], norms[rows])
        if position >= first:
            yield norms


def _apply(
    kind: Kind,
    shared: bytes,
    blocks: Sequence[PackedBlock],
    position: int,
    before: Floats,
    after: Floats,
) -> None:
    variables, columns = blocks[0].key.variables, blocks[0]._columns
    if kind == Kind.COLUMN_FACTORS:
        factors = _records(shared, _FACTOR, variables)[columns]
        _scale(before, factors, after)
        after[:, factors == 0] = ABSENT
        return
    bits = np.frombuffer(shared.ljust(-(-variables // 8), b"\0"), np.uint8)
    changed = np.unpackbits(bits)[:variables].view(bool)
    own = [(bytes(b._section(kind, position)[len(shared) :]), b._shape[0]) for b in blocks]
    if kind == Kind.ROW_FACTORS:
        size = _FACTOR.itemsize
        planes = {(data, steps): _inflate(data, size, steps, size) for data, steps in set(own)}
        factors = _unshuffled(np.concatenate([planes[each] for each in own], 1), _FACTOR)[:, None]
        factors = factors[:1] if (factors == factors[:1]).all() else factors
        _scale(before, factors if changed.all() else np.where(changed[columns], factors, 1), after)
    else:
        count, stored = int(changed.sum()), (changed.cumsum() - 1)[columns][changed[columns]]
        values = np.concatenate([_plain(data, steps, count) for data, steps in own])
        after[:] = before
        after[:, changed[columns]] = values[:, stored]


def _scale(before: Floats, factors: Floats, after: Floats) -> None:
    absent = None if before.min(initial=0) >= 0 else before == ABSENT
    np.multiply(before, factors, out=after)
    if absent is not None:
        after[absent] = ABSENT


def _sections(data: memoryview) -> dict[tuple[int, int], memoryview]:
    """By kind and position."""
    sections, at, end = {}, HEADER.size, len(data)
    while at < end:
        kind, position, size = SECTION.unpack_from(data, at)
        start = at + SECTION.size
        sections[kind, position] = data[start : (at := start + size)]
    if at > end:
        raise MalformedError("a block is cut short")
    return sections


def _plain(data: _Bytes, rows: int, columns: int) -> Records:
    for dtype in _NORM_TYPES:
        if len(data) == rows * columns * dtype.itemsize:
            return np.ndarray((rows, columns), dtype, data)
    raise MalformedError("a block's norms have the wrong size")


def _records(data: _Bytes, dtype: np.dtype[np.generic], count: int) -> Records:
    return _unshuffled(_inflate(data, dtype.itemsize, count, dtype.itemsize), dtype)


@functools.cache
def _sections_of(fields: tuple[str, ...]) -> list[tuple[int, int, np.dtype[np.void]]]:
    """Each one's kind, the size of its record, and that record as far as the last of `fields`."""
    found = []
    for kind, record in (GRADIENT_SECTIONS | WEIGHT_SECTIONS).items():
        layout: Any = record.fields
        if names := [name for name in layout if name in fields]:
            formats, offsets = zip(*(layout[name] for name in names), strict=True)
            head = np.dtype({"names": names, "formats": formats, "offsets": offsets})
            found.append((kind, record.itemsize, head))
    return found


def _fields(planes: Records, dtype: np.dtype[np.generic]) -> dict[str, Records]:
    """Each field of the records whose first bytes are `planes[0]`, and so on."""
    layout: Any = dtype.fields
    shape, planes = planes.shape[1:], planes.reshape(len(planes), -1)
    if planes.shape[1] < _SHORT_PLANE:
        records = _unshuffled(planes, dtype).reshape(shape)
        return {name: records[name] for name in layout}
    return {
        name: _unshuffled(planes[at : at + field.itemsize], field.base).reshape(shape + field.shape)
        for name, (field, at) in layout.items()
    }


def _unshuffled(planes: Records, dtype: np.dtype[np.generic]) -> Records:
    """The values whose first bytes are the first plane, and so on."""
    if len(planes) > 8 or planes.shape[1] < _LONG_PLANE:
        return np.ascontiguousarray(planes.T).view(dtype).ravel()
    # About half of the planes hold only zeros.
    table = np.zeros(planes.shape[::-1], np.uint8)
    for byte in np.flatnonzero(planes.max(axis=1)):
        table[:, byte] = planes[byte]
    return table.view(dtype).ravel()


def _inflate(data: _Bytes, itemsize: int, count: int, planes: int) -> Records:
    """[planes, count]: the first bytes of `count` records, then their second bytes, and so on."""
    size = planes * count
    try:
        # Past zlib's header, which spares its checksum: the record's own has been verified.
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data[2:], size + 1)
    except zlib.error as error:
        raise MalformedError(f"a block does not inflate: {error}") from None
    if len(inflated) < size or len(inflated) > itemsize * count:
        raise MalformedError("a block's section has the wrong size")
    return np.frombuffer(inflated, np.uint8, size).reshape(planes, count)
