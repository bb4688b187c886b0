"""Fetches a journal's entries from the device, as the rows that the host records."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradwatch.backends.torch.stats import tensors
from gradwatch.backends.torch.stats.tensors import fetched
from gradwatch.backends.torch.step.journal import Entry, Journal, Look
from gradwatch.chain.wrappers import label
from gradwatch.events.block import ABSENT, Floats, Outcome, Records
from gradwatch.events.manifest import Manifest, OptimizerInfo, VariableInfo
from gradwatch.events.stats import GRADIENT_STATS, STATS, WEIGHT_STATS
from gradwatch.recording.backend import FACTS, Rows, Summary, make_manifest
from gradwatch.recording.measuring.samples import GRADIENT_WIDTH
from gradwatch.recording.measuring.user_stage import UserStage, changed

_LARGEST = GRADIENT_STATS.index(STATS["max_abs"])


def as_floats(values: Sequence[Tensor | float]) -> list[float]:
    """With one copy from each device."""
    found = list(values)
    keys = ((v.device, v.dtype) if isinstance(v, Tensor) else None for v in values)
    for places in tensors.grouped(keys):
        if isinstance(values[places[0]], Tensor):
            numbers = torch.stack([values[place] for place in places]).tolist()
            for place, number in zip(places, numbers, strict=True):
                found[place] = number
    return list(map(float, found))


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
        return [self._rows(*part, entries, order) for part in parts]

    def _read(self, entries: list[Entry]) -> tuple[list[Entry], Floats, dict[int, list[Floats]]]:
        """The norms at every position, and for each detail step's row its details there."""
        variables, width = entries[0].positions[0].variables, len(entries[0].chain) + 2
        norms = np.full((len(entries), width, len(variables)), ABSENT)
        reached = np.arange(width) < np.array([len(e.positions) for e in entries])[:, None]
        rows = [look.norms for entry in entries for look in entry.positions]
        norms[reached] = fetched(torch.stack([row.to(rows[0].device) for row in rows]))
        columns = {name: column for column, name in enumerate(variables)}
        details = {}
        for row, entry in enumerate(entries):
            if entry.weights and (found := self._details(entry, norms[row], columns)):
                details[row] = found
        self._note_variables(entries)
        touched = any(entry.is_touched for entry in entries)
        half = any(weight.dtype.itemsize < 4 for weight in variables.values())
        self._user_stage.note(norms[:, 0], norms[:, 1], touched=touched, half=half)
        return entries, norms, details

    def _note_variables(self, entries: Sequence[Entry]) -> None:
        for name, weight in entries[0].positions[0].variables.items():
            if name not in self._variables:
                dtype = str(weight.dtype).removeprefix("torch.")
                self._variables[name] = VariableInfo(name, tuple(weight.shape), dtype)
        for name in {name for entry in entries for name in entry.positions[0].sparse}:
            self._variables[name] = replace(self._variables[name], sparse=True)
        for name in {name for entry in entries if entry.weights for name in entry.weights.shares}:
            self._variables[name] = replace(
                self._variables[name], estimated_update=True, estimated_weight=True
            )

    def _details(self, entry: Entry, norms: Floats, columns: Mapping[str, int]) -> list[Floats]:
        raw, handed = entry.positions[:2]
        moved = changed(norms[0], norms[1])
        if moved.any() and handed.details is raw.details:
            self._journal.is_wary = True
            return []
        unique = {id(look.details): look.details for look in entry.positions if look.details}
        known = {key: details.fetch(columns) for key, details in unique.items()}
        nothing = np.zeros((len(columns), GRADIENT_WIDTH))
        found = [known.get(id(look.details), nothing) for look in _padded(entry)]
        if handed.details:
            self._user_stage.note_elements(found[0][:, _LARGEST], found[1][:, _LARGEST], moved)
        return found

    def _rows(
        self,
        entries: list[Entry],
        norms: Floats,
        details: Mapping[int, list[Floats]],
        all_entries: list[Entry],
        order: Sequence[str],
    ) -> Rows:
        chain = entries[0].chain
        manifest = self._describe(next(e for e in all_entries[::-1] if e.chain is chain), order)
        # With no stage of the user's, the first two positions are one.
        shift = len(manifest.chain) - len(chain)
        kept = [0, *range(2 - shift, len(chain) + 2)]
        tapped = [kept[position] for position in sorted({tap.position for tap in manifest.taps})]
        names = list(entries[0].positions[0].variables)
        columns = {name: column for column, name in enumerate(names)}
        weights = [entries[row].weights.fetch(columns) for row in details]  # type: ignore[union-attr]
        gradients = [[found[position] for position in tapped] for found in details.values()]
        return Rows(
            manifest,
            names,
            self._facts(entries, shift),
            norms[:, kept],
            np.array([entries[row].call for row in details], float),
            np.reshape(weights, (len(details), len(names), len(WEIGHT_STATS))),
            np.reshape(gradients, (len(details), len(tapped), len(names), GRADIENT_WIDTH)),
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


def _padded(entry: Entry) -> list[Look]:
    """A look for each position. Past the last that the gradients reached, norms are ABSENT."""
    return entry.positions + entry.positions[-1:] * (len(entry.chain) + 2 - len(entry.positions))
