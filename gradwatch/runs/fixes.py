"""Suggests a fix for a pattern from a file or a visitor, which may be slow, in limited time."""

import time
from collections.abc import Iterator, Sequence

from gradwatch.chain.patterns import correction, nearest_names
from gradwatch.runs.matching import TIME_LIMIT_SECONDS, SlowPatternError, full_matches

# A comparison of two texts cannot be interrupted, and its time grows with both their lengths.
_MAX_PATTERN_LENGTH = 200
_MAX_NAME_LENGTH = 1000


class Fixes:
    """Has one time limit for all its patterns. `framework` is that of the run's `Dialect`."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._deadline = time.thread_time() + TIME_LIMIT_SECONDS

    def suggest(self, pattern: str, names: Sequence[str]) -> str:
        """A sentence or two, or nothing once the time is up."""
        if len(pattern) > _MAX_PATTERN_LENGTH:
            return ""
        try:
            corrected = correction(
                pattern, names, lambda other: self._hits(other, names), self._framework
            )
            return corrected or nearest_names(pattern, self._in_time(names))
        except TimeoutError:
            return ""

    def no_match(self, pattern: str, names: Sequence[str], noun: str = "variable") -> str:
        """What to tell someone whose pattern matches none of `names`."""
        fix = self.suggest(pattern, names) or "A pattern must match the whole name."
        count = f"{len(names):,} {noun}{'s' * (len(names) != 1)}"
        return f"The pattern {pattern!r} matches none of {count}. {fix}"

    def _hits(self, pattern: str, names: Sequence[str]) -> list[str]:
        seconds = self._seconds_left()
        try:
            return [name for name, _ in full_matches(pattern, self._in_time(names), seconds)]
        except SlowPatternError:
            raise TimeoutError from None
        except ValueError:
            return []

    def _in_time(self, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            self._seconds_left()
            if len(name) <= _MAX_NAME_LENGTH:
                yield name

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return seconds
