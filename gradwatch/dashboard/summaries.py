"""Summarizes a library's runs in the background, so that the Runs page need not wait for all."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator

from gradwatch.comparing.summary import Summary, summary_of, unreadable
from gradwatch.dashboard.library import Library
from gradwatch.runs.storage.discovery import list_folder
from gradwatch.runs.storage.places import locate

# Work stops this long after the page last asked, since it slows the other pages.
_PATIENCE_SECONDS = 10
# Runs that keep growing are read again only so often.
_REST_PER_SECOND_OF_WORK = 4
_FEW_RUNS = 20
# The threads that are drawing a page.
_DRAWING: set[int] = set()


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Work waits meanwhile. Beside a busy thread, each read of a file waits for the interpreter."""
    _DRAWING.add(threading.get_ident())
    try:
        yield
    finally:
        _DRAWING.discard(threading.get_ident())


class Summaries:
    """A run is read again only if its files have changed. One is open at a time."""

    def __init__(self, library: Library, tags: tuple[str, ...]) -> None:
        self._library, self._tags = library, tags
        # By path: the listing of its files, and what they held.
        self._known: dict[str, tuple[object, Summary]] = {}
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None
        self._asked = self._due = 0.0
        self._version = 0

    def version(self) -> int:
        """It goes up whenever a summary changes. To ask is to keep the work going."""
        paths = self._library.listing().paths.values()
        with self._lock:
            self._asked = time.monotonic()
            is_idle = not (self._worker and self._worker.is_alive())
            if is_idle and (self._asked >= self._due or not self._known.keys() >= set(paths)):
                self._worker = threading.Thread(target=self._work, daemon=True)
                self._worker.start()
        return self._version

    def by_name(self, wait: float) -> tuple[int, dict[str, Summary]]:
        """The version and the summaries, after at most `wait` seconds if few are to come.

        A run that has not had its turn has an empty one.
        """
        self.version()
        own = _DRAWING & {threading.get_ident()}
        _DRAWING.difference_update(own)
        if self._worker and len(self._library.listing().paths) - len(self._known) <= _FEW_RUNS:
            self._worker.join(wait)
        _DRAWING.update(own)
        version, paths = self._version, self._library.listing().paths
        waiting = (None, Summary())
        return version, {name: self._known.get(path, waiting)[1] for name, path in paths.items()}

    def _work(self) -> None:
        paths = self._library.listing().paths
        self._known = {path: self._known[path] for path in paths.values() if path in self._known}
        repeated = 0.0
        for name, path in sorted(paths.items(), key=lambda item: item[1] in self._known):
            while _DRAWING and time.monotonic() < self._asked + _PATIENCE_SECONDS:
                time.sleep(0.02)
            started, was_known = time.monotonic(), path in self._known
            if started > self._asked + _PATIENCE_SECONDS:
                return
            self._update(name, path)
            repeated += (time.monotonic() - started) * was_known
        self._due = time.monotonic() + _REST_PER_SECOND_OF_WORK * repeated

    def _update(self, name: str, path: str) -> None:
        old_files, old = self._known.get(path, (None, None))
        files = None
        try:
            if (files := _files_at(path)) == old_files:
                return
            summary = summary_of(self._library.read_afresh(name, self._tags))
        except (OSError, ValueError) as error:
            # Storage that does not answer has not lost what was read.
            files, summary = None, old or unreadable(str(error))
        except Exception as error:
            logging.getLogger("gradwatch").exception("A run could not be summarized")
            summary = unreadable(f"{type(error).__name__}: {error}")
        # The same files may read better when their storage is back.
        may_pass = summary.verdict == "unreadable" or summary.first_finding == "damaged_file"
        self._known[path] = None if may_pass and "://" in path else files, summary
        self._version += summary != old


@functools.lru_cache(4)
def shared_summaries(library: Library, tags: tuple[str, ...]) -> Summaries:
    return Summaries(library, tags)


def _files_at(path: str) -> object:
    place = locate(path)
    with place.explained():
        entry = place.entry()
        if not entry.is_folder:
            return entry
        listing = list_folder(place)
        return listing.members, listing.unwritten
