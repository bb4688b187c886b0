"""What recording costs on a GPU: `make bench-gpu ARGS=PART`, or `python -m bench.gpu [PART ...]`.

A part is meant to take under ten minutes, and needs about 24 GB on the device. `--small` tries
the parts on small models, and needs no GPU.
"""

import os
import platform
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.gpu import trials
from bench.gpu.sizes import GPT2, SMALL, ResNet
from bench.gpu.trials import WATCHED, Workload
from bench.table import PLAIN, Part, Row, afresh, at_most, main, slowdown

_WAYS = {"eager": ("torch", False), "compiled": ("torch", True), "jax": ("jax", True)}
_TITLES = {"torch": "PyTorch", "jax": "JAX"}


def _part(name: str, workload: Workload) -> Part:
    def part(root: Path, rounds: int) -> Iterator[Row]:
        # The later processes then compile nothing, so no autotuner's scratch counts in their peak.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(root / "compiled")
        weights, times = afresh(trials.race, workload, root, rounds)
        plain, watched = ([spent.wall for spent in times[side]] for side in (PLAIN, WATCHED))
        what = f"{name}, {weights / 1e6:.3g} million weights"
        step = f"{what}: a step ({statistics.median(plain) * 1e3:.3g} ms)"
        yield slowdown(step, times, WATCHED, 1.01)
        yield at_most(f"{what}: all steps, with probes", [sum(watched) / sum(plain)], 1.01, "x")
        ours, theirs = (afresh(trials.peak_bytes, workload, s, root) for s in (WATCHED, PLAIN))
        yield at_most(f"{what}: peak memory ({theirs >> 20} MB)", [ours / theirs], 1.02, "x")

    part.__name__ = name
    return part


def _print_hardware(frameworks: set[str], is_small: bool) -> None:
    for framework in sorted(frameworks):
        title = _TITLES[framework]
        try:
            gpu = afresh(trials.gpu, framework)
        except ImportError as error:
            sys.exit(f"{error}. Install it, or name only parts that do without {title}.")
        if not (gpu or is_small):
            sys.exit(f"{title} sees no GPU here. To try it on the CPU: make bench-gpu ARGS=--small")
        print(f"{title}: {gpu or 'no GPU, so these figures say nothing of one'}")
    print(f"Host: {os.cpu_count()} cores, {platform.platform()}\n")


# This process imports no framework, and so holds nothing on the device.
if __name__ == "__main__":
    if is_small := "--small" in sys.argv:
        sys.argv.remove("--small")
    workloads = {
        f"{kind.__name__.lower()}_{way}": Workload(
            framework, SMALL[kind] if is_small else kind(), c
        )
        for kind in (GPT2, ResNet)
        for way, (framework, c) in _WAYS.items()
    }
    if not {"-h", "--help"} & set(sys.argv):
        named = [workloads[name] for name in sys.argv if name in workloads] or workloads.values()
        _print_hardware({workload.framework for workload in named}, is_small)
    main(__doc__, {_part(*pair): 1 if is_small else 21 for pair in workloads.items()})
