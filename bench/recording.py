"""What recording costs: `python -m bench.recording [PART ...]`."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

import gradwatch as gw
from bench import models
from bench.models import Workload
from bench.table import (
    AGAIN,
    PLAIN,
    Row,
    Spent,
    at_most,
    main,
    peak_resident_bytes,
    ratios,
    resident_bytes,
    slowdown,
    spread,
    take_turns,
)
from bench.variants import RIVALS, Trial, chain
from tests.backends.tensorflow.counting import counted_copies, ops_in

_SECONDS_A_TURN = 0.4
_DETAIL_EVERY, _PROBE_EVERY = 10, 500
_WATCHED = "callback"

Times = Mapping[str, Sequence[Spent]]


def race(workload: Workload, variants: Sequence[str], xla: bool, root: Path, rounds: int) -> Times:
    trials = {variant: Trial(workload, variant, xla, root) for variant in variants}
    for trial in trials.values():
        trial.first_step()
    periods = round(_SECONDS_A_TURN / trials[variants[0]].time_a_step(3).wall / _DETAIL_EVERY)
    length = max(1, periods) * _DETAIL_EVERY
    return take_turns(variants, lambda name: trials[name].time_a_step(length), rounds)


def _name(workload: Workload, xla: bool) -> str:
    return f"{workload.name}{', XLA' * xla}"


def _step_time(workload: Workload, limit: float, xla: bool, root: Path, rounds: int) -> Row:
    times = race(workload, [PLAIN, _WATCHED, AGAIN], xla, root, rounds)
    plain = statistics.median(spent.wall for spent in times[PLAIN]) * 1e3
    return slowdown(f"{_name(workload, xla)} ({plain:.3g} ms a step)", times, _WATCHED, limit)


def steps(root: Path, rounds: int) -> Iterator[Row]:
    for workload in (models.CNN, models.TRANSFORMER):
        yield from (_step_time(workload, 1.02, xla, root, rounds) for xla in (False, True))


def short_steps(root: Path, rounds: int) -> Iterator[Row]:
    for workload, limit in ((models.MLP, 1.10), (models.TINY, 1.15)):
        yield from (_step_time(workload, limit, xla, root, rounds) for xla in (False, True))


def large(root: Path, rounds: int) -> Iterator[Row]:
    yield from (_step_time(models.LARGE, 1.10, xla, root, rounds) for xla in (False, True))


def large_start(root: Path, rounds: int) -> Iterator[Row]:
    for xla in (False, True):
        times, peaks = _starts("LARGE", xla, _DETAIL_EVERY + 1, root, rounds)
        name = _name(models.LARGE, xla)
        what = f"{name}: peak memory ({statistics.median(peaks[PLAIN]):.0f} MB)"
        yield at_most(what, ratios(peaks[_WATCHED], peaks[PLAIN]), 1.05, "x")
        yield _first_step(name, times, 2)


def first_steps(root: Path, rounds: int) -> Iterator[Row]:
    for key in ("TINY", "RESNET"):
        times, _ = _starts(key, True, 0, root, rounds)
        row = _first_step(_name(getattr(models, key), True), times, 1.5)
        pairs = zip(times[_WATCHED], times[PLAIN], strict=True)
        more = statistics.median(ours.wall - plain.wall for ours, plain in pairs)
        yield row._replace(
            result=f"{row.result}, {more:.1f} s more",
            target=f"{row.target}, or 2 s more",
            met=row.met or more <= 2,
        )


def _first_step(name: str, times: Times, limit: float) -> Row:
    plain = statistics.median(spent.wall for spent in times[PLAIN])
    return slowdown(f"{name}: to the end of the first step ({plain:.1f} s)", times, _WATCHED, limit)


def _starts(
    key: str, xla: bool, more_steps: int, root: Path, rounds: int
) -> tuple[Times, Mapping[str, Sequence[float]]]:
    """The first step's time and the peak memory, each in a fresh process that has run no op."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.variants", "gradwatch.backends.keras.fitting"])

    def measure(variant: str) -> tuple[Spent, float]:
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(_start, key, variant, xla, more_steps, root).result()

    found = take_turns([PLAIN, _WATCHED], measure, rounds)
    times = {side: [spent for spent, _ in pairs] for side, pairs in found.items()}
    return times, {side: [peak for _, peak in pairs] for side, pairs in found.items()}


def _start(key: str, variant: str, xla: bool, more_steps: int, root: Path) -> tuple[Spent, float]:
    trial = Trial(getattr(models, key), variant, xla, root)
    spent = trial.first_step()
    if more_steps:
        trial.fit(more_steps)
    return spent, peak_resident_bytes() / 2**20


def chains(root: Path, rounds: int) -> Iterator[Row]:
    """Against Keras's own clip."""
    for workload in (models.CNN, models.TRANSFORMER):
        for xla in (False, True):
            times = race(workload, ["own clip", "chain"], xla, root, rounds)
            yield slowdown(f"{_name(workload, xla)}: chain", times, "chain", 1.08, "own clip")


def inspections(root: Path, rounds: int) -> Iterator[Row]:
    """A turn is too short for a probe, so one is timed apart and shared out over its steps."""
    for workload in (models.CNN, models.TRANSFORMER):
        for xla in (False, True):
            times = race(workload, ["norms only", _WATCHED, "always probing"], xla, root, rounds)
            bare, ready, probing = ([spent.wall for spent in side] for side in times.values())
            probes = [(b - a) / _PROBE_EVERY for a, b in zip(ready, probing, strict=True)]
            both = [a + b for a, b in zip(ready, probes, strict=True)]
            name = _name(workload, xla)
            yield at_most(f"{name}: probes and replay", ratios(both, bare), 1.01, "x")
            shares = [100 * share for share in ratios(probes, bare)]
            yield Row(f"{name}: of that, probes", spread(shares, "%"))


def embeddings(root: Path, rounds: int) -> Iterator[Row]:
    workloads = [models.embedding(ids) for ids in (2048, 16_384, 32_768, 262_144)]
    workloads += [models.embedding(32_768, 200_000), models.embedding(32_768, optimizer="SGD")]
    yield from (_step_time(workload, 1.3, True, root, rounds) for workload in workloads)


def rivals(root: Path, rounds: int) -> Iterator[Row]:
    """Without XLA, under which none of them works."""
    for workload in (models.CNN, models.TRANSFORMER, models.MLP, models.TINY):
        times = race(workload, [PLAIN, _WATCHED, *RIVALS], False, root, rounds)
        for variant in (_WATCHED, *RIVALS):
            yield slowdown(f"{workload.name}: {variant}", times, variant)


def tracing(root: Path, rounds: int) -> Iterator[Row]:
    workload = models.residual(500)

    def first_step(variant: str, xla: bool) -> Spent:
        return Trial(workload, variant, xla, root).first_step()

    for xla in (False, True):
        times = take_turns([PLAIN, _WATCHED], partial(first_step, xla=xla), rounds)
        yield _first_step(_name(workload, xla), times, 1.4)


def memory(root: Path, rounds: int) -> Iterator[Row]:
    resident = []

    def note(batch: int, logs: object) -> None:
        if batch in (9_999, 99_999):
            resident.append(resident_bytes() / 2**20)

    trial = Trial(models.TINY, "chain", False, root)
    trial.fit(100_000, keras.callbacks.LambdaCallback(on_train_batch_end=note))
    growth = resident[1] - resident[0]
    yield Row("Host memory, from step 10,000 to 100,000", f"{growth:+.1f} MB", "flat", growth < 5)


def disk(root: Path, rounds: int) -> Iterator[Row]:
    for variant in ("callback", "chain"):
        trial = Trial(models.residual(200), variant, False, root)
        trial.fit(5000)
        size = sum(path.stat().st_size for path in Path(trial.folder).iterdir()) / 1e6
        what = f"Disk, 200 variables by 5,000 steps: {variant}"
        yield Row(what, f"{size:.1f} MB", "at most 20 MB", size <= 20)


def device(root: Path, rounds: int) -> Iterator[Row]:
    """On a GPU, the cost is in kernel launches and in waits for the device."""
    for name, processors in (("callback", []), ("chain", chain())):
        (few, few_in_all), (many, many_in_all) = (
            _added_ops(count, processors, root) for count in (40, 140)
        )
        each, in_all = (many - few) / 100, (many_in_all - few_in_all) / 100
        result = f"{each:.1f} on every step, {in_all:.1f} with the branches"
        yield Row(f"Ops added for each variable: {name}", result)
    trial, count = Trial(models.TINY, "chain", False, root), 5000
    trial.first_step()
    with counted_copies() as copies:
        started = time.perf_counter()
        trial.fit(count)
        seconds = time.perf_counter() - started
    result = f"{copies['gradwatch'] / count:.3f} ({copies['gradwatch'] / seconds:.0f} a second)"
    yield Row("Copies to the host for each step, all in drains", result)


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


if __name__ == "__main__":
    # Memory comes first, before other parts leave something to free.
    targets = {memory: 1, large_start: 1, first_steps: 1, large: 3, short_steps: 9, steps: 5}
    others = {chains: 9, inspections: 9, embeddings: 9, disk: 1, device: 1, tracing: 3, rivals: 5}
    main(__doc__, targets | others, quick={large_start: 1, short_steps: 5})
