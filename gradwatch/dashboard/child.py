"""A dashboard in a child process, for notebooks and the demo. It never outlives its parent."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence

from gradwatch._children import ChildProcess, follow_parent
from gradwatch.dashboard import ADDED_FOLDERS, server
from gradwatch.dashboard.server import LOOPBACK


class Child:
    """Starts to serve `folders`, which need not exist yet, on loopback."""

    def __init__(self, folders: Sequence[str], port: int | None) -> None:
        self.port = server.choose_port(LOOPBACK, port)
        self.address = server.address(LOOPBACK, self.port)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = ChildProcess(
            __name__, str(self.port), *folders, out=self._log, errors=self._log
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_up(self) -> None:
        if not server.comes_up(LOOPBACK, self.port, self.is_alive):
            self._log.seek(0)
            said = self._log.read()[-500:]
            self.stop()
            raise OSError(f"The dashboard does not answer. {said}".strip())

    def add(self, folder: str) -> None:
        """Let it show one more folder, to those whose URL has that as its `folder`."""
        self._process.send(folder)

    def stop(self) -> None:
        with self._log:
            self._process.stop()


@contextlib.contextmanager
def running_dashboard(folders: Sequence[str], port: int | None = None) -> Iterator[str]:
    """Yields the address of a `Child`."""
    child = Child(folders, port)
    try:
        child.wait_until_up()
        yield child.address
    finally:
        child.stop()


if __name__ == "__main__":
    port, *folders = follow_parent(ADDED_FOLDERS.add)
    server.serve(folders, (), LOOPBACK, int(port), print, print)
