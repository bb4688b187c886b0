"""Fills caches with what the pages will ask for, while the browser is loading or drawing.

What goes wrong here goes wrong again on the page, which says so.
"""

import contextlib
import functools
import threading

from gradwatch.charts.history import History
from gradwatch.charts.rules import clipping
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables import close_up, grid
from gradwatch.dashboard.library import Library
from gradwatch.runs import overview

# The browser is still drawing for about this long after the server has sent a page.
_DRAWING_SECONDS = 1


def prepare_first_page(library: Library) -> None:
    with contextlib.suppress(OSError, ValueError):
        for name in library.listing().names[:1]:
            History(library.open(name)).global_norm().to_json()


@functools.cache
def prepare_other_pages_soon(library: Library, name: str, tags: tuple[str, ...]) -> None:
    """Once for each run, in the background."""
    timer = threading.Timer(_DRAWING_SECONDS, prepare_other_pages, (library, name, tags))
    timer.daemon = True
    timer.start()


def prepare_other_pages(library: Library, name: str, tags: tuple[str, ...] = ()) -> None:
    """Read what the other pages open with. Nothing is downloaded on the chance of a click."""
    listing = library.listing()
    with contextlib.suppress(OSError, ValueError):
        if listing.is_local(name):
            run = library.open(name, tags)
            outline = overview.outline(run)
            if outline.variables:
                scope = Scope(run, outline.names, outline.size_stat)
                grid.heatmap(scope)
                close_up.distribution(scope, scope.largest())
            clipping.norms_at_clip(run)
        if (other := listing.neighbour(name)) and listing.is_local(other):
            library.open(other, tags).steps()
