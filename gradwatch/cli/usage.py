"""How commands speak, and how they answer bad input."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

Tags = Annotated[
    list[str] | None,
    typer.Option("--tag", help="Another tool's gradient tags, such as 'norms/<var>'. Repeatable."),
]


def say(message: str, *, err: bool = True) -> None:
    """Control characters are spelled out, so that a name in a file cannot drive the terminal."""
    spelled = (
        repr(character)[1:-1] if not character.isprintable() else character for character in message
    )
    typer.echo("".join(spelled), err=err)


@contextlib.contextmanager
def bad_input_exits() -> Iterator[None]:
    """One message and exit code 2, instead of a traceback."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        say(f"Error: {error}")
        raise typer.Exit(2) from None
