"""The process in which `gradwatch.live` checks the runs that this one records.

There, the checks never hold Python's lock against training, and no fault of theirs can reach it.
"""

import contextlib
import pickle
import subprocess
import threading
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from gradwatch._children import ChildProcess
from gradwatch.causes.finding import Finding

_SECONDS_FOR_THE_LAST_CHECK = 60
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Checker:
    """Calls `tell` with each warning or error, once, and `warn` if checking breaks.

    Both are called on a thread of its own.
    """

    def __init__(self, tell: Callable[[Finding], None], warn: Callable[[str], None]) -> None:
        for package in ("pandas", "fsspec"):
            if not find_spec(package):
                raise ModuleNotFoundError(
                    f"Checking a run while it trains needs {package}, which is not installed. "
                    "Install gradwatch again without --no-deps.",
                    name=package,
                )
        self._tell, self._warn = tell, warn
        self._folders: set[Path] = set()
        self._is_closed = False
        self._process = ChildProcess(
            "gradwatch.live", out=subprocess.PIPE, errors=subprocess.DEVNULL, **_ONE_THREAD
        )
        self._listener = threading.Thread(target=self._listen, name="gradwatch checks", daemon=True)
        self._listener.start()

    def follow(self, folder: Path, first_step: int) -> None:
        """Check the newest attempt in `folder`, from that step on."""
        if folder not in self._folders:
            self._folders.add(folder)
            self._process.send([str(folder.absolute()), int(first_step)])

    def finish(self) -> None:
        """Check the runs once more, as ones that have ended, and close."""
        try:
            if self._folders and not self._is_closed:
                self._process.send(None)
                self._listener.join(_SECONDS_FOR_THE_LAST_CHECK)
                if self._listener.is_alive():
                    self._warn("gradwatch's last check took too long. Run `gradwatch check`.")
        finally:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._process.stop()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies, contextlib.suppress(EOFError, pickle.PickleError):
            while reply := pickle.load(replies):
                if isinstance(reply, Finding):
                    self._tell(reply)
                else:
                    self._warn(reply)
            return
        if not self._is_closed:
            self._process.kill()
            self._warn(
                f"gradwatch's checks ended with exit code {self._process.wait()}. Training and "
                "recording go on, but no finding will be told, or stop the run. To see why, run "
                "`gradwatch check` on the run."
            )
