"""The runs that a dashboard may read: those below the folders that it was started on."""

import functools
import os
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradwatch.dashboard.pages import sample_runs
from gradwatch.runs import Run, find_runs, open_run
from gradwatch.runs.storage.places import locate, unknown_home

_MAX_OPEN_RUNS = 12
_RELIST_SECONDS = 0.2
# A bucket that takes seconds to list is listed less often.
_REST_PER_SECOND_OF_LISTING = 10
_WAITING = (
    "run will show up here as soon as it starts: give the folder to gradwatch.watch, or to a "
    "GradWatch callback."
)


class OutsideError(LookupError):
    """A path lies outside the dashboard's folders. `command` starts one that may read it."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"This dashboard reads only below the folders that it was started on, and {path} is "
            "not among them. This command opens it:"
        )
        self.command = f"gradwatch serve {shlex.quote(path)}"


@dataclass(frozen=True)
class Listing:
    # The path of each run, by its name.
    paths: dict[str, str]
    # The dashboard's folders, as absolute paths or URLs.
    folders: list[str]
    # A sentence for each folder that is empty or cannot be listed.
    problems: list[str]

    @property
    def names(self) -> list[str]:
        return list(self.paths)

    def neighbour(self, name: str) -> str | None:
        """The run before this one, or after it if it is the first."""
        names = self.names
        if name not in names or len(names) == 1:
            return None
        return names[names.index(name) - 1] if name != names[0] else names[1]

    def is_local(self, name: str) -> bool:
        return name in self.paths and "://" not in self.paths[name]


class Library:
    """Lists and opens runs for the pages. A typed path is only compared with what was listed."""

    def __init__(self, folders: Sequence[str], tags: Sequence[str] = ()) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._tags = tuple(tags)
        self._lock = threading.Lock()
        self._listing = Listing({}, [], [])
        self._last_listed: dict[str, dict[str, str]] = {folder: {} for folder in self._folders}
        self._stale_at = -1.0
        # By path. Whoever asks for a run that is being read waits for that reading.
        self._opening: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._open = functools.lru_cache(_MAX_OPEN_RUNS)(
            lambda path, tags: open_run(path, tags=tags or None)
        )

    def listing(self) -> Listing:
        with self._lock:
            started = time.monotonic()
            if started >= self._stale_at:
                self._listing = self._list()
                rest = _REST_PER_SECOND_OF_LISTING * (time.monotonic() - started)
                self._stale_at = time.monotonic() + max(_RELIST_SECONDS, rest)
            return self._listing

    def open(self, name: str, tags: Sequence[str] = ()) -> Run:
        """`tags` adds to the patterns that the dashboard was started with."""
        path = self._path(name)
        with self._opening[path]:
            return self._open(path, (*self._tags, *tags))

    def read_afresh(self, name: str, tags: Sequence[str] = ()) -> Run:
        """For a pass over all runs, which must not push out those that the pages have open."""
        return open_run(self._path(name), tags=(*self._tags, *tags) or None)

    def resolve(self, wanted: str) -> str:
        """The name of the run that a name or a path means. Raises `LookupError` if none does."""
        listing = self.listing()
        if wanted in listing.paths:
            return wanted
        typed = wanted.strip().strip("'\"")
        path = _spelled_out(typed)
        run_folder = path.rpartition("/")[0] if "tfevents" in Path(path).name else path
        for name, found in listing.paths.items():
            if name == typed.rstrip("/") or found in (path, run_folder):
                return name
        if hint := unknown_home(typed.replace("\0", "")):
            raise LookupError(f"There is no run at {typed!r}. {hint}")
        if any(_is_below(path, folder) for folder in listing.folders):
            below = (name for name, found in listing.paths.items() if _is_below(found, path))
            if (first := next(below, None)) is not None:
                return first
        elif any(sign in typed for sign in "/\\~") or typed.startswith("."):
            raise OutsideError(path)
        raise LookupError(f"There is no run at {typed!r} yet. Choose another in the sidebar.")

    def _path(self, name: str) -> str:
        if (path := self.listing().paths.get(name)) is None:
            raise FileNotFoundError(f"The run {name!r} is no longer there.")
        return path

    def _list(self) -> Listing:
        listing = Listing({}, [], [])
        for folder in self._folders:
            try:
                place = locate(folder)
                listing.folders.append(place.address)
                runs = find_runs(place.address)
            except (OSError, ValueError, ImportError) as error:
                # Storage that does not answer has not lost its runs.
                gone = isinstance(error, FileNotFoundError)
                waiting = f"{folder} does not exist yet. If that is the right path, a {_WAITING}"
                is_awaited = gone and not unknown_home(folder)
                listing.problems.append(waiting if is_awaited else str(error))
                listing.paths.update({} if gone else self._last_listed[folder])
                continue
            self._last_listed[folder] = {}
            if not runs:
                listing.problems.append(f"There are no runs in {place.address} yet. A {_WAITING}")
            for run in runs:
                nested = len(self._folders) > 1 and run.path != place.address
                name = f"{place.name}/{run.name}" if nested else run.name
                name = run.path if name in listing.paths else name
                listing.paths[name] = self._last_listed[folder][name] = run.path
        return listing


@functools.cache
def shared_library(folders: tuple[str, ...], tags: tuple[str, ...]) -> Library:
    """The one that the command and all sessions use. With no folder, it holds the sample runs."""
    return Library(folders or [sample_runs()], tags)


def _spelled_out(typed: str) -> str:
    """Unlike `locate`, this never connects to anything."""
    if "://" in typed:
        return typed.rstrip("/")
    return os.path.abspath(os.path.expanduser(typed.replace("\0", "")))  # noqa: PTH100, PTH111


def _is_below(path: str, folder: str) -> bool:
    return path == folder or path.startswith((f"{folder.rstrip('/')}/", f"{folder}{os.sep}"))
