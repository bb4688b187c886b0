"""Both ends of a child process that Ctrl-C spares, and that never outlives its parent.

The live checks and a notebook's dashboard each run in one.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any


class ChildProcess(subprocess.Popen[bytes]):
    """Runs `module`, which must call `follow_parent`. It imports from where this process does."""

    def __init__(
        self, module: str, *arguments: str, out: int | IO[Any], errors: int | IO[Any], **env: str
    ) -> None:
        super().__init__(
            [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments],
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=errors,
            env=os.environ | env | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            # A terminal's Ctrl-C and Jupyter's interrupt both signal the whole process group.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def send(self, message: object) -> None:
        """It must be fit for JSON. If the child has ended, it is dropped."""
        assert self.stdin
        with contextlib.suppress(OSError, ValueError):
            self.stdin.write(f"{json.dumps(message)}\n".encode())
            self.stdin.flush()

    def stop(self) -> None:
        # It holds nothing that needs saving, and this ends even a child that hangs.
        self.kill()
        assert self.stdin
        with contextlib.suppress(OSError):
            self.stdin.close()
        self.wait()


def follow_parent(receive: Callable[[Any], object]) -> list[str]:
    """Pass each message to `receive` on a thread, and end with the parent. Gives the arguments."""
    _, parent, *arguments = sys.argv
    # The pipe moves off stdin, since on Windows a read that waits there blocks the loading of DLLs.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        for line in pipe:
            receive(json.loads(line))
        os._exit(0)

    def watch() -> None:
        """A process that the parent has forked, such as a data loader, keeps the pipe open."""
        above = os.getppid()  # a launcher may stand between the two, or the parent be gone already
        with contextlib.suppress(OSError):
            while os.getppid() == above:
                os.kill(int(parent), 0)
                time.sleep(0.5)
        os._exit(0)

    for task in (listen, watch) if hasattr(os, "fork") else (listen,):
        threading.Thread(target=task, daemon=True).start()
    return arguments
