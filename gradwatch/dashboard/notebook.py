"""`show`: the live dashboard in a notebook cell."""

import contextlib
import html
import sys
import threading
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from gradwatch.dashboard.child import Child
from gradwatch.runs.foreign.user_tags import user_conventions
from gradwatch.runs.storage.places import PathLike, locate

_lock = threading.Lock()
_child: Child | None = None
_folders: dict[str, None] = {}


class Dashboard:
    """What `show` returns. `url` opens it in a tab of its own, and a later cell can display it."""

    def __init__(self, url: str, height: int) -> None:
        self.url, self._height = url, height
        self._shown_in: object = None

    def __repr__(self) -> str:
        return f"<gradwatch dashboard at {self.url}>"

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return (
            f'<iframe src="{url}" title="gradwatch" width="100%" height="{self._height}" '
            f'style="border: 0"></iframe><a href="{url}" target="_blank">Open in a new tab</a>'
        )

    def _ipython_display_(self) -> None:
        """Once in a cell, though `show` displays it and it may then be the cell's value too."""
        shell = _shell()
        cell = getattr(shell, "parent_header", {}).get("msg_id") or shell.execution_count
        if cell != self._shown_in:
            self._shown_in = cell
            shell.display_pub.publish({"text/html": self._repr_html_(), "text/plain": repr(self)})


def show(
    logdir: PathLike, *, tags: str | Sequence[str] = (), height: int = 800, port: int | None = None
) -> Dashboard:
    """Show the live dashboard in this notebook cell. Outside a notebook, print its URL.

    `logdir` is a run, a folder of runs or a URL, and need not exist yet. `tags` are patterns for
    another tool's log, and `height` is in pixels. All calls share one server, which listens on
    127.0.0.1, at `port` or else a free one, and ends with this process.
    """
    if not isinstance(height, int) or height <= 0:
        raise ValueError(f"height is a number of pixels, such as 800, but got {height!r}.")
    if port is not None and not (isinstance(port, int) and 0 <= port < 65536):
        raise ValueError(f"port is a number up to 65535, such as 8501, but got {port!r}.")
    if not (isinstance(tags, str | list | tuple) and all(isinstance(tag, str) for tag in tags)):
        raise TypeError(f"tags needs patterns such as 'my_norms/<var>=rms', but got {tags!r}.")
    user_conventions(tags or None)
    folder = locate(logdir).address
    with _lock:
        address = _serving(folder, port)
    view = urlencode({"folder": folder, "tag": tags}, doseq=True, safe="/")
    dashboard = Dashboard(f"{address}/?{view}", height)
    if hasattr(_shell(), "kernel"):
        dashboard._ipython_display_()
    else:
        print(f"Showing {folder} at {dashboard.url} (for as long as this program runs)")
    return dashboard


def _serving(folder: str, port: int | None) -> str:
    global _child
    _folders[folder] = None
    if _child and port and port != _child.port:
        moved = Child(list(_folders), port)
        _child.stop()
        _child = moved
    elif _child and not _child.is_alive():
        _child.stop()
        # On its old port, the cells that show it come back to life too.
        old_port, _child = _child.port, None
        with contextlib.suppress(OSError):
            _child = Child(list(_folders), old_port)
    _child = _child or Child(list(_folders), port or 0)
    _child.wait_until_up()
    _child.add(folder)
    return _child.address


def _shell() -> Any:
    """IPython's, or None. Asking imports nothing."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
