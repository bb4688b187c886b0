"""Follows the event files of one run as they appear, grow, are replaced and go."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradwatch.events.damage import UNREADABLE, Damage, MalformedError
from gradwatch.events.records.names import file_order, is_ours
from gradwatch.events.records.reader import Contents, EventReader
from gradwatch.runs.cache import remember
from gradwatch.runs.storage.discovery import Listing, Member, list_folder
from gradwatch.runs.storage.places import Entry, Place, locate
from gradwatch.runs.storage.window import windowed

_MAX_FOLDERS_TRIED = 20
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class LogFile:
    """An event file at one moment."""

    place: Place
    prefix: str
    contents: Contents
    # Equal serials mean equal bytes at equal offsets, so caches may key on it.
    serial: int
    # What only shows when a record is read again, by offset.
    late_damage: dict[int, Damage] = field(default_factory=dict)
    attempt: int = 0
    # The last step that the attempt took, while that cannot be written.
    unwritten_to: int | None = None

    @property
    def ours(self) -> bool:
        return is_ours(self.place.name) or bool(self.contents.manifests or self.contents.blocks)

    def fetch(self, offset: int, size: int) -> bytes:
        """Read some records again. If they are gone, that is damage, and there are no bytes."""
        try:
            with self.place.explained():
                if not self.place.filesystem:
                    return self.place.read(offset, size)
                return remember((self.serial, offset, size), lambda: self.place.read(offset, size))
        except FileNotFoundError:
            self.note_damage(0, offset + size, "the file was deleted")
            return b""

    @contextlib.contextmanager
    def noting_damage(self, offset: int, size: int) -> Iterator[None]:
        """If these bytes turn out to be malformed, list them as damage and go on."""
        try:
            yield
        except MalformedError as error:
            self.note_damage(offset, size, str(error))

    def damage(self) -> Iterator[Damage]:
        yield from self.contents.damage
        yield from list(self.late_damage.values())
        for block in self.contents.blocks:
            if block.key not in self.contents.manifests:
                cause = "a block has no readable manifest"
                yield Damage(self.place.address, block.offset, block.size, cause)

    def note_damage(self, offset: int, size: int, cause: str) -> None:
        self.late_damage[offset] = Damage(self.place.address, offset, size, cause)


@dataclass(frozen=True)
class _Followed:
    entry: Entry
    reader: EventReader
    file: LogFile


class RunFiles:
    """The files in a run's folder, or the single event file that `root` is."""

    def __init__(self, root: Entry) -> None:
        self.root = root
        # By address: the files that were deleted, or cannot be read at all.
        self.lost: dict[str, Damage] = {}
        self._followed: dict[str, _Followed] = {}
        self._unwritten: dict[str, int] = {}

    def files(self, only_attempt: int | None = None) -> list[LogFile]:
        """Oldest first. Attempts count from 0 for each writer: gradwatch, or another's folder."""
        found = [followed.file for followed in self._followed.values()]
        found.sort(key=lambda file: file_order(file.place.name, file.contents.started))
        counts: Counter[tuple[bool, str]] = Counter()
        numbered = []
        for file in found:
            attempt, last = counts[file.ours, file.prefix], self._unwritten.get(file.place.name)
            numbered.append(replace(file, attempt=attempt, unwritten_to=last))
            counts[file.ours, file.prefix] += 1
        return numbered if only_attempt is None else _of_attempt(numbered, only_attempt)

    def refresh(self) -> object:
        """Read what is new. If nothing is, the result equals that of the last call."""
        listed, _, self._unwritten = self._list()
        members = {member.entry.place.address: member for member in listed}
        for address in self._followed.keys() - members.keys():
            # A listing passes over what it cannot reach, so only the file itself can tell.
            old = self._followed[address]
            try:
                with old.entry.place.explained():
                    members[address] = Member(old.entry.place.entry(), old.file.prefix)
            except FileNotFoundError:
                del self._followed[address]
                self.lost[address] = Damage(address, 0, old.entry.size, "the file was deleted")
        for address, member in members.items():
            # If reading is interrupted, the reader is left out, and a new one starts afresh.
            known = self._followed.pop(address, None)
            try:
                known = _follow(member, known)
                self.lost.pop(address, None)
            except OSError as error:
                cause = f"{UNREADABLE}: {error.strerror or error}"
                start = known.entry.size if known and known.entry.size < member.entry.size else 0
                self.lost[address] = Damage(address, start, member.entry.size - start, cause)
            if known:
                self._followed[address] = known
        read = {(known.entry, known.file.serial) for known in self._followed.values()}
        return read, list(self.lost.values()), self._unwritten

    def narrow(self) -> None:
        """Forget all but the first and the latest of each file, from the next refresh on."""
        for address, known in self._followed.items():
            file = replace(known.file, contents=known.reader.keep(windowed))
            self._followed[address] = replace(known, file=file)

    def runs_inside(self) -> list[str]:
        """The subfolders that are other runs. This looks only one level down, and not at many."""
        with contextlib.suppress(OSError):
            others = list_folder(self.root.place).others if self.root.is_folder else {}
            nearest = itertools.islice(others.items(), _MAX_FOLDERS_TRIED)
            return [name for name, folder in nearest if list_folder(folder).members]
        return []

    def _list(self) -> Listing:
        place = self.root.place
        try:
            with place.explained():
                if self.root.is_folder:
                    return list_folder(place)
                return Listing([Member(place.entry(), "")], {}, _unwritten_beside(place))
        except FileNotFoundError:
            return Listing([], {}, {})


def _of_attempt(files: Sequence[LogFile], attempt: int) -> list[LogFile]:
    """A negative one counts from the end."""
    counted = [file for file in files if file.ours] or files
    count = max((file.attempt for file in counted), default=-1) + 1
    if count and not -count <= attempt < count:
        known = "only attempt 0" if count == 1 else f"attempts 0 to {count - 1}"
        raise ValueError(f"There is no attempt {attempt}: this run has {known}.")
    return [file for file in files if file.attempt == attempt % count]


def _unwritten_beside(file: Place) -> dict[str, int]:
    """Whoever gives the URL of one file may have no right to list its folder."""
    if not file.filesystem and is_ours(file.name):
        with contextlib.suppress(OSError):
            return list_folder(locate(Path(file.path).parent)).unwritten
    return {}


def _follow(member: Member, known: _Followed | None) -> _Followed:
    entry, place = member.entry, member.entry.place
    if known and known.entry == entry:
        return known
    if known and entry.size > known.entry.size and known.reader.is_same_file():
        contents = known.reader.read_to(entry.size)
        return _Followed(entry, known.reader, replace(known.file, contents=contents))
    reader = EventReader(place.address, place.read)
    file = LogFile(place, member.prefix, reader.read_to(entry.size), next(_serials))
    return _Followed(entry, reader, file)
