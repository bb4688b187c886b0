"""What is yet to be sent. It is thinned to fit, and thinning keeps the largest."""

import threading
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.events.block import ABSENT, Floats, Records
from gradwatch.events.tags import PLUGIN
from gradwatch.recording.measuring.user_stage import changed
from gradwatch.recording.writing.blocks import Steps

_PEAKED = ("global_norm", "applied_norm", "update_ratio")
_METRICS = (*_PEAKED, "clipped_share")
# A metric that a step does not have is ABSENT. `prefix` tells the runs apart.
_ROW = np.dtype(
    [("prefix", "O"), ("step", "i8"), ("wall_time", "f8"), *((name, "f8") for name in _METRICS)]
)
_MOST_ROWS, _WINDOWS_WHEN_FULL = 2048, 256
_STEPS_IN_A_SHARE = 100
_LEVELS = {"warning": 1.0, "error": 2.0}


class Point(NamedTuple):
    wall_time: float
    step: int
    metrics: dict[str, float]
    # A finding's words, for a tracker that has a place for text.
    notes: dict[str, str]


class Backlog:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._rows: Records = np.empty(0, _ROW)
        self._findings: deque[Point] = deque()
        self._clipped: dict[str, Records] = {}
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._rows) + len(self._findings)

    @property
    def since(self) -> float:
        """The wall time of the oldest step or finding."""
        with self._lock:
            told = self._findings[0].wall_time if self._findings else time.time()
            return float(self._rows["wall_time"].min(initial=told))

    def add_steps(self, steps: Steps, name: str) -> None:
        """`name` is empty, unless several runs go to one tracker."""
        table = steps.block.steps
        rows = np.empty(len(table), _ROW)
        rows["prefix"] = f"{PLUGIN}/{name}/" if name else f"{PLUGIN}/"
        for column in ("step", "wall_time", "global_norm", "applied_norm"):
            rows[column] = table[column]
        rows["update_ratio"] = rows["clipped_share"] = ABSENT
        rows["update_ratio"][table["detail"]] = _worst_ratio(steps.block.weight_details)
        reached = table["applied_norm"] != ABSENT
        clips = [index for index, s in enumerate(steps.manifest.chain) if s.limit is not None]
        shares = self._shares(_was_clipped(steps, clips)[reached], name)
        if clips:
            rows["clipped_share"][reached] = shares
        with self._lock:
            self._rows = np.concatenate([self._rows, rows])
            if len(self._rows) > _MOST_ROWS:
                self.thin(_WINDOWS_WHEN_FULL)

    def add_finding(self, finding: Finding, name: str) -> None:
        key = "/".join(filter(None, [PLUGIN, name, "findings", finding.kind]))
        notes = {f"{key}_message": f"{finding.message} {finding.advice}".strip()}
        level = _LEVELS[finding.severity]
        self._findings.append(Point(time.time(), int(finding.step), {key: level}, notes))

    def thin(self, windows: int) -> None:
        """Cut each run's steps into that many windows, and keep those where a metric peaks."""
        with self._lock:
            kept = np.zeros(len(self._rows), bool)
            for prefix in set(self._rows["prefix"]):
                own = np.flatnonzero(self._rows["prefix"] == prefix)
                kept[own[_peaks(self._rows[own], windows)]] = True
            self._rows = self._rows[kept]

    def pop(self) -> Point | None:
        """A finding, or else the oldest step."""
        with self._lock:
            if self._findings:
                return self._findings.popleft()
            if not len(self._rows):
                return None
            (prefix, step, wall_time, *values), self._rows = self._rows[0].tolist(), self._rows[1:]
        named = zip(_METRICS, values, strict=True)
        return Point(wall_time, step, {prefix + k: v for k, v in named if v != ABSENT}, {})

    def _shares(self, clipped: Records, name: str) -> Floats:
        """At each step, the share of the latest ones that were clipped."""
        recent = np.append(self._clipped.get(name, clipped[:0]), clipped)
        self._clipped[name] = recent[-_STEPS_IN_A_SHARE:]
        totals = np.append(0, np.cumsum(recent))
        ends = np.arange(len(recent) - len(clipped), len(recent)) + 1
        starts = np.maximum(ends - _STEPS_IN_A_SHARE, 0)
        shares: Floats = (totals[ends] - totals[starts]) / (ends - starts)
        return shares


def _was_clipped(steps: Steps, clips: list[int]) -> Records:
    clipped = np.zeros(len(steps.facts), bool)
    for stage in clips:
        before, after = steps.block.norms[stage : stage + 2]
        clipped |= (changed(before, after) & np.isfinite(before) & (after != ABSENT)).any(axis=1)
    return clipped


def _worst_ratio(details: Records) -> Floats:
    update, weight = details["update_norm"], details["weight_norm"]
    with np.errstate(all="ignore"):
        ratios = np.where((update < 0) | (weight <= 0), ABSENT, update / weight)
    worst: Floats = ratios.max(axis=1, initial=ABSENT)
    return worst


def _peaks(rows: Records, windows: int) -> list[int]:
    """A NaN is the largest, as `argmax` has it. The largest finite norm is kept beside it."""
    finite = np.where(np.isfinite(rows["global_norm"]), rows["global_norm"], ABSENT)
    values = np.column_stack([finite, *(rows[name] for name in _PEAKED)])
    offsets = rows["step"] - rows["step"].min()
    window = offsets * windows // (offsets.max() + 1)
    peaks: list[int] = []
    for inside in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(window)) + 1):
        peaks += inside[
            values[inside].argmax(axis=0)[(values[inside] != ABSENT).any(axis=0)]
        ].tolist()
    return peaks
