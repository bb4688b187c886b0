"""What the benchmarks share: their command line, and the Markdown table that they print."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

Side = TypeVar("Side")


class Row(NamedTuple):
    what: str
    result: str
    target: str = ""
    met: bool | None = None


# Gets an empty folder and the number of rounds.
Part = Callable[[Path, int], Iterator[Row]]


def spread(values: Sequence[float], unit: str) -> str:
    """The median, and the quartiles in brackets."""
    quartiles = statistics.quantiles(values, method="inclusive") if values[1:] else [*values] * 3
    low, middle, high = (f"{value:.2f}" if value < 10 else f"{value:.3g}" for value in quartiles)
    return f"{middle}{unit} ({low}-{high})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def at_most(what: str, values: Sequence[float], limit: float, unit: str) -> Row:
    met = round(statistics.median(values), 2) <= limit
    return Row(what, spread(values, unit), f"at most {limit:g}{unit}", met)


def take_turns(
    sides: Sequence[Side], measure: Callable[[Side], float], rounds: int
) -> dict[Side, list[float]]:
    """In alternating order, so that a noisy machine slows all sides alike."""
    results: dict[Side, list[float]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            results[side].append(measure(side))
    return results


def main(description: str | None, usual_rounds: dict[Part, int]) -> None:
    parts = {part.__name__: part for part in usual_rounds}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, help="in place of each part's own number")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part {unknown.pop()!r}: choose from {', '.join(parts)}")
    print("| What | Median (quartiles) | Target | Met |\n|---|---|---|---|")
    for part in (parts[name] for name in options.parts or parts):
        with tempfile.TemporaryDirectory() as root:
            for *cells, met in part(Path(root), options.rounds or usual_rounds[part]):
                verdict = {True: "yes", False: "**no**", None: ""}[met]
                print(f"| {' | '.join(map(str, cells))} | {verdict} |", flush=True)
