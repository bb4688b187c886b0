"""Reads stats and histograms from gradwatch's own blocks, for all variables or only a few."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gradwatch.events.block import ABSENT, HISTOGRAM_BINS, Floats, Records, histogram_edges, joined
from gradwatch.events.damage import MalformedError
from gradwatch.events.manifest import Manifest, Tap
from gradwatch.events.records.reader import BlockEntry, block_in
from gradwatch.events.stats import DETAIL_STATS, NORM_STATS
from gradwatch.events.unpacking import PackedBlock, norms_along
from gradwatch.runs.cache import remember
from gradwatch.runs.source import BUCKET, At, Stretch
from gradwatch.runs.storage.files import LogFile

# With a greater share of the variables than this, to pick them takes longer than to unpack all.
_FEW = 0.1
_JOINED_BYTES = 8 << 20

# A block, with its rows in the stretch.
_Placed = tuple[BlockEntry, slice, PackedBlock]


@dataclass(frozen=True, eq=False)
class BlockStretch(Stretch):
    """Neighbouring blocks with one manifest. One that turns out unreadable has nothing measured."""

    file: LogFile
    manifest: Manifest
    sizes: Floats
    entries: Sequence[BlockEntry]
    # Where `variables` are among the manifest's, if they are not all of those.
    columns: Records | None = None

    def read(self, at: At, stats: Sequence[str]) -> dict[str, Floats]:
        if set(stats).isdisjoint(NORM_STATS) and (fewer := self._with_details()):
            return fewer.read(at, stats)
        grids = self._stored(self._tap(at), stats)
        if list(stats) == ["norm"]:
            return grids
        absent = grids["norm"] == ABSENT
        if absent.any():
            for stat in grids.keys() - {"norm"}:
                grids[stat][absent[self.detail]] = ABSENT
        if "rms" in stats:
            grids["rms"] = grids["norm"] / np.sqrt(self.sizes)
            grids["rms"][absent] = ABSENT
        return {stat: grids[stat] for stat in stats}

    def along_chain(self) -> Iterator[Floats]:
        """The norms at each position in turn. Where a stage changed none, it is the same array."""
        return self._norms(list(self._blocks()))

    def histogram_rows(self, at: str, variable: str) -> Records:
        tap = self._tap(at)
        if not tap or variable not in self.variables:
            return np.zeros_like(self.detail)
        return self.detail & (tap.columns is None or self.variables.index(variable) in tap.columns)

    def histograms(self, at: str, variable: str, rows: Records) -> Records:
        position = next(tap.position for tap in self.manifest.taps if tap.name == at)
        column = self.variables.index(variable)
        parts = []
        for entry, span, block in replace(self, columns=np.array([column]))._blocks(rows):
            with self.file.noting_damage(entry.offset, entry.size):
                key = "histograms", self.file.serial, entry.offset, position, column
                buckets = remember(key, partial(_buckets, block, entry, position)).copy()
                buckets["row"] += span.start
                parts.append(buckets[rows[buckets["row"]]])
        return joined(parts, BUCKET)

    def _with_details(self) -> "BlockStretch | None":
        """Only the blocks that have a detail step, if some have and some have not."""
        lengths = np.array([len(entry.steps) for entry in self.entries])
        kept = np.logical_or.reduceat(self.detail, lengths.cumsum() - lengths)
        if kept.all() or not kept.any():
            return None
        rows, entries = kept.repeat(lengths), list(itertools.compress(self.entries, kept))
        by_step = {name: getattr(self, name)[rows] for name in ("steps", "superseded", "detail")}
        return replace(self, key=(self.key, "details"), entries=entries, **by_step)

    def _tap(self, at: At) -> Tap | None:
        if isinstance(at, str):
            return next((tap for tap in self.manifest.taps if tap.name == at), None)
        return Tap("", at) if 0 <= at <= len(self.manifest.chain) else None

    def _blank(self, rows: int) -> Floats:
        return np.full((rows, len(self.variables)), ABSENT)

    def _blocks(self, wanted: Records | None = None) -> Iterator[_Placed]:
        """The blocks that hold wanted rows, fetched in one request."""
        spans, stop = [], 0
        for entry in self.entries:
            rows = slice(stop, stop := stop + len(entry.steps))
            if wanted is None or wanted[rows].any():
                spans.append((entry, rows))
        if not spans:
            return
        start, last = spans[0][0].offset, spans[-1][0]
        data = self.file.fetch(start, last.offset + last.size - start)
        for entry, rows in spans if data else ():
            at = entry.offset - start
            try:
                yield entry, rows, block_in(data[at : at + entry.size], entry, self.columns)
            except MalformedError as error:
                self.file.note_damage(entry.offset, entry.size, str(error))

    def _norms(self, blocks: Sequence[_Placed], first: int = 0) -> Iterator[Floats]:
        """From the position `first` on: all at once, or after a sign of damage block by block."""
        done = first
        if len(blocks) == len(self.entries):
            with contextlib.suppress(MalformedError):
                for norms in norms_along([block for _, _, block in blocks], first):
                    yield norms
                    done += 1
        for position in range(done, len(self.manifest.chain) + 1):
            norms = self._blank(len(self.steps))
            for entry, rows, block in blocks:
                with self.file.noting_damage(entry.offset, entry.size):
                    norms[rows] = next(norms_along([block], position))
            yield norms

    def _stored(self, tap: Tap | None, stats: Collection[str]) -> dict[str, Floats]:
        """The norms, and those of `stats` that the blocks hold for detail steps."""
        stats = [stat for stat in DETAIL_STATS if stat in stats]
        details_before = np.append(0, np.cumsum(self.detail))
        grids = {stat: self._blank(details_before[-1]) for stat in stats}
        if not tap:
            return grids | {"norm": self._blank(len(self.steps))}
        blocks = list(self._blocks())
        grids["norm"] = norms = next(self._norms(blocks, tap.position))
        for entry, rows, block in blocks if stats else ():
            if (first := details_before[rows.start]) < (stop := details_before[rows.stop]):
                with self.file.noting_damage(entry.offset, entry.size):
                    for stat, values in block.details(tap.position, stats).items():
                        grids[stat][first:stop] = values
        if tap.columns is not None:
            columns = np.arange(len(self.variables)) if self.columns is None else self.columns
            norms[:, ~np.isin(columns, tap.columns)] = ABSENT
        return grids


def _buckets(block: PackedBlock, entry: BlockEntry, position: int) -> Records:
    """Of a block that was opened for one variable."""
    details = block.details(position, ["top_exponent", "histogram"])
    if not details:
        return np.empty(0, BUCKET)
    rows = np.flatnonzero(entry.steps["detail"])
    norms = next(norms_along([block], position))[rows, 0]
    edges = histogram_edges(details["top_exponent"][:, 0])
    buckets = np.empty((len(rows), HISTOGRAM_BINS), BUCKET)
    buckets["row"], buckets["finite"] = rows[:, None], np.isfinite(norms)[:, None]
    buckets["low"], buckets["high"] = edges[:, :-1], edges[:, 1:]
    buckets["count"] = details["histogram"][:, 0]
    return np.ravel(buckets[norms != ABSENT])


def narrowed(
    selected: Sequence[tuple[Stretch, Records]], names: Sequence[str]
) -> Iterator[tuple[Stretch, Records]]:
    """The same steps, in stretches for `read` that may lack all variables but `names`."""
    groups = itertools.groupby(selected, lambda part: _neighbourhood(part[0], len(names)))
    for near, alike in groups:
        stretches, rows = zip(*alike, strict=True)
        if near:
            yield _as_one(stretches, set(names)), np.concatenate(rows)
        else:
            yield from zip(stretches, rows, strict=True)


def _neighbourhood(stretch: Stretch, wanted: int) -> tuple[int, int] | None:
    """Equal for stretches that are best read as one. None for one that is best read whole."""
    if isinstance(stretch, BlockStretch) and wanted <= _FEW * len(stretch.variables):
        return id(stretch.manifest), stretch.entries[0].offset // _JOINED_BYTES
    return None


def _as_one(stretches: Sequence[BlockStretch], names: set[str]) -> BlockStretch:
    first = stretches[0]
    columns = np.flatnonzero([name in names for name in first.variables])
    variables = tuple(first.variables[column] for column in columns)
    return replace(
        first,
        key=(*(stretch.key for stretch in stretches), variables),
        variables=variables,
        columns=columns,
        sizes=first.sizes[columns],
        entries=[entry for stretch in stretches for entry in stretch.entries],
        steps=np.concatenate([stretch.steps for stretch in stretches]),
        superseded=np.concatenate([stretch.superseded for stretch in stretches]),
        detail=np.concatenate([stretch.detail for stretch in stretches]),
    )
