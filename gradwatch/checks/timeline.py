"""`Timeline`: the steps of one phase, which is what most checks read and report through.

A check takes its baselines from one phase, and never from another.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gradwatch.causes.finding import Evidence, Finding, Severity
from gradwatch.chain.dialects import Dialect
from gradwatch.checks.series import medians
from gradwatch.checks.wording import NAMELESS, layer_of, layers_of, moment, vague_moment
from gradwatch.events.block import Floats, Records
from gradwatch.events.inspections import Probe
from gradwatch.runs import Run
from gradwatch.runs.outline import RAW, Outline, Phase, Variable
from gradwatch.runs.overview import outline, probes, skips
from gradwatch.runs.reduce.streaming import Chunk, stream
from gradwatch.runs.source import At

# Fewer steps than this cannot tell a lasting state from the start of training.
MIN_STEPS = 10
# Other tools log now and then, so this many points may stand for those steps.
MIN_POINTS = 3
# A shape cannot tell a bias from a gain, so this goes by the name.
_BIAS = re.compile(r"(^|[/._])(b|bias(es)?|beta|offset)(_\w+)?(#\d+)?$")
_MOST_PROBES = 32


class Curve(NamedTuple):
    """A global norm, on the steps where it was finite and above zero."""

    steps: Records
    norms: Floats
    # Another tool's tag for it.
    tag: str | None = None


@dataclass(frozen=True)
class Timeline:
    run: Run
    outline: Outline
    phase: Phase
    # The phase's rows of `Run.steps`, superseded or not, in step order. Here only a restart
    # supersedes, and not another writer that was at work at the same time.
    table: pd.DataFrame

    @cached_property
    def steps(self) -> Records:
        return self.table["step"].to_numpy()

    @cached_property
    def names(self) -> list[str]:
        return [variable.name for variable in self.phase.variables]

    @cached_property
    def layers(self) -> dict[str, list[int]]:
        """The columns of each layer, from the input side to the output side."""
        return _layers(self.names)

    @cached_property
    def is_bias(self) -> Records:
        return np.array([_is_bias(variable) for variable in self.phase.variables], bool)

    @cached_property
    def curves(self) -> list[Curve]:
        """The global norm before any clip. Another tool may log one for each network."""
        tags = [tag for tag, tap in self.outline.global_norm_tags.items() if tap == RAW]
        if len(tags) > 1:
            return [self._logged_curve(tag) for tag in tags]
        for name in ("global_norm", "applied_norm"):
            if (usable := _usable(norms := self.column(name))).any():
                return [Curve(self.steps[usable], norms[usable], *tags)]
        return []

    @cached_property
    def gradient_steps(self) -> Records:
        """The steps that show a gradient. Another tool may log its loss more often."""
        if self.outline.ours:
            return self.steps
        table = self.table
        shown = table[["global_norm", "applied_norm"]].notna().any(axis=1) | ~table["finite"]
        return self.steps[shown] if shown.any() else self.steps

    @cached_property
    def probes(self) -> list[Probe]:
        return probes(self.run, self.phase, _MOST_PROBES)

    @cached_property
    def skips(self) -> Records:
        found = skips(self.run, self.phase)
        return found[np.isin(found["step"], self.steps)]

    @property
    def dialect(self) -> Dialect:
        return self.outline.dialect

    @property
    def unit(self) -> str:
        """The word for one row."""
        has_gaps = not self.outline.ours and (np.diff(self.gradient_steps) > 1).any()
        return "logged point" if has_gaps else "step"

    @property
    def superseded(self) -> bool:
        """Whether a restart replaced all of its steps."""
        restarted_from = self.outline.restarted_from(self.phase.attempt)
        return self.phase.superseded and self.phase.first_step >= restarted_from

    @cached_property
    def current(self) -> Records:
        """Marks the rows that no restart has replaced, or all if there are none."""
        replaced: Records = self.table["superseded"].to_numpy(bool)
        return ~replaced | replaced.all()

    def count_current(self, steps: Iterable[int]) -> int:
        return int(self.current[[self.row_of(step) for step in steps]].sum())

    @property
    def is_warming_up(self) -> bool:
        rates = self.column("learning_rate")
        return bool(rates[-1] > rates[len(rates) // 2])

    @property
    def is_long_enough(self) -> bool:
        return len(self.steps) >= MIN_POINTS and self.steps[-1] - self.steps[0] + 1 >= MIN_STEPS

    def column(self, name: str) -> Floats:
        return self.table[name].to_numpy(np.float64)

    def had_outcome(self, outcome: str) -> Records:
        return (self.table["outcome"] == outcome).to_numpy(bool)

    def chunks(
        self, stat: str | None = None, *, at: At | None = None, steps: range | None = None
    ) -> Iterator[Chunk]:
        """A stat, by default `size_stat`, with a column for each of `names`."""
        stat = stat or self.size_stat
        if self.names and stat in self.outline.stats:
            yield from stream(
                self.run,
                stat,
                at=at,
                variables=self.names,
                steps=steps or range(self.phase.first_step, self.phase.last_step + 1),
                superseded=True,
                attempt=self.phase.attempt,
                phase=self.phase.phase,
            )

    @property
    def size_stat(self) -> str:
        return self.outline.size_stat

    def sizes_at(self, step: int) -> Floats:
        """Each variable's `size_stat` on a step, with 0 for one that has no finite one."""
        parts = [chunk.values for chunk in self.chunks(steps=range(step, step + 1))]
        grid = np.concatenate([np.empty((0, len(self.names))), *parts])
        return np.nan_to_num(medians(np.where(np.isfinite(grid), grid, np.nan)))

    def largest_at(self, step: int) -> list[str]:
        """The variables within a tenth of the largest, which make up the global norm."""
        sizes = self.sizes_at(step)
        return self.ranked(-sizes, sizes > 0.1 * sizes.max(initial=0))

    def ranked(self, values: Floats, marked: Records) -> list[str]:
        """The marked variables, that with the least value first."""
        return [self.names[c] for c in np.argsort(values, kind="stable") if marked[c]]

    def output_first(self, marked: Records) -> list[str]:
        """The marked variables, layer by layer as the backward pass meets them."""
        names = list(itertools.compress(self.names, marked))
        return [names[column] for own in reversed(_layers(names).values()) for column in own]

    def row_of(self, step: int) -> int:
        """The first row at or after `step`, or else the last."""
        return min(int(np.searchsorted(self.steps, step)), len(self.steps) - 1)

    def epoch_and_batch(self, step: int) -> tuple[int | None, int | None]:
        """Each is None where it is not known."""
        row = self.row_of(step)
        if row < 0 or self.steps[row] != step:
            return None, None
        epoch, batch = (self.table[name].iloc[row] for name in ("epoch", "batch"))
        return (None if pd.isna(epoch) else int(epoch), None if pd.isna(batch) else int(batch))

    def points_of(self, tag: str) -> pd.DataFrame:
        """The rows of `Run.scalars` that another tool logged under `tag` in this phase."""
        points = self.run.scalars(re.escape(tag), superseded=True)
        in_attempt = points["attempt"] == self.phase.attempt
        return points[in_attempt & (points["step"] <= self.phase.last_step)]

    def when(self, step: int, variables: Sequence[str] = (), tag: str | None = None) -> str:
        """`at step 200`, or `between steps 150 and 200` if those are all that was logged."""
        exact = f"at {moment(step, *self.epoch_and_batch(step))}"
        return self._vaguely(step, variables, tag) or exact

    def variables_of(self, layers: Sequence[str]) -> list[str]:
        inside = [(f"{layer}/", f"{layer}.") for layer in layers]
        return [*dict.fromkeys(n for start in inside for n in self.names if n.startswith(start))]

    def finding(
        self,
        severity: Severity,
        variables: list[str],
        step: int,
        message: str,
        advice: str,
        evidence: Evidence,
        **where: Any,
    ) -> Finding:
        """A finding in this phase. `where` gives its other fields.

        Unless they say otherwise, it is of the check's own kind and lasts to the phase's end.
        """
        epoch, batch = self.epoch_and_batch(step)
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in evidence.items()}
        if self.unit != "step":
            plain = {key.replace("_steps", "_points"): value for key, value in plain.items()}
        if when := self._vaguely(int(step), variables, where.get("tag")):
            plain["when"] = when
        # `diagnosis` fills in the kind.
        found = Finding("", severity, variables, int(step), message, advice, plain)
        found = replace(found, epoch=epoch, batch=batch, superseded=self._is_superseded(step))
        where.setdefault("last_step", self.phase.last_step)
        where.setdefault("layers", layers_of(variables))
        return replace(found, attempt=self.phase.attempt, phase=self.phase.phase, **where)

    def _vaguely(self, step: int, variables: Sequence[str], tag: str | None) -> str | None:
        logged = self.gradient_steps
        if self.outline.ours:
            return vague_moment(step, logged) if step > self.phase.first_step else None
        if tag:
            logged = self.points_of(tag)["step"].to_numpy()
        elif variables:
            column = self.names.index(variables[0])
            parts = (steps[measured[:, column]] for steps, measured in self._measured)
            logged = np.concatenate([logged[:0], *parts])
        return vague_moment(step, logged, self.outline.step_unit)

    @cached_property
    def _measured(self) -> list[tuple[Records, Records]]:
        return [(chunk.steps, chunk.measured) for chunk in self.chunks()]

    def _logged_curve(self, tag: str) -> Curve:
        points = self.points_of(tag)
        points = points[_usable(points["value"].to_numpy(np.float64))]
        return Curve(points["step"].to_numpy(), points["value"].to_numpy(np.float64), tag)

    def _is_superseded(self, step: int) -> bool:
        later = self.table["superseded"].to_numpy()[self.steps >= step]
        return bool(later.all()) if len(later) else self.superseded


def _is_bias(variable: Variable) -> bool:
    rank = len(variable.shape or ())
    if NAMELESS.fullmatch(variable.name):
        return rank <= 1
    return rank <= 2 and bool(_BIAS.search(variable.name))


def _layers(names: Sequence[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        found.setdefault(layer_of(name), []).append(column)
    return found


def _usable(norms: Floats) -> Records:
    return np.isfinite(norms) & (norms > 0)


def timelines(run: Run) -> list[Timeline]:
    """One for each phase of each attempt, in the order written."""
    whole, table = outline(run), run.steps(superseded=True)
    for attempt in whole.overlapping:
        spared = (table["attempt"] == attempt) & (table["step"] < whole.restarted_from(attempt))
        table.loc[spared, "superseded"] = False
    rows = table.groupby(["attempt", "phase"]).indices
    return [
        Timeline(run, whole, phase, table.iloc[rows.get((phase.attempt, phase.phase), [])])
        for phase in whole.phases
    ]
