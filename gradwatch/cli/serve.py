"""`gradwatch serve`: the dashboard."""

import os
from typing import Annotated

import typer

from gradwatch.cli.usage import Port, Tags, bad_input_exits, say, warn
from gradwatch.dashboard import pages, server


def serve(
    folders: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIR]...",
            help="Runs, folders of runs, or URLs. By default, the sample runs.",
            show_default=False,
        ),
    ] = None,
    port: Port = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = server.LOOPBACK,
    tag: Tags = None,
) -> None:
    """Open the dashboard on a folder of runs, and follow those that are still training."""
    # To a socket, an empty host means every interface.
    folders, tags, host = folders or [], tag or [], host or server.LOOPBACK
    with bad_input_exits():
        port = server.choose_port(host, port)
        # To look for runs here loads pandas, and delays the start. A local folder needs no check.
        if tags or not all(map(os.path.isdir, folders)):
            from gradwatch.runs import find_runs

            # An empty folder is fine, as training may be about to start. A missing one is a typo.
            for folder in folders or [pages.sample_runs()]:
                find_runs(folder, tags=tag)
        if not server.is_loopback(host):
            warn(f"Anyone who can reach {host} can now read these runs: there is no password.")
        server.serve(folders, tags, host, port, say, warn)
