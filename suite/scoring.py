"""Trains each case once, and scores the checks on what it recorded."""

import json
import shutil
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras

import gradwatch as gw
from suite.case import Case
from suite.training import Losses


@dataclass(frozen=True)
class Result:
    case: Case
    # Whether training went as the case's label says. If not, the case has no right answer.
    confirmed: bool
    findings: list[gw.Finding]

    @property
    def right(self) -> bool:
        return self.case.is_answered_by(self.findings)


def evaluate(case: Case, cache: Path) -> Result:
    folder = cache / case.name
    losses = _trained(case, folder)
    findings = [finding for run in gw.find_runs(folder) for finding in gw.diagnose(run)]
    return Result(case, case.symptom(losses), findings)


def score(results: Sequence[Result], *, faulty: bool) -> tuple[int, int]:
    """How many of the confirmed faulty, or healthy, runs were answered rightly, and of how many."""
    counted = [r for r in results if r.confirmed and bool(r.case.kinds) == faulty]
    return sum(result.right for result in counted), len(counted)


def _trained(case: Case, folder: Path) -> Losses:
    # Written last, so that a run which was interrupted is trained again.
    note = folder / "losses.json"
    if not note.exists():
        shutil.rmtree(folder, ignore_errors=True)
        keras.backend.clear_session()
        keras.utils.set_random_seed(zlib.crc32(case.name.encode()))
        with warnings.catch_warnings(action="ignore"):
            losses = case.train(folder)
        note.write_text(json.dumps(losses))
    return Losses(*json.loads(note.read_text()))
