"""How fast runs are read, and in how much memory: `python -m bench.reading [PART ...]`.

Each measurement runs in a fresh process, after its imports, on files that the operating system has
cached. The sides of a ratio take turns, so that a noisy machine slows both.
"""

import re
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorboard_data_server

import gradwatch as gw
from bench.table import (
    PLAIN,
    Clock,
    Row,
    Spent,
    afresh,
    at_most,
    main,
    peak_resident_bytes,
    ratios,
    slowdown,
    spread,
    take_turns,
)
from gradwatch.charts.history import History
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables import grid
from gradwatch.events.stats import DETAIL_STATS, NORM_STATS
from gradwatch.runs import find_runs, open_run, overview
from gradwatch.runs.matching import matching
from gradwatch.runs.run import snapshot
from tests import synthetic

CHAIN = [gw.ScaleGradient([(".*/bias", 2)], verbose=False), gw.GlobalNormClip(5)]


def write_run(
    folder: Path, variables: int, steps: int, block_steps: int | None = None
) -> synthetic.Attempt:
    """A run with random norms and histograms, which compress no better than real ones."""
    random = np.random.default_rng(0)
    attempt = synthetic.Attempt(folder)
    for start in range(0, steps, 500):
        norms = synthetic.steady(min(500, steps - start), variables, seed=start)
        counts = random.poisson(np.geomspace(0.001, 900, 32), (1, variables, 32))
        options = {"loss": 1.0, "details": {"histogram": counts}, "block_steps": block_steps}
        if start:
            attempt.steps(norms, **options)
        else:
            attempt.phase(norms, chain=CHAIN, **options)
    return attempt


def write_scalars(folder: Path, variables: int, steps: int, form: Callable[[float], Any]) -> None:
    """The same norms with a tag for each variable, and a record for each value."""
    tags = [f"grad_norm/{name}" for name in synthetic.layer_names(variables)]
    with synthetic.write_log(folder, {}).open("ab") as file:
        for step, norms in enumerate(synthetic.steady(steps, variables).tolist()):
            for tag, norm in zip(tags, norms, strict=True):
                file.write(synthetic.record(step, {tag: form(norm)}))


def rust_loader(folder: Path) -> float:
    """The seconds that TensorBoard's Rust loader says it took, keeping every point."""
    command = [tensorboard_data_server.server_binary(), f"--logdir={folder}", "--host=127.0.0.1"]
    command += ["--port=0", "--reload=once", "--samples-per-plugin=scalars=all", "--verbose"]
    pipes: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            for line in server.stderr or ():
                if took := re.search(r"Finished load cycle \(([\d.]+)(s|ms|µs)\)", line):
                    return float(took[1]) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[took[2]]
        finally:
            server.kill()
    raise RuntimeError("TensorBoard's data server ended before it had loaded the folder.")


def spent(action: Callable[..., object], *arguments: object) -> Spent:
    clock = Clock()
    action(*arguments)
    return clock.read()


def within(what: str, times: Sequence[Spent], limit: float) -> Row:
    row = at_most(what, [each.wall for each in times], limit, " s")
    return row._replace(cpu=spread([each.cpu for each in times], " s"))


def open_stats(folder: Path) -> float:
    return spent(lambda: open_run(folder).stats()).wall


def open_scalars(folder: Path) -> float:
    return spent(lambda: open_run(folder).scalars()).wall


def overview_and_heatmap(folder: Path) -> tuple[Spent, float]:
    def draw() -> None:
        run = open_run(folder)
        History(run).global_norm()
        grid.heatmap(Scope(run, overview.outline(run).names, "norm"))

    return spent(draw), peak_resident_bytes() / 2**20


def interactions(folder: Path) -> dict[str, Spent]:
    """What the dashboard asks of an open run, in an order that a person might."""
    run = open_run(folder)
    names = overview.outline(run).names

    def heatmap(pattern: str = ".*", stat: str = "norm", **where: Any) -> object:
        return grid.heatmap(Scope(run, tuple(matching(pattern, names)), stat, **where))

    actions = {
        "the steps table": run.steps,
        "the first heatmap": heatmap,
        "another filter": lambda: heatmap(".*/kernel"),
        "another step range": lambda: heatmap(steps=range(12_345, 43_210)),
        "a narrow step range": lambda: heatmap(steps=range(20_000, 29_000)),
        "another tap": lambda: heatmap(at="applied"),
        "a detail stat": lambda: heatmap(stat="max_abs"),
        "the update ratio": lambda: heatmap(stat="update_ratio"),
        "a distribution": lambda: overview.sampled_histograms(run, names[7]),
        "the rules table": run.rules,
    }
    return {name: spent(action) for name, action in actions.items()}


def speedup(what: str, ours: Sequence[float], theirs: Sequence[float], target: float) -> Row:
    gains = ratios(theirs, ours)
    result = f"{spread(gains, 'x')}: {spread(ours, ' s')} against {spread(theirs, ' s')}"
    return Row(what, result, f"at least {target:g}x as fast", statistics.median(gains) >= target)


def against_rust(root: Path, rounds: int) -> Iterator[Row]:
    write_run(root / "packed", 200, 5000)
    forms = {"tf.summary.scalar": synthetic.tf2_scalar, "PyTorch's add_scalar": float}
    for index, (name, form) in enumerate(forms.items()):
        folder = root / f"scalars-{index}"
        write_scalars(folder, 200, 5000, form)
        times = [
            (afresh(open_stats, root / "packed"), rust_loader(folder), afresh(open_scalars, folder))
            for _ in range(rounds)
        ]
        stats, rust, scalars = zip(*times, strict=True)
        what = f"200 variables by 5,000 steps: `stats()`, against its norms from {name}"
        yield speedup(f"{what} in the Rust loader", stats, rust, 10)
        what = f"A million points from {name}: `scalars()`, against the Rust loader"
        yield speedup(what, scalars, rust, 1)


def size(root: Path, rounds: int) -> Iterator[Row]:
    attempts = {steps: write_run(root / str(steps), 1000, steps) for steps in (10_000, 100_000)}
    turns = take_turns(
        list(attempts), lambda n: afresh(overview_and_heatmap, root / str(n)), rounds
    )
    (short, little), (long, much) = (zip(*results, strict=True) for results in turns.values())
    yield within("1,000 variables by 100,000 steps: overview and heatmap", long, 15)
    yield at_most("The same: peak memory", much, 1000, " MB")
    yield slowdown("The same: time, against 10,000 steps", {PLAIN: short, "long": long}, "long", 11)
    yield at_most("The same: memory, against 10,000 steps", ratios(much, little), 3, "x")
    runs = {steps: open_run(root / str(steps)) for steps in attempts}
    growth = []
    for _ in range(rounds * 3):
        for attempt in attempts.values():
            attempt.steps(synthetic.steady(100, 1000))
        early, late = (spent(run.refresh).wall for run in runs.values())
        growth.append(late / early)
    yield at_most("`refresh()` of 100 new steps: after 100,000, against 10,000", growth, 2, "x")


def one_and_all(folder: Path) -> tuple[float, float]:
    """One variable's stats, and the time that it takes only to unpack those of all variables."""
    run = open_run(folder)
    stretches = snapshot(run).source.stretches

    def unpack_all() -> None:
        for stretch in stretches:
            stretch.read("raw", (*NORM_STATS, *DETAIL_STATS))

    return spent(run.stats, "dense_7/kernel").wall, spent(unpack_all).wall


def one_variable(root: Path, rounds: int) -> Iterator[Row]:
    write_run(root, 400, 500_000)
    one, whole = zip(*(afresh(one_and_all, root) for _ in range(rounds)), strict=True)
    what = "400 variables by 500,000 steps: one variable's `stats()`, against unpacking all"
    yield speedup(what, one, whole, 5)


def listing(root: Path, rounds: int) -> Iterator[Row]:
    file = write_run(root / "0", 200, 5000).path
    for index in range(1, 200):
        (root / str(index)).mkdir()
        (root / str(index) / file.name).hardlink_to(file)
    yield within("Listing 200 runs", [spent(find_runs, root) for _ in range(rounds)], 1)


def viewing(root: Path, rounds: int) -> Iterator[Row]:
    # A block is written at least every two seconds, so slow training makes many small ones.
    for pace, block_steps in {"fast training": None, "two steps a second": 4}.items():
        write_run(root / pace, 500, 50_000, block_steps)
        times = [afresh(interactions, root / pace) for _ in range(rounds)]
        for name in times[0]:
            what = f"500 variables by 50,000 steps, {pace}: {name}"
            yield within(what, [each[name] for each in times], 1)


if __name__ == "__main__":
    main(
        __doc__,
        {against_rust: 5, size: 5, one_variable: 5, listing: 5, viewing: 5},
        quick={viewing: 1},
    )
