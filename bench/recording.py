"""What recording costs: `python -m bench.recording [PART ...]`.

The sides of a ratio take turns, in alternating order, so that a noisy machine slows both. A result
is the median of the rounds' ratios, with their quartiles in brackets.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import keras
import tensorflow as tf

import gradwatch as gw
from bench import models
from bench.models import Workload
from bench.variants import RIVALS, Trial, chain
from tests.training.counting import counted_copies, ops_in

Row = tuple[str, str, str, bool | None]

_SECONDS_A_TURN = 1.0
_DETAIL_EVERY = 10


def spread(ratios: Sequence[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f}x ({low:.2f}-{high:.2f})"


def ratio_row(
    what: str, ours: Sequence[float], theirs: Sequence[float], target: float | None
) -> Row:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    if target is None:
        return what, spread(ratios), "", None
    return what, spread(ratios), f"{target}x", round(statistics.median(ratios), 2) <= target


def race(
    workload: Workload, variants: Sequence[str], xla: bool, root: Path, rounds: int
) -> dict[str, list[float]]:
    trials = {variant: Trial(workload, variant, xla, root) for variant in variants}
    lengths = {}
    for variant, trial in trials.items():
        trial.first_step()
        periods = round(_SECONDS_A_TURN / trial.seconds_a_step(5) / _DETAIL_EVERY)
        lengths[variant] = max(1, periods) * _DETAIL_EVERY
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    for turn in range(rounds):
        for variant in variants[:: -1 if turn % 2 else 1]:
            times[variant].append(trials[variant].seconds_a_step(lengths[variant]))
    return times


def steps(root: Path, rounds: int) -> Iterator[Row]:
    targets = [
        (models.CNN, 1.03),
        (models.TRANSFORMER, 1.03),
        (models.MLP, 1.15),
        (models.TINY, 1.15),
    ]
    for workload, target in targets:
        with_chain = workload in (models.CNN, models.TRANSFORMER)
        variants = ["plain", "callback", "own clip", "chain"][: 4 if with_chain else 2]
        for xla in (False, True):
            times = race(workload, variants, xla, root, rounds)
            plain = statistics.median(times["plain"]) * 1e3
            name = f"{workload.name}{', XLA' * xla} ({plain:.3g} ms a step)"
            yield ratio_row(f"{name}: callback", times["callback"], times["plain"], target)
            if with_chain:
                yield ratio_row(f"{name}: chain", times["chain"], times["own clip"], 1.08)


def rivals(root: Path, rounds: int) -> Iterator[Row]:
    """Without XLA, under which none of them works."""
    for workload in (models.CNN, models.TRANSFORMER, models.MLP, models.TINY):
        times = race(workload, ["plain", *RIVALS], False, root, 3)
        for rival in RIVALS:
            yield ratio_row(f"{workload.name}: {rival}", times[rival], times["plain"], None)


def tracing(root: Path, rounds: int) -> Iterator[Row]:
    workload = models.residual(500)
    for xla in (False, True):
        times: dict[str, list[float]] = {"plain": [], "callback": []}
        for turn in range(3):
            for variant in list(times)[:: -1 if turn % 2 else 1]:
                times[variant].append(Trial(workload, variant, xla, root).first_step())
        what = f"Tracing and the first step, 500 variables{', XLA' * xla}"
        what += f" ({statistics.median(times['plain']):.0f} s)"
        yield ratio_row(what, times["callback"], times["plain"], 1.4)


def memory(root: Path, rounds: int) -> Iterator[Row]:
    resident = []

    def note(batch: int, logs: object) -> None:
        if batch in (9_999, 99_999):
            status = Path("/proc/self/status").read_text()
            resident.append(int(status.partition("VmRSS:")[2].split()[0]) / 1024)

    trial = Trial(models.TINY, "chain", False, root)
    trial.fit(100_000, keras.callbacks.LambdaCallback(on_train_batch_end=note))
    growth = resident[1] - resident[0]
    yield "Host memory, from step 10,000 to 100,000", f"{growth:+.1f} MB", "flat", growth < 5


def disk(root: Path, rounds: int) -> Iterator[Row]:
    for variant in ("callback", "chain"):
        trial = Trial(models.residual(200), variant, False, root)
        trial.fit(5000)
        size = sum(path.stat().st_size for path in Path(trial.folder).iterdir()) / 1e6
        yield (
            f"Disk, 200 variables by 5,000 steps: {variant}",
            f"{size:.1f} MB",
            "20 MB",
            size <= 20,
        )


def device(root: Path, rounds: int) -> Iterator[Row]:
    """On a GPU, the cost is in kernel launches and in waits for the device."""
    for name, processors in (("callback", []), ("chain", chain())):
        (few, few_in_all), (many, many_in_all) = (
            _added_ops(count, processors, root) for count in (40, 140)
        )
        each, in_all = (many - few) / 100, (many_in_all - few_in_all) / 100
        result = f"{each:.1f} on every step, {in_all:.1f} with the branches"
        yield f"Ops added for each variable: {name}", result, "", None
    trial, count = Trial(models.TINY, "chain", False, root), 5000
    trial.first_step()
    with counted_copies() as copies:
        started = time.perf_counter()
        trial.fit(count)
        seconds = time.perf_counter() - started
    result = f"{copies['gradwatch'] / count:.3f} ({copies['gradwatch'] / seconds:.0f} a second)"
    yield "Copies to the host for each step, all in drains", result, "", None


def _added_ops(
    variables: int, processors: list[gw.GradientProcessor], root: Path
) -> tuple[int, int]:
    def count(watched: bool) -> tuple[int, int]:
        model, optimizer = models.residual(variables).model(), keras.optimizers.Adam()
        weights = model.trainable_weights
        update = tf.function(lambda gradients: optimizer.apply(gradients, weights))
        specs = [tf.TensorSpec(weight.shape) for weight in weights]
        if not watched:
            return ops_in(update.get_concrete_function(specs))
        gw.apply_grad_processors(optimizer, processors, model=model)
        with gw.watch(tempfile.mkdtemp(dir=root), optimizer):
            return ops_in(update.get_concrete_function(specs))

    (every_step, in_all), (plain, _) = count(True), count(False)
    return every_step - plain, in_all - plain


# Memory comes first, before other parts leave something to free.
PARTS: dict[str, Callable[[Path, int], Iterator[Row]]] = {
    part.__name__: part for part in (memory, steps, tracing, disk, device, rivals)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    print("| What | Result | Target | Met |\n|---|---|---|---|")
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as root:
            for what, result, target, met in PARTS[name](Path(root), arguments.rounds):
                verdict = {True: "yes", False: "**no**", None: ""}[met]
                print(f"| {what} | {result} | {target} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
