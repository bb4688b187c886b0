"""What a step sends to the host, and how the host reads it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradwatch.backends.jax.step import totals as t
from gradwatch.backends.jax.step.details import UPDATE_SAMPLE, Subjects
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.chain.arrays import Array
from gradwatch.events.block import ABSENT, HISTOGRAM_BINS, Floats, Records
from gradwatch.events.stats import GRADIENT_STATS, OF_UPDATES, OF_WEIGHTS, WEIGHT_STATS
from gradwatch.recording.backend import FACTS, Summary
from gradwatch.recording.measuring.samples import GRADIENT_WIDTH

WHOLE_FACTS = ("iterations_before", "iterations", "outcome", "check", "streak", "tripped")
REAL_FACTS = ("learning_rate", "loss_scale")
# Of a gradient that was finite on a step that failed, if its part of a large model was passed over.
_UNMEASURED = np.zeros(GRADIENT_WIDTH)
_UNMEASURED[: len(GRADIENT_STATS)] = [
    0 if s.total == "rare_count" else math.nan for s in GRADIENT_STATS
]


class Row(NamedTuple):
    # WHOLE_FACTS, whether details are due, whether each summary is, and the shift of each norm.
    # Then the bits of REAL_FACTS and of each norm's root, since each array costs the host time.
    head: Array
    # These are fetched only where they were measured.
    details: Array
    summaries: list[Array]


@dataclass(frozen=True, eq=False)
class Form:
    """Which variables the parts of a row are about. All rows of one trace share it."""

    layout: Layout
    has_counter: bool
    dtype: Any
    # For each of the layout's taps, the position at which its gradients were measured.
    taps: Sequence[int]
    subjects: Subjects
    summaries: Mapping[int, Sequence[str]]

    def read(self, calls: Sequence[int], rows: Sequence[Row]) -> tuple[Records, Records, Floats]:
        """The facts, the flags for details and then for each summary, and the norms."""
        count = (len(self.layout.chain) + 1) * len(self._sizes)
        heads = np.array([np.asarray(row.head) for row in rows])
        whole, bits = np.hsplit(heads, [len(WHOLE_FACTS) + 1 + len(self.summaries) + count])
        real = bits.copy().view(self.dtype)
        facts = np.zeros(len(rows), FACTS)
        facts["call"] = calls
        for names, table in ((WHOLE_FACTS, whole), (REAL_FACTS, real)):
            for column, name in enumerate(names):
                facts[name] = table[:, column]
        flags, shifts = np.hsplit(whole[:, len(WHOLE_FACTS) :], [1 + len(self.summaries)])
        norms = np.ldexp(real[:, len(REAL_FACTS) :].astype(np.float64), shifts)
        return facts, flags != 0, norms.reshape(len(rows), len(self.layout.chain) + 1, -1)

    def read_details(self, row: Row) -> tuple[Floats, Floats]:
        """One call's part of `Rows.weights`, and of `Rows.gradients`."""
        positions, tapped, weighed, updated = self._subjects
        shapes = [
            (len(tapped), t.width(GRADIENT_STATS)),
            (len(tapped), 1 + HISTOGRAM_BINS),
            (len(weighed), t.width(OF_WEIGHTS)),
            (len(updated), t.width(OF_UPDATES)),
        ]
        parts = np.split(np.asarray(row.details), np.prod(shapes[:-1], axis=1).cumsum())
        of_gradients, histograms, of_weights, of_updates = map(np.reshape, parts, shapes)

        weights = np.full((len(self._sizes), len(WEIGHT_STATS)), ABSENT)
        for stats, places, table, shares in [
            (OF_WEIGHTS, weighed, of_weights, np.ones(len(weighed))),
            (OF_UPDATES, updated, of_updates, self._sampled_shares[updated]),
        ]:
            totals = t.true_totals(stats, table, self._sizes[places])
            for stat, total in zip(stats, totals.T, strict=True):
                whole = total / shares**stat.sample_power
                column = WEIGHT_STATS.index(stat)
                weights[places, column] = np.where(table[:, 0] == ABSENT, ABSENT, whole)

        totals = t.true_totals(GRADIENT_STATS, of_gradients, self._sizes[tapped])
        rows = np.hstack([totals, histograms])
        rows[of_gradients[:, 0] == ABSENT] = _UNMEASURED
        gradients = np.zeros((len(self.taps), len(self._sizes), GRADIENT_WIDTH))
        for tap, position in zip(gradients, self.taps, strict=True):
            tap[tapped[positions == position]] = rows[positions == position]
        return weights, gradients

    def read_summary(self, call: int, row: Row, which: int, norms: Floats) -> Summary:
        stage, names = list(self.summaries.items())[which]
        found, places = np.asarray(row.summaries[which], np.float64), self._places(names)
        found[:, 2] *= self._sizes[places]
        values = np.insert(found, 3, norms[stage, places], axis=1)
        return Summary(stage, call, dict(zip(names, values, strict=True)))

    @functools.cached_property
    def _sizes(self) -> Floats:
        return np.array([variable.size for variable in self.layout.variables], np.float64)

    @functools.cached_property
    def _sampled_shares(self) -> Floats:
        variables = self.layout.variables
        return np.array([UPDATE_SAMPLE / v.size if v.estimated_update else 1.0 for v in variables])

    @functools.cached_property
    def _subjects(self) -> list[Records]:
        """The gradients' positions in the chain, and the variables' places for each list."""
        gradients, weights, updates = self.subjects
        names = [[name for _, name in gradients], weights, updates]
        return [np.array([position for position, _ in gradients]), *map(self._places, names)]

    def _places(self, names: Sequence[str]) -> Records:
        place = {name: index for index, name in enumerate(self.layout.names)}
        return np.array([place[name] for name in names], np.intp)
