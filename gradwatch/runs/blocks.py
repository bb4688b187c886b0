"""A stretch of gradwatch's own blocks."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradwatch.events.block import ABSENT, HISTOGRAM_BINS, Floats, Records, histogram_edges
from gradwatch.events.contents import BlockEntry
from gradwatch.events.manifest import Manifest, Tap
from gradwatch.events.reader import block_in
from gradwatch.events.unpacking import PackedBlock
from gradwatch.runs.cache import remember
from gradwatch.runs.files import LogFile
from gradwatch.runs.outline import GRADIENT_STATS, NORM_STATS, UPDATE_RATIO, WEIGHT_STATS
from gradwatch.runs.source import BUCKET, At, Stretch, update_ratio


@dataclass(frozen=True, eq=False)
class BlockStretch(Stretch):
    """Neighbouring blocks with one manifest. One that turns out unreadable has nothing measured."""

    file: LogFile
    manifest: Manifest
    sizes: Floats
    entries: Sequence[BlockEntry]
    outcomes: Records

    def read(self, at: At, stats: Sequence[str]) -> dict[str, Floats]:
        grids = {stat: self._blank(len(self.steps[self.rows_of(stat)])) for stat in stats}
        if not (tap := self._tap(at)):
            return grids
        for entry, rows, block in self._blocks():
            first_detail = np.count_nonzero(self.detail[: rows.start])
            with self.file.noting_damage(entry.offset, entry.size):
                for stat, values in self._measure(block, entry, tap.position, stats).items():
                    first = rows.start if stat in NORM_STATS else first_detail
                    grids[stat][first : first + len(values)] = values
        if tap.columns is not None:
            for grid in grids.values():
                grid[:, np.setdiff1d(np.arange(len(self.variables)), tap.columns)] = ABSENT
        return grids

    def along_chain(self) -> Iterator[Floats]:
        """The norms at each position in turn. Where a stage changed none, it is the same array."""
        walks = [
            (rows, self._guarded(entry, block.norms())) for entry, rows, block in self._blocks()
        ]
        norms = self._blank(len(self.steps))
        before: list[Floats | None] = [None] * len(walks)
        for _ in range(len(self.manifest.chain) + 1):
            parts = [next(walk, None) for _, walk in walks]
            if any(map(operator.is_not, parts, before)):
                norms, before = self._blank(len(self.steps)), parts
                for (rows, _walk), part in zip(walks, parts, strict=True):
                    norms[rows] = ABSENT if part is None else part
            yield norms

    def histogram_rows(self, at: str, variable: str) -> Records:
        tap = self._tap(at)
        if not tap or variable not in self.variables:
            return np.zeros_like(self.detail)
        return self.detail & (tap.columns is None or self.variables.index(variable) in tap.columns)

    def histograms(self, at: str, variable: str, rows: Records) -> Records:
        position = next(tap.position for tap in self.manifest.taps if tap.name == at)
        column = self.variables.index(variable)
        parts = [np.empty(0, BUCKET)]
        for entry, span, block in self._blocks(rows):
            with self.file.noting_damage(entry.offset, entry.size):
                key = "histograms", self.file.serial, entry.offset, position, column
                buckets = remember(key, partial(_buckets, block, entry, position, column)).copy()
                buckets["row"] += span.start
                parts.append(buckets[rows[buckets["row"]]])
        return np.concatenate(parts)

    def _tap(self, at: At) -> Tap | None:
        if isinstance(at, str):
            return next((tap for tap in self.manifest.taps if tap.name == at), None)
        return Tap("", at) if 0 <= at <= len(self.manifest.chain) else None

    def _blank(self, rows: int) -> Floats:
        return np.full((rows, len(self.variables)), ABSENT)

    def _blocks(
        self, wanted: Records | None = None
    ) -> Iterator[tuple[BlockEntry, slice, PackedBlock]]:
        """The blocks that hold wanted rows, fetched in one request."""
        stops = itertools.accumulate(len(entry.steps) for entry in self.entries)
        spans = [
            (e, slice(stop - len(e.steps), stop))
            for e, stop in zip(self.entries, stops, strict=True)
        ]
        spans = [(entry, rows) for entry, rows in spans if wanted is None or wanted[rows].any()]
        if not spans:
            return
        start, last = spans[0][0].offset, spans[-1][0]
        data = self.file.fetch(start, last.offset + last.size - start)
        for entry, rows in spans if data else ():
            at = entry.offset - start
            with self.file.noting_damage(entry.offset, entry.size):
                yield entry, rows, block_in(data[at : at + entry.size], entry)

    def _guarded(self, entry: BlockEntry, norms: Iterator[Floats]) -> Iterator[Floats]:
        with self.file.noting_damage(entry.offset, entry.size):
            yield from norms

    def _measure(
        self, block: PackedBlock, entry: BlockEntry, position: int, stats: Sequence[str]
    ) -> dict[str, Floats]:
        norms = _norms_at(block, position)
        found = {"norm": norms}
        if list(stats) == ["norm"]:
            return found
        if "rms" in stats:
            found["rms"] = norms / np.sqrt(self.sizes)
            found["rms"][norms == ABSENT] = ABSENT
        of_weights = WEIGHT_STATS if UPDATE_RATIO in stats else set(stats) & set(WEIGHT_STATS)
        details = block.weight_details(list(of_weights))
        details |= block.gradient_details(position, list(set(stats) & set(GRADIENT_STATS)))
        if UPDATE_RATIO in stats and details:
            details[UPDATE_RATIO] = update_ratio(details["update_norm"], details["weight_norm"])
        if details:
            absent = norms[entry.steps["detail"]] == ABSENT
            if absent.any():
                details = {stat: np.where(absent, ABSENT, grid) for stat, grid in details.items()}
            found |= details
        return {stat: found[stat] for stat in stats if stat in found}


def _norms_at(block: PackedBlock, position: int) -> Floats:
    return next(itertools.islice(block.norms(), position, None))


def _buckets(block: PackedBlock, entry: BlockEntry, position: int, column: int) -> Records:
    details = block.gradient_details(position, ["top_exponent", "histogram"])
    if not details:
        return np.empty(0, BUCKET)
    rows = np.flatnonzero(entry.steps["detail"])
    norms = _norms_at(block, position)[rows, column]
    edges = histogram_edges(details["top_exponent"][:, column])
    buckets = np.empty((len(rows), HISTOGRAM_BINS), BUCKET)
    buckets["row"], buckets["finite"] = rows[:, None], np.isfinite(norms)[:, None]
    buckets["low"], buckets["high"] = edges[:, :-1], edges[:, 1:]
    buckets["count"] = details["histogram"][:, column]
    return np.ravel(buckets[norms != ABSENT])
