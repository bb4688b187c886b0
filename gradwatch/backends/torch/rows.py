"""Fetches a journal's entries from the device, as the rows that the host records."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwatch.backends.torch.stats.details import GradientDetails, WeightDetails
from gradwatch.backends.torch.stats.tensors import fetched
from gradwatch.backends.torch.step.journal import Entry, Journal
from gradwatch.chain.wrappers import label
from gradwatch.events.block import ABSENT, Floats, Outcome, Records
from gradwatch.events.manifest import Manifest, OptimizerInfo, VariableInfo
from gradwatch.events.stats import GRADIENT_STATS, STATS
from gradwatch.recording.backend import FACTS, Rows, Summary, make_manifest
from gradwatch.recording.measuring.samples import GRADIENT_WIDTH
from gradwatch.recording.measuring.user_stage import UserStage, changed

_LARGEST = GRADIENT_STATS.index(STATS["max_abs"])


def as_floats(values: Sequence[Tensor | float]) -> list[float]:
    """With one copy from each device."""
    found, places = list(values), defaultdict(list)
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            places[value.device, value.dtype].append(place)
    for alike in places.values():
        numbers = torch.stack([values[place] for place in alike]).tolist()
        for place, number in zip(alike, numbers, strict=True):
            found[place] = number
    return list(map(float, found))


class _Part(NamedTuple):
    """Calls of one chain on one list of variables."""

    entries: list[Entry]
    columns: Mapping[str, int]
    norms: Floats  # [entries, positions, variables]
    # The entries of detail steps, and what they measured of the gradients.
    detailed: list[Entry]
    details: Mapping[GradientDetails | None, Floats]


class Reader:
    """For the drain's thread. `iterations` counts the updates, from what the optimizer had."""

    def __init__(
        self,
        journal: Journal,
        optimizer: OptimizerInfo,
        versions: Mapping[str, str],
        user_stage: UserStage,
        iterations: int,
    ) -> None:
        self._journal, self._optimizer, self._versions = journal, optimizer, versions
        self._user_stage, self.iterations = user_stage, iterations
        # By call: where a checkpoint that was loaded just before it put the counter.
        self.restored: dict[int, int] = {}
        self._variables: dict[str, VariableInfo] = {}
        self._manifest: tuple[object, Manifest] | None = None

    def fetch(self, before: int, order: Sequence[str]) -> list[Rows]:
        """`order` has the name of every variable, from the input side to the output side."""
        queue, entries = self._journal.entries, []
        while queue and queue[0].call < before:
            entries.append(queue.popleft())
        for stream in {entry.stream for entry in entries if entry.stream is not None}:
            stream.synchronize()
        runs = itertools.groupby(entries, lambda e: (id(e.chain), id(e.positions[0].variables)))
        parts = [self._read(list(run)) for _, run in runs]
        # A chain's last entry knows all that it has dropped.
        last = {id(entry.chain): entry for entry in entries}
        return [self._rows(p, self._describe(last[id(p.entries[0].chain)], order)) for p in parts]

    def _read(self, entries: list[Entry]) -> _Part:
        variables, width = entries[0].positions[0].variables, len(entries[0].chain) + 2
        columns = {name: column for column, name in enumerate(variables)}
        norms = np.full((len(entries), width, len(variables)), ABSENT)
        reached = np.arange(width) < np.array([len(e.positions) for e in entries])[:, None]
        rows = [look.norms for entry in entries for look in entry.positions]
        norms[reached] = fetched(torch.stack([row.to(rows[0].device) for row in rows]))
        detailed, details = self._details(entries, changed(norms[:, 0], norms[:, 1]), columns)
        self._note_variables(entries)
        touched = any(entry.is_touched for entry in entries)
        half = any(weight.dtype.itemsize < 4 for weight in variables.values())
        self._user_stage.note(norms[:, 0], norms[:, 1], touched=touched, half=half)
        return _Part(entries, columns, norms, detailed, details)

    def _note_variables(self, entries: Sequence[Entry]) -> None:
        for name, weight in entries[0].positions[0].variables.items():
            if name not in self._variables:
                dtype = str(weight.dtype).removeprefix("torch.")
                self._variables[name] = VariableInfo(name, tuple(weight.shape), dtype)
        for name in {name for entry in entries for name in entry.positions[0].sparse}:
            self._variables[name] = replace(self._variables[name], sparse=True)
        for name in {name for entry in entries if entry.weights for name in entry.weights.shares}:
            self._variables[name] = replace(self._variables[name], estimated_update=True)

    def _details(
        self, entries: Sequence[Entry], moved: Records, columns: Mapping[str, int]
    ) -> tuple[list[Entry], dict[GradientDetails | None, Floats]]:
        """`moved` tells, for each entry, the variables whose norm the user's code changed."""
        due = [(e, moves) for e, moves in zip(entries, moved, strict=True) if e.weights]
        unique = list({look.details for e, _ in due for look in e.positions if look.details})
        details: dict[GradientDetails | None, Floats] = {
            None: np.zeros((len(columns), GRADIENT_WIDTH)),
            **dict(zip(unique, GradientDetails.fetch(unique, columns), strict=True)),
        }
        detailed = []
        for entry, moves in due:
            raw, handed = (look.details for look in entry.positions[:2])
            if handed is raw and moves.any():
                self._journal.is_wary = True
                continue
            detailed.append(entry)
            if handed:
                before, after = details[raw][:, _LARGEST], details[handed][:, _LARGEST]
                self._user_stage.note_elements(before, after, moves)
        return detailed, details

    def _rows(self, part: _Part, manifest: Manifest) -> Rows:
        entries, columns, norms, detailed, details = part
        # With no stage of the user's, the first two positions are one.
        stages = len(entries[0].chain)
        shift = len(manifest.chain) - stages
        kept = [0, *range(2 - shift, stages + 2)]
        tapped = [kept[position] for position in sorted({tap.position for tap in manifest.taps})]
        # Past the last position that the gradients reached, norms are ABSENT.
        gradients = [
            details[entry.positions[min(position, len(entry.positions) - 1)].details]
            for entry in detailed
            for position in tapped
        ]
        return Rows(
            manifest,
            list(columns),
            self._facts(entries, shift),
            norms[:, kept],
            np.array([entry.call for entry in detailed], float),
            WeightDetails.fetch([entry.weights for entry in detailed if entry.weights], columns),
            np.reshape(gradients, (len(detailed), len(tapped), len(columns), GRADIENT_WIDTH)),
            [
                Summary(stage + shift, entry.call, summaries.fetch())
                for entry in entries
                for stage, summaries in entry.summaries.items()
            ],
        )

    def _facts(self, entries: Sequence[Entry], shift: int) -> Records:
        held = [v for e in entries for v in (e.learning_rate, e.loss_scale, e.found_inf, e.spike)]
        facts = []
        numbers = np.reshape(as_floats(held), (-1, 4)).tolist()
        for entry, (rate, scale, found_inf, spike) in zip(entries, numbers, strict=True):
            outcome = entry.outcome
            if outcome == Outcome.APPLIED and (found_inf or spike >= 0):
                outcome = Outcome.OVERFLOW if found_inf else Outcome.SKIPPED
            before = self.restored.pop(entry.call, self.iterations)
            self.iterations = before + (outcome == Outcome.APPLIED)
            stage, streak, tripped = entry.check or (spike, 0, False)
            check = stage + shift * (stage >= 0), streak, tripped
            facts.append((entry.call, before, self.iterations, outcome, rate, scale, *check))
        return np.array(facts, FACTS)

    def _describe(self, entry: Entry, order: Sequence[str]) -> Manifest:
        """It is made anew only when training has revealed more."""
        first = [self._user_stage.processor] if self._user_stage.processor else []
        places = {name: place for place, name in enumerate(order)}
        variables = sorted(self._variables.values(), key=lambda v: places.get(v.name, len(places)))
        dropped = {stage + len(first): names for stage, names in entry.dropped.items()}
        key = [(label(s), repr(s)) for s in first], id(entry.chain), variables, dropped
        if self._manifest is None or self._manifest[0] != key:
            chain, every = [*first, *entry.chain], self._journal.pace.every
            made = make_manifest(chain, variables, self._optimizer, every, self._versions, dropped)
            self._manifest = key, made
        return self._manifest[1]
