"""Reads one table of many runs, a part at a time, for `gradwatch export`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradwatch.events.stats import GRADIENT_STATS, NORM_STATS
from gradwatch.report.progress import Progress
from gradwatch.report.table_files import Part
from gradwatch.runs import Run
from gradwatch.runs.fixes import Fixes
from gradwatch.runs.matching import matching
from gradwatch.runs.overview import outline
from gradwatch.runs.reduce.streaming import stats_in_parts
from gradwatch.runs.tables import was_measured

_SIZES = [stat.name for stat in GRADIENT_STATS if stat.total not in ("count", "rare_count")]
_LACKS = {"stats": "stats by variable", "steps": "steps", "activations": "probes of a layer"}


@dataclass(frozen=True)
class Export:
    """`table` is the name of a method of `Run`, and the next three are its arguments."""

    table: str
    match: str
    at: str | None
    superseded: bool
    progress: Progress
    # The variables or layers that `match` has been tried on, each with its run's framework.
    _names: dict[str, str] = field(default_factory=dict)

    def parts(self, runs: Sequence[Run]) -> Iterator[Part]:
        """Says what it had to leave out, and raises `ValueError` if no run has a row."""
        read = {"stats": self._stats, "steps": self._steps, "activations": self._activations}
        say, without_rows = self.progress.say, []
        for run in self.progress.each("Exporting", runs):
            rows = 0
            try:
                for part in read[self.table](run):
                    rows += len(part.table)
                    yield part
            except ValueError as error:
                raise ValueError(f"{run.name}: {error}") from None
            if not rows:
                without_rows.append(run.name)
            if run.damage:
                lost = sum(damage.bytes for damage in run.damage)
                say(f"{run.name}: {lost:,} bytes could not be read: {run.damage[0].cause}.")
            if outline(run).overlaps and not self.superseded:
                say(f"{run.name} had several writers at once. To get them all, add --superseded.")
        if len(without_rows) == len(runs):
            raise ValueError(f"There is nothing to export. {self._why_no_rows()}")
        whose = f" whose whole name matches {self.match!r}" if self.match != ".*" else ""
        for name in without_rows:
            say(f"{name} has no {_LACKS[self.table]}{whose}.")

    def _stats(self, run: Run) -> Iterator[Part]:
        self._names.update(dict.fromkeys(outline(run).names, outline(run).dialect.framework))
        for share, table in stats_in_parts(run, self.match, at=self.at, superseded=self.superseded):
            # A failed gradient makes its norms NaN, and on a detail step its sizes, but no count.
            failed = ~table["finite"].to_numpy()
            sizes = dict.fromkeys(_SIZES, failed & table["detail"].to_numpy())
            yield Part(run.name, table, dict.fromkeys(NORM_STATS, failed) | sizes)
            self.progress.share = share

    def _steps(self, run: Run) -> Iterator[Part]:
        table = run.steps(superseded=self.superseded)
        yield Part(run.name, table, {name: was_measured(table, name) for name in table.columns})

    def _activations(self, run: Run) -> Iterator[Part]:
        table = run.activations(superseded=self.superseded)
        layers = list(table["layer"].cat.categories)
        self._names.update(dict.fromkeys(layers, outline(run).dialect.framework))
        table = table[table["layer"].isin(matching(self.match, layers))]
        failed = ~table["finite"].to_numpy()
        yield Part(run.name, table, dict.fromkeys(("rms", "max_abs", "mean"), failed))

    def _why_no_rows(self) -> str:
        names, fixes = list(self._names), Fixes(next(iter(self._names.values()), ""))
        if self.table == "steps":
            return "No gradients, loss or learning rate were logged."
        if self.table == "activations":
            if names:
                return fixes.no_match(self.match, names, noun="layer")
            return (
                "No layers were probed. Only gradwatch records probes, and a custom loop needs "
                "`watcher.wrap` or `watcher.jit` for them."
            )
        if not names:
            return (
                "No gradients were logged by variable. If another tool logged them under tags of "
                "its own, name those, as in --tag 'norms/<var>'."
            )
        if not matching(self.match, names):
            return fixes.no_match(self.match, names)
        return "These variables have no gradient at this tap. Try another --match or --at."
