"""A dashboard in a child process, for notebooks and the demo. It never outlives its parent."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence

from gradwatch.dashboard import ADDED_FOLDERS, server
from gradwatch.dashboard.server import LOOPBACK


class Child:
    """Starts to serve `folders`, which need not exist yet, on loopback."""

    def __init__(self, folders: Sequence[str], port: int | None) -> None:
        self.port = server.choose_port(LOOPBACK, port)
        self.address = server.address(LOOPBACK, self.port)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(os.getpid()), str(self.port), *folders],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            # To interrupt a cell, Jupyter signals the kernel's whole process group.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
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
        if self._process.stdin:
            self._process.stdin.write(f"{json.dumps(folder)}\n".encode())

    def stop(self) -> None:
        # It holds nothing that needs saving, and this ends even a child that hangs.
        with self._log, self._process:
            self._process.kill()


@contextlib.contextmanager
def running_dashboard(folders: Sequence[str], port: int | None = None) -> Iterator[str]:
    """Yields the address of a `Child`."""
    child = Child(folders, port)
    try:
        child.wait_until_up()
        yield child.address
    finally:
        child.stop()


def _follow_parent(parent: int) -> None:
    # The pipe moves off stdin, since on Windows a read that waits there blocks the loading of DLLs.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        for line in pipe:
            ADDED_FOLDERS.add(json.loads(line))
        os._exit(0)

    def outlast() -> None:
        """A process that the parent has forked, such as a data loader, keeps the pipe open."""
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    # A launcher may stand between the two, as in a virtual environment on Windows.
    if os.getppid() == parent:
        threading.Thread(target=outlast, daemon=True).start()


if __name__ == "__main__":
    _follow_parent(int(sys.argv[1]))
    server.serve(sys.argv[3:], (), LOOPBACK, int(sys.argv[2]), print, print)
