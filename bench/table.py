"""What the benchmarks share: their clocks, their command line, and the table that they print."""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

Side = TypeVar("Side")
Result = TypeVar("Result")
# Two sides that do the same, each with a model of its own. Their ratio is the noise floor.
PLAIN, AGAIN = "plain", "plain again"


class Row(NamedTuple):
    what: str
    result: str
    target: str = ""
    met: bool | None = None
    cpu: str = ""
    noise: str = ""


# Gets an empty folder and the number of rounds.
Part = Callable[[Path, int], Iterator[Row]]


class Spent(NamedTuple):
    """Seconds on the wall, and on the processor for all threads of this process."""

    wall: float
    cpu: float

    def per(self, steps: int) -> "Spent":
        return Spent(self.wall / steps, self.cpu / steps)


class Clock:
    """Starts when it is made."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def read(self) -> Spent:
        return Spent(time.perf_counter() - self._wall, time.process_time() - self._cpu)


def resident_bytes(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10


def peak_resident_bytes() -> int:
    """Of this process. `getrusage` would give its parent's, if that was more."""
    return resident_bytes("VmHWM")


def afresh(function: Callable[..., Result], *arguments: object) -> Result:
    """Call it in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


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


def slowdown(
    what: str,
    times: Mapping[str, Sequence[Spent]],
    side: str,
    limit: float | None = None,
    against: str = PLAIN,
) -> Row:
    """One side against another, on both clocks. The wall clock decides if `limit` is met."""

    def by(clock: str, ours: str, theirs: str) -> list[float]:
        return ratios(*([getattr(spent, clock) for spent in times[s]] for s in (ours, theirs)))

    wall = by("wall", side, against)
    row = Row(what, spread(wall, "x")) if limit is None else at_most(what, wall, limit, "x")
    noise = _with_margin(by("wall", AGAIN, PLAIN)) if AGAIN in times else ""
    return row._replace(cpu=_with_margin(by("cpu", side, against)), noise=noise)


def _with_margin(values: Sequence[float]) -> str:
    """The median, and half the width of its 95% confidence interval, from the order statistics."""
    ordered = sorted(values)
    cut = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))))
    return f"{statistics.median(values):.2f}x ±{(ordered[-1 - cut] - ordered[cut]) / 2:.2f}"


def take_turns(
    sides: Sequence[Side], measure: Callable[[Side], Result], rounds: int
) -> dict[Side, list[Result]]:
    """In alternating order, so that a noisy machine slows all sides alike.

    Many short turns tell more than a few long ones. But a median drops what happens only in some
    turns, so each must hold its share of detail steps, fetching and writing.
    """
    results: dict[Side, list[Result]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            results[side].append(measure(side))
    return results


def main(
    description: str | None,
    usual_rounds: Mapping[Part, int],
    quick: Mapping[Part, int] | None = None,
) -> None:
    """`quick` has the parts that `--quick` runs, with their rounds. They need not be usual ones."""
    quick = quick or {}
    parts = {part.__name__: part for part in (*usual_rounds, *quick)}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, help="in place of each part's own number")
    parser.add_argument("--quick", action="store_true", help="the main parts, in fewer rounds")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part {unknown.pop()!r}: choose from {', '.join(parts)}")
    rounds = {**usual_rounds, **quick} if options.quick else {**quick, **usual_rounds}
    chosen = [parts[name] for name in options.parts] or (quick if options.quick else usual_rounds)
    print("| What | Median (quartiles) | CPU time | Plain against plain | Target | Met |")
    print("|---|---|---|---|---|---|")
    for part in chosen:
        with tempfile.TemporaryDirectory() as root:
            for row in part(Path(root), options.rounds or rounds[part]):
                verdict = {True: "yes", False: "**no**", None: ""}[row.met]
                cells = row.what, row.result, row.cpu, row.noise, row.target, verdict
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
