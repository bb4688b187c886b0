"""Serves the dashboard from this process, and tells whether one answers."""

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

from gradwatch.dashboard import IMPORTING
from gradwatch.dashboard.pages import streamlit_app

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8501
START_SECONDS = 120

Say = Callable[[str], None]


def serve(
    folders: Sequence[str], tags: Sequence[str], host: str, port: int, say: Say, warn: Say
) -> None:
    """Serve until a signal comes. `say` gets the address, and `warn` any trouble."""
    # Nothing needs saving, and an orderly stop would wait for ever on a stalled browser.
    for sign in (signal.SIGINT, signal.SIGTERM):
        signal.signal(sign, lambda *_: os._exit(0))
    # Imports make much that lasts, and little garbage.
    gc.disable()
    # Nothing here multiplies matrices, and NumPy's idle threads would spin while it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Each piece of a reply waits this long for a busy thread.
    sys.setswitchinterval(0.001)

    import uvicorn

    from gradwatch.dashboard.front import Front

    front, listener = Front(), _listen(host, port)
    config = uvicorn.Config(
        front, loop="asyncio", lifespan="off", log_level="warning", ws_per_message_deflate=False
    )
    # Loaded here, since two threads that import at once can each get half a module.
    config.load()
    web = threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True)
    web.start()
    what = ", ".join(folders) or "the sample runs"
    say(f"Showing {what} at {address(host, port)} (Ctrl-C stops it)")
    threading.Thread(target=_warn_unless_up, args=(host, port, warn), daemon=True).start()

    # A visitor may connect from here on, and will wait for the rest.
    with IMPORTING:
        front.streamlit.set_result(streamlit_app(folders, tags, host, port, _names(host)))
        from gradwatch.dashboard import library, prefetch
    gc.freeze()
    gc.enable()
    runs = library.shared_library(tuple(folders), tuple(tags))
    for problem in runs.listing().problems:
        warn(problem)
    prefetch.prepare_first_page(runs)
    while web.is_alive():
        # On Windows, a wait with no end would keep Ctrl-C out.
        web.join(0.5)
    raise OSError("The dashboard's web server has stopped.")


def choose_port(host: str, port: int | None) -> int:
    """`port` if it is free. With none, the default, or any free one if that is taken."""
    try:
        with _listen(host, DEFAULT_PORT if port is None else port) as listener:
            return int(listener.getsockname()[1])
    except OSError:
        if port is None:
            return choose_port(host, 0)
        raise


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address(host: str, port: int) -> str:
    name = _reachable(host)
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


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


def _warn_unless_up(host: str, port: int, warn: Say) -> None:
    # It is left running, since a firewall may keep out only this machine.
    if not comes_up(host, port):
        warn(
            f"The dashboard has not answered at {address(host, port)} in {START_SECONDS} s. If a "
            "browser cannot open it either, stop it with Ctrl-C, and try another --host or --port."
        )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        what, option = (f"port {port} of {host}", "--port") if port else (host, "--host")
        raise OSError(f"Cannot listen on {what}: {cause}. Choose another {option}.") from None
    # Or each small reply would wait 40 ms. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _names(host: str) -> list[str]:
    """Beyond loopback there is no telling under which names people will reach this machine."""
    return [*dict.fromkeys([host, LOOPBACK, "localhost", "::1"])] if is_loopback(host) else ["*"]


def _reachable(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
