"""`gradwatch serve`: the dashboard."""

import inspect
import os
import threading
import time
from typing import Annotated

import typer

from gradwatch.cli import server
from gradwatch.cli.usage import Tags, bad_input_exits, say


def serve(
    folders: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIR]...",
            help="Runs, folders of runs, or URLs. By default, the sample runs.",
            show_default=False,
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="By default 8501, or a free one if that is taken."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = server.LOOPBACK,
    tag: Tags = None,
) -> None:
    """Open the dashboard on a folder of runs, and follow those that are still training."""
    # To a socket, an empty host means every interface.
    folders, tags, host = folders or [], tag or [], host or server.LOOPBACK
    with bad_input_exits():
        port = server.choose_port(host, port)
        # A closer look needs pandas. For plain folders that can load while the browser does.
        if tags or not all(map(os.path.isdir, folders)):
            _check(folders, tags)
    if not server.is_loopback(host):
        say(f"Anyone who can reach {host} can now read these runs: there is no password.")
    threading.Thread(target=_announce, args=(folders, host, port), daemon=True).start()

    from streamlit.web.cli import main as streamlit

    arguments = server.streamlit_arguments(folders, tags, host, port)
    streamlit(arguments, prog_name="streamlit", standalone_mode=False)


def _check(folders: list[str], tags: list[str]) -> None:
    """An empty folder is fine, since training may be about to start. A missing one is a typo."""
    from gradwatch.runs import find_runs

    for folder in folders or [server.sample_runs()]:
        find_runs(folder, tags=tags or None)


def _announce(folders: list[str], host: str, port: int) -> None:
    while not server.answers(host, port):
        time.sleep(0.02)
    what = ", ".join(folders) or "the sample runs"
    say(f"Showing {what} at {server.address(host, port)} (Ctrl-C stops it)", err=False)
    # The browser takes a second to load its scripts. The first page then need not wait for these.
    from gradwatch.charts import style
    from gradwatch.cli.library import Library

    for problem in Library(folders).listing().problems:
        say(problem)
    style.nothing("", "").to_json()
    # Streamlit's first element calls this, and its first call looks up the file of every module.
    inspect.stack()
