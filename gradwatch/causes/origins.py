"""An `Origin` in words."""

from pathlib import PurePath

from gradwatch.chain.problems import listing
from gradwatch.events.inspections import Origin


def part(origin: Origin) -> str:
    """The layer, or else `the inputs`, `the backward pass` and so on."""
    return origin.layer or f"the {origin.where}{' pass' * origin.where.endswith('ward')}"


def file_and_line(origin: Origin) -> str:
    return f"{PurePath(origin.file).name}:{origin.line}" if origin.file and origin.source else ""


def place(origin: Origin) -> str:
    """` in layer encoder/gain (model.py:41)`, or as much of that as is known."""
    words = (
        f" in layer {origin.layer}" if origin.layer else " in the loss" * (origin.where == "loss")
    )
    return f"{words} ({line})" if (line := file_and_line(origin)) else words


def sentence(origin: Origin, step: int) -> str:
    """`Step 1,204: log of a negative number in layer gain (model.py:41), in row 5 of ...`."""
    rows = f", in row{'s' * (len(origin.rows) > 1)} {listing(origin.rows)} of the batch"
    return f"Step {step:,}: {origin.cause}{place(origin)}{rows * bool(origin.rows)}."
