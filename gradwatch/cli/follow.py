"""`gradwatch check --follow`: the findings of runs that are still training, as they come."""

import contextlib
import json
import math
import time
from collections.abc import Sequence

import typer

from gradwatch.causes.finding import Finding, Severity
from gradwatch.checks.verdict import verdict_of
from gradwatch.cli.usage import warn
from gradwatch.live.follower import Follower
from gradwatch.live.pace import Pace
from gradwatch.report.findings import Checked, json_row, print_findings
from gradwatch.runs import Run, find_runs
from gradwatch.runs.overview import is_empty, outline


def follow_runs(
    path: str,
    tags: list[str] | None,
    fail_on: Severity,
    as_json: bool,
    idle_timeout: float | None,
    from_now: bool,
) -> bool:
    """Whether a finding as grave as `fail_on` came before the runs went quiet."""
    runs, pace = _Runs(path, tags), Pace()
    if from_now:
        runs.look(has_ended=True)
    told: set[Run] = set()
    while True:
        with pace.round():
            news = runs.look()
        quiet_in = runs.grew_at + (idle_timeout or math.inf) - time.monotonic()
        if quiet_in <= 0:
            news += runs.look(has_ended=True)
        for run, findings in news:
            _print(run, findings, as_json)
            told.add(run)
        if any(finding.at_least(fail_on) for _, findings in news for finding in findings):
            return True
        if quiet_in <= 0:
            break
        time.sleep(min(pace.pause, quiet_in))
    if all(map(is_empty, runs.found())):
        raise FileNotFoundError(f"No steps came to {path} in {idle_timeout:g} seconds.")
    for run in (run for run in runs.found() if run not in told):
        _print(run, [], as_json)
    return False


class _Runs:
    """Those at or below a path, which need not exist yet."""

    def __init__(self, path: str, tags: list[str] | None) -> None:
        self._path, self._tags = path, tags
        self._followers: dict[str, Follower] = {}
        self._last_warning = ""
        self.grew_at = time.monotonic()

    def found(self) -> list[Run]:
        return [follower.run for follower in self._followers.values()]

    def look(self, *, has_ended: bool = False) -> list[tuple[Run, list[Finding]]]:
        news = []
        try:
            with contextlib.suppress(FileNotFoundError):
                for run in find_runs(self._path, tags=self._tags):
                    self._followers.setdefault(run.path, Follower(run))
            for follower in self._followers.values():
                if findings := follower.look(has_ended=has_ended):
                    news.append((follower.run, findings))
                self.grew_at = max(self.grew_at, follower.grew_at)
        except OSError as error:
            if has_ended or not self._followers:
                raise
            self._warn_once(f"{error} Trying again.")
        if not self._followers:
            self._warn_once(f"Waiting for a run in {self._path}.")
        return news

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            warn(message)
        self._last_warning = message


def _print(run: Run, findings: Sequence[Finding], as_json: bool) -> None:
    if as_json:
        for finding in findings:
            typer.echo(json.dumps(json_row(run, finding), allow_nan=False))
    else:
        print_findings(Checked(run, findings, verdict_of(findings, outline(run)), is_empty(run)))
