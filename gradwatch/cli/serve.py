"""`gradwatch serve`: the dashboard."""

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
    with bad_input_exits():
        port = server.choose_port(host or server.LOOPBACK, port)
        _check(folders or [], tag or [])
    host = host or server.LOOPBACK
    if not server.is_loopback(host):
        say(f"Anyone who can reach {host} can now read these runs: there is no password.")
    what = ", ".join(folders) if folders else "the sample runs"
    threading.Thread(target=_announce, args=(what, host, port), daemon=True).start()

    from streamlit.web.cli import main as streamlit

    arguments = server.streamlit_arguments(folders or [], tag or [], host, port)
    streamlit(arguments, prog_name="streamlit", standalone_mode=False)


def _check(folders: list[str], tags: list[str]) -> None:
    """An empty folder is fine, since training may be about to start. A missing one is a typo."""
    # Imported here, so that `gradwatch --help` does not wait for pandas.
    from gradwatch.runs import find_runs

    for folder in folders or [server.sample_runs()]:
        if not find_runs(folder, tags=tags or None):
            say(f"There are no runs in {folder} yet. The dashboard will show them as they start.")


def _announce(what: str, host: str, port: int) -> None:
    while not server.answers(host, port):
        time.sleep(0.02)
    say(f"Showing {what} at {server.address(host, port)} (Ctrl-C stops it)", err=False)
    # The browser takes a second to load its scripts. The first page then need not wait for these.
    from gradwatch.charts import style

    style.nothing("", "").to_json()
