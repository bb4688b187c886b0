"""What the commands share: their arguments, their messages, and exit code 2 for bad input."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradwatch.events.untrusted import printable

if TYPE_CHECKING:
    from gradwatch.runs import Run

RunsPath = Annotated[str, typer.Argument(help="A run, a folder of runs, or a URL.")]
Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="By default 8501, or a free one if that is taken."),
]
Tags = Annotated[
    list[str] | None,
    typer.Option(
        "--tag",
        metavar="PATTERN",
        help="Another tool's gradient tags, such as 'norms/<var>'. Repeatable.",
    ),
]


def say(message: str) -> None:
    """Control characters are spelled out, so that a name in a file cannot drive the terminal."""
    typer.echo(printable(message))


def warn(message: str) -> None:
    """As `say`, but to stderr."""
    typer.echo(printable(message), err=True)


@contextlib.contextmanager
def bad_input_exits() -> Iterator[None]:
    """One message and exit code 2, instead of a traceback."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        warn(f"Error: {error}")
        raise typer.Exit(2) from None


def runs_at(path: str, tags: list[str] | None) -> list["Run"]:
    """As `find_runs`, but it is an error to find none."""
    from gradwatch.runs import find_runs

    if runs := find_runs(path, tags=tags):
        return runs
    raise FileNotFoundError(f"There are no event files in {path} or below it.")


def file_to_write(output: Path) -> Path:
    """Checked before the work starts, which may take minutes."""
    from gradwatch.runs.storage.places import unknown_home

    # Unlike its pathlib namesake, this accepts an unknown ~user.
    target = Path(os.path.expanduser(output))  # noqa: PTH111
    try:
        target.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise OSError(
                f"Cannot write {output}: a symbolic link on the way leads back to itself. "
                "Correct the link."
            ) from None
    if target.is_dir() or not target.parent.is_dir():
        fix = f"Name a file in a local folder that exists. {unknown_home(str(output)) or ''}"
        raise OSError(f"Cannot write {output}. {fix}".strip())
    return target
