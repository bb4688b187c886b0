"""`Run`: one line of training, as tables."""

import html
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from gradwatch.chain.patterns import check_pattern
from gradwatch.chain.problems import warn
from gradwatch.events.damage import Damage
from gradwatch.runs import tables
from gradwatch.runs.fixes import Fixes
from gradwatch.runs.foreign.conventions import Convention
from gradwatch.runs.foreign.source import Foreign
from gradwatch.runs.matching import matching
from gradwatch.runs.recorded.effects import current_rules
from gradwatch.runs.recorded.probes import activations_table
from gradwatch.runs.recorded.source import Recorded
from gradwatch.runs.source import Source, check_range
from gradwatch.runs.storage.files import LogFile, RunFiles
from gradwatch.runs.storage.places import Entry
from gradwatch.runs.storage.series import Series, by_tag


class Run:
    """One line of training, read from its event files. `open_run` and `find_runs` make these.

    Tables show the run as it was when it was first read, until `refresh`. Those by step also have
    the columns `attempt` and `superseded`, and leave out what a restart superseded unless asked.
    A `regex` that matches no name gives an empty table and a warning. Threads may share a run.
    """

    def __init__(
        self,
        name: str,
        entry: Entry,
        conventions: Sequence[Convention] = (),
        attempt: int | None = None,
    ) -> None:
        self.name = name
        self.path = entry.place.address
        self._conventions = conventions
        self._attempt = attempt
        self._files = RunFiles(entry)
        self._lock = threading.Lock()
        self._state: object = None
        self._snapshot: Snapshot | None = None

    def variables(self) -> pd.DataFrame:
        """`variable, shape, size, dtype, sparse`, from the input side to the output side."""
        return tables.variables_table(snapshot(self).source.outline.variables)

    def stats(
        self,
        regex: str = ".*",
        *,
        at: str | None = None,
        steps: range | None = None,
        superseded: bool = False,
    ) -> pd.DataFrame:
        """A row for each step and each variable that `regex` matches and that had a gradient.

        `at` names a tap: "raw", "applied" or a `SummaryGradient`'s name. `finite` is false where
        the gradient held NaN or Inf. `norm` and `rms` are there on every step, and the columns
        after `detail` where that is true. A table of over 150 million rows is refused.
        """
        source = snapshot(self).source
        names = self._chosen(regex, source.outline.names, "variables")
        return tables.stats_table(source.select(steps, superseded), names, source.tap(at))

    def steps(self, *, superseded: bool = False) -> pd.DataFrame:
        """A row for each step: its outcome, global norms, loss and learning rate.

        `has_loss` tells a loss that was NaN from one that was not recorded.
        """
        table = snapshot(self).steps
        return (table if superseded else tables.without_superseded(table)).copy()

    def rules(self) -> pd.DataFrame:
        """A row for each stage, pattern and variable: whom it hit, how often and how hard.

        If the chain changed during the run, each chain has its rows: see `attempt` and `phase`.
        """
        return snapshot(self).rules.copy()

    def scalars(self, regex: str = ".*", *, superseded: bool = False) -> pd.DataFrame:
        """`tag, step, wall_time, value` for each plain scalar whose tag `regex` matches."""
        series = snapshot(self).scalars
        return tables.scalars_table(
            {tag: series[tag] for tag in self._chosen(regex, series, "scalar tags")}, superseded
        )

    def histograms(
        self,
        variable: str,
        *,
        at: str | None = None,
        steps: range | None = None,
        superseded: bool = False,
    ) -> pd.DataFrame:
        """`step, low, high, count, finite`: a row for each bucket of a variable's gradient.

        gradwatch counts the magnitudes of a sample of elements. Other tools count signed values.
        """
        return tables.histograms_table(snapshot(self).source, variable, at, steps, superseded)

    def activations(
        self, regex: str = ".*", *, steps: range | None = None, superseded: bool = False
    ) -> pd.DataFrame:
        """A row for each probe and each layer that `regex` matches, from the input side.

        A unit is dead or saturated if it is so on every row of the batch. `max_logit` is the
        largest logit of an attention layer. Where `finite` is false, the stats are NaN.
        """
        check_range(steps)
        table = activations_table(snapshot(self).files, steps, superseded)
        layers = self._chosen(regex, list(table["layer"].cat.categories), "layers")
        table["layer"] = table["layer"].cat.set_categories(layers)
        return table.dropna(subset="layer", ignore_index=True)

    def refresh(self) -> bool:
        """Read what has been written since, and return whether there was anything.

        If the storage does not answer, this raises `OSError`, and the tables stay as they were.
        """
        with self._lock:
            state = self._files.refresh()
            if state == self._state:
                return False
            files, lost = self._files.files(self._attempt), list(self._files.lost.values())
            self._snapshot = Snapshot(files, lost, self._conventions, self._files.runs_inside)
            self._state = state
            return True

    @property
    def damage(self) -> list[Damage]:
        """What could not be read: `(file, offset, bytes, cause)`."""
        state = snapshot(self)
        return [*state.lost, *(damage for file in state.files for damage in file.damage())]

    def __repr__(self) -> str:
        # Showing the result of `find_runs` must not read every run in it.
        facts = ", ".join(self._facts()) if self._snapshot else "not read yet"
        return f"<Run {self.name!r}: {facts}>"

    def _repr_html_(self) -> str:
        outline = snapshot(self).source.outline
        chain = " → ".join(map(str, outline.phases[-1].chain)) if outline.phases else ""
        lines = [", ".join(self._facts()), chain, *outline.notices, self.path]
        body = "".join(f"<br>{html.escape(line)}" for line in lines if line)
        return f"<div><strong>Run {html.escape(self.name)}</strong>{body}</div>"

    def _chosen(self, regex: str, names: Collection[str], what: str) -> list[str]:
        chosen = matching(regex, names)
        # With no names to choose from, as before the first step, the pattern is not at fault.
        if names and not chosen:
            pattern = check_pattern(regex, "The")
            fixes = Fixes(snapshot(self).source.outline.dialect.framework)
            fix = fixes.suggest(pattern, list(names))
            warn(f"The pattern {pattern!r} matches none of the run's {what}. {fix}".strip())
        return chosen

    def _facts(self) -> list[str]:
        outline = snapshot(self).source.outline
        steps, unit = outline.steps, outline.step_unit
        facts = [f"{unit}s {steps[0]:,} to {steps[-1]:,}" if steps else "no steps"]
        counts = {
            "variable": len(outline.variables),
            "restart": len(outline.restarts),
            "damaged span": len(self.damage),
        }
        return facts + [f"{n:,} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n]


@dataclass
class Snapshot:
    """A run at one moment. A refresh makes a new one, so readers in other threads are undisturbed.

    All else is worked out when it is first wanted, so a refresh itself only reads.
    """

    files: Sequence[LogFile]
    lost: Sequence[Damage]
    conventions: Sequence[Convention]
    runs_inside: Callable[[], list[str]]
    version: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def scalars(self) -> dict[str, list[Series]]:
        return by_tag({file: file.contents.scalars for file in self.files})

    @cached_property
    def source(self) -> Source:
        if ours := [file for file in self.files if file.ours]:
            return Recorded(ours)
        histograms = by_tag({file: file.contents.histograms for file in self.files})
        return Foreign(self.scalars, histograms, self.conventions, self.runs_inside)

    @cached_property
    def steps(self) -> pd.DataFrame:
        return tables.in_step_order(self.source.steps())

    @cached_property
    def rules(self) -> pd.DataFrame:
        return current_rules(self.source)


def snapshot(run: Run) -> Snapshot:
    """The run's present state, for the other modules of this package. It is read on first use."""
    while run._snapshot is None:
        run.refresh()
    return run._snapshot


def narrow(run: Run) -> None:
    """Once it has grown, the run holds only its first steps, its latest ones and the new ones."""
    with run._lock:
        run._files.narrow()


def is_whole(run: Run) -> bool:
    """Whether `narrow` has left all of its steps."""
    return all(file.contents.is_whole for file in snapshot(run).files)


def forget(run: Run) -> None:
    """Free what a run has read. It reads its files again when it is next used."""
    with run._lock:
        run._files, run._state, run._snapshot = RunFiles(run._files.root), None, None
