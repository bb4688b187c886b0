"""Decides which steps get the costly measurements, for a backend that steps on the host.

A step is due when it is the first in its period, not when its number is a multiple. The two agree
in plain training. But with accumulation, multiples could fall on the same kind of step for ever.
"""

# The first steps of an unbroken run of non-finite ones are detail steps too, within a budget.
FAILURES_IN_DETAIL = 3
BUDGET = 16
STEPS_TO_REGAIN_ONE = 100


class Pace:
    def __init__(self, detail_every: int) -> None:
        self.every = detail_every
        # How many calls have finished, and what to add for a step's number.
        self.calls = self.offset = 0
        # The last period with a detail step, and the last with one that updated.
        self._last_step = self._last_update = -1
        self._failures, self._credit = 0, float(BUDGET)
        self._periods: dict[int, int] = {}

    @property
    def _period(self) -> int:
        return (self.calls + self.offset) // self.every

    def is_detail(self, *, will_update: bool, failed: bool) -> bool:
        """About the call that is under way."""
        is_due = self._period != (self._last_update if will_update else self._last_step)
        return is_due or (failed and self._failures < FAILURES_IN_DETAIL and self._credit >= 1)

    def is_first_in_period(self, asker: object, every: int) -> bool:
        period = (self.calls + self.offset) // every
        last, self._periods[id(asker)] = self._periods.get(id(asker)), period
        return period != last

    def count(self, *, was_detail: bool, updated: bool, failed: bool) -> None:
        """The call has finished."""
        was_extra = was_detail and failed and self._period == self._last_step
        self._credit = min(self._credit + 1 / STEPS_TO_REGAIN_ONE - was_extra, BUDGET)
        self._failures = (self._failures + 1) * failed
        self._last_step = self._period
        self._last_update = self._period if updated else self._last_update
        self.calls += 1
