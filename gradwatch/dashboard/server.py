"""Runs Streamlit on `app/`, in this process."""

import contextlib
import gc
import http.client
import ipaddress
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gradwatch.dashboard import IMPORTING

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8501
START_SECONDS = 120
_STOP_SECONDS = 3

Say = Callable[[str], None]


def serve(
    folders: Sequence[str], tags: Sequence[str], host: str, port: int, say: Say, warn: Say
) -> None:
    """Serve until a signal comes. `say` gets the address, and `warn` any trouble."""

    def greet() -> None:
        """Print the address, and get the first page ready while the browser loads its scripts."""
        try:
            # It is left running, since a firewall may keep out only this machine.
            if not comes_up(host, port):
                warn(
                    f"The dashboard has not answered at {address(host, port)} in "
                    f"{START_SECONDS} s. If a browser cannot open it either, stop it with "
                    "Ctrl-C, and try another --host or --port."
                )
                return
            what = ", ".join(folders) or "the sample runs"
            say(f"Showing {what} at {address(host, port)} (Ctrl-C stops it)")
            with IMPORTING:
                from gradwatch.dashboard import library, prefetch
        finally:
            gc.freeze()
            gc.enable()
        runs = library.shared_library(tuple(folders), tuple(tags))
        for problem in runs.listing().problems:
            warn(problem)
        prefetch.prepare_first_page(runs)

    # Imports make much that lasts and little garbage. `greet` turns collection on again.
    gc.disable()
    # Streamlit sends a script in many pieces, each of which waits this long for a busy thread.
    sys.setswitchinterval(0.001)
    threading.Thread(target=greet, daemon=True).start()
    _exit_soon_after_a_signal()

    from streamlit.web.cli import main as streamlit

    streamlit(_arguments(folders, tags, host, port), prog_name="streamlit", standalone_mode=False)


def sample_runs() -> str:
    return str(_installed("_sample_runs"))


def choose_port(host: str, port: int | None) -> int:
    """`port` if it is free. With none, the default, or any free one if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    wanted = DEFAULT_PORT if port is None else port
    try:
        with socket.create_server((host, wanted), family=family) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        if port is None:
            return choose_port(host, 0)
        cause = (error.strerror or str(error)).partition(" (")[0]
        what, option = (f"port {port} of {host}", "--port") if port else (host, "--host")
        raise OSError(f"Cannot listen on {what}: {cause}. Choose another {option}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address(host: str, port: int) -> str:
    name = _reachable(host)
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


def _arguments(folders: Sequence[str], tags: Sequence[str], host: str, port: int) -> list[str]:
    """What follows `streamlit`. Flags outrank the environment and the user's own config files."""
    # Beyond loopback there is no telling under which names people will reach this machine.
    hosts = dict.fromkeys([host, LOOPBACK, "localhost", "::1"]) if is_loopback(host) else ["*"]
    return [
        "run",
        str(_installed("_app") / "streamlit_app.py"),
        f"--server.address={host}",
        f"--server.port={port}",
        *(f"--server.allowedHosts={name}" for name in hosts),
        "--server.headless=true",
        "--server.baseUrlPath=",
        "--browser.gatherUsageStats=false",
        "--logger.hideWelcomeMessage=true",
        "--logger.level=warning",
        "--",
        *(f"--logdir={folder}" for folder in folders),
        *(f"--tag={tag}" for tag in tags),
    ]


def answers(host: str, port: int) -> bool:
    """Asks directly, since `urllib` would go through the user's proxy."""
    with contextlib.closing(http.client.HTTPConnection(_reachable(host), port, timeout=2)) as line:
        try:
            line.request("GET", "/_stcore/health")
            return line.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def comes_up(host: str, port: int, is_alive: Callable[[], bool] = lambda: True) -> bool:
    """Wait until the server answers, ends or runs out of time."""
    deadline = time.monotonic() + START_SECONDS
    while not answers(host, port):
        if not is_alive() or time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _exit_soon_after_a_signal() -> None:
    """Streamlit's own stop waits for ever on a stalled browser, and fails if stdout is closed.

    It also replaces our signal handlers, so this learns of a signal from Python's wake-up socket.
    """
    # Streamlit runs on uvloop if it can import it, and uvloop would take the wake-up socket too.
    sys.modules["uvloop"] = None  # type: ignore[assignment]
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())

    def wait() -> None:
        with reader, writer:
            while reader.recv(1)[0] not in (signal.SIGINT, signal.SIGTERM):
                pass
            time.sleep(_STOP_SECONDS)
            os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _reachable(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


def _installed(name: str) -> Path:
    """A folder that lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    inside = package / name
    return inside if inside.is_dir() else package.parent / name.removeprefix("_")
