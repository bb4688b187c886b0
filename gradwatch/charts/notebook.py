"""The public chart functions. They check their arguments, and call the pages' own figures."""

from collections.abc import Iterable

import plotly.graph_objects as go

from gradwatch.charts import comparison
from gradwatch.charts.drawing import style
from gradwatch.charts.history import History
from gradwatch.charts.rules import matrix
from gradwatch.charts.scope import Scope
from gradwatch.charts.variables import close_up, depth, grid
from gradwatch.runs import Run, overview
from gradwatch.runs.fixes import Fixes
from gradwatch.runs.matching import matching
from gradwatch.runs.reduce.chains import newest_chain


def global_norm(run: Run, *, steps: range | None = None) -> go.Figure:
    """The global norm before and after the chain, with the clip, NaNs and restarts marked."""
    return History(_checked(run), steps).global_norm()


def heatmap(
    run: Run,
    regex: str = ".*",
    *,
    stat: str | None = None,
    at: str | None = None,
    steps: range | None = None,
    pool: grid.Pool = "max",
) -> go.Figure:
    """Variables by steps, in depth order. `pool="min"` is for finding what vanishes.

    `stat` is a numeric column of `Run.stats` or "update_ratio", and by default the norm.
    """
    if pool not in ("max", "min"):
        raise ValueError(f"pool must be 'max' or 'min', not {pool!r}.")
    return grid.heatmap(_scope(run, regex, stat, at, steps), pool)


def variable_lines(
    run: Run,
    regex: str = ".*",
    *,
    stat: str | None = None,
    at: str | None = None,
    steps: range | None = None,
) -> go.Figure:
    """A line for each variable that `regex` matches."""
    return close_up.variable_lines(_scope(run, regex, stat, at, steps))


def depth_profile(
    run: Run,
    regex: str = ".*",
    *,
    stat: str | None = None,
    at: str | None = None,
    step: int | None = None,
) -> go.Figure:
    """One step, by default the last that has numbers, from the input side to the output side."""
    scope = _scope(run, regex, stat, at, None)
    if scope.is_empty:
        return style.nothing(f"{scope.title} by depth", "Nothing was recorded for these variables.")
    return depth.depth_profile(scope, scope.at_step(step))


def distribution(
    run: Run, variable: str, *, at: str | None = None, steps: range | None = None
) -> go.Figure:
    """The histograms of one variable's gradient over time."""
    return close_up.distribution(_scope(run, ".*", None, at, steps), variable)


def rule_matrix(run: Run, regex: str = ".*", *, steps: range | None = None) -> go.Figure:
    """What each rule did to each variable, in the newest chain that `steps` went through."""
    names = _scope(run, regex, None, None, None).variables
    return matrix.rule_matrix(newest_chain(run, steps), names)


def compare(
    runs: Iterable[Run],
    variable: str | None = None,
    *,
    stat: str = "norm",
    steps: range | None = None,
) -> go.Figure:
    """Several runs on one axis: their global norms, or a stat of one variable."""
    if isinstance(runs, Run):
        raise TypeError("compare takes a list of runs, as in compare([run, other]).")
    named: dict[str, Run] = {}
    for run in map(_checked, runs):
        named[run.path if run.name in named else run.name] = run
    if not named:
        raise ValueError("There is no run to compare. gradwatch.find_runs gives a list of them.")
    if variable is None:
        return comparison.column_across(named, "global_norm", steps)
    if not any(variable in overview.outline(run).names for run in named.values()):
        raise ValueError(f"None of these runs has a variable named {variable!r}.")
    return comparison.variable_across(named, variable, stat, steps)


def _scope(run: Run, regex: str, stat: str | None, at: str | None, steps: range | None) -> Scope:
    outline = overview.outline(_checked(run))
    names = matching(regex, outline.names)
    if outline.names and not names:
        raise ValueError(Fixes(outline.dialect.framework).no_match(regex, outline.names))
    return Scope(run, tuple(names), stat or outline.size_stat, at, steps)


def _checked(run: object) -> Run:
    if not isinstance(run, Run):
        raise TypeError(f"Charts take a Run, not {run!r}. Get one from gradwatch.open_run(path).")
    return run
