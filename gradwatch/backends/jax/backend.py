"""The rows of one optimizer's calls, as the host sees them: see `recording.backend.Backend`."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from gradwatch.backends.jax import internals
from gradwatch.backends.jax.step import guard
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.step.rows import Form, Row
from gradwatch.chain.arrays import Array
from gradwatch.chain.processors import GradientProcessor
from gradwatch.events.block import Floats, Records
from gradwatch.events.manifest import Audit, Manifest, OptimizerInfo
from gradwatch.events.stats import WEIGHT_STATS
from gradwatch.recording.backend import Rows, Store, make_manifest
from gradwatch.recording.measuring.pace import BUDGET, FAILURES_IN_DETAIL, STEPS_TO_REGAIN_ONE
from gradwatch.recording.measuring.samples import GRADIENT_WIDTH


class JaxBackend:
    """Steps hand it arrays that the device may still be working on. Only `fetch` waits for them."""

    def __init__(
        self,
        optimizer: object,
        chain: Sequence[GradientProcessor],
        info: OptimizerInfo,
        versions: Mapping[str, str],
    ) -> None:
        self.optimizer, self._info, self._versions = optimizer, info, versions
        self.model: object = None
        self._chain, self._has_checks = chain, bool(len(guard.check_limits(chain)))
        self.is_chief = jax.process_index() == 0
        self.in_lockstep = self._has_checks and jax.process_count() > 1
        # That of the guards, as the latest step left it.
        self.memory: Array = guard.fresh_memory(chain)
        # The optimizer's counter, as far as it is known.
        self.counter: int | None = None
        self._queue: deque[tuple[int, Form, Row]] = deque()
        self._manifests: dict[Layout, Manifest] = {}
        self._calls = self._offset = self._failures = 0
        self._detail_every, self._credit = 1, float(BUDGET)
        self._last_failure: tuple[Form, Row] | None = None

    def settings(self) -> Array:
        """For `Step.row`: the next step's number, the first one's, and `detail_every`."""
        return np.array([self._calls + self._offset, self._offset, self._detail_every], np.int32)

    def add(self, form: Form, row: Row, memory: Array) -> None:
        self._queue.append((self._calls, form, row))
        self.memory = self.memory if memory is None else memory
        self._calls += 1

    def start(self, detail_every: int) -> None:
        self._detail_every = detail_every

    def number_steps(self, offset: int) -> None:
        self._offset = offset

    def variables(self) -> Mapping[str, object]:
        return {}  # arrays are values, and have no identity

    def calls(self) -> int:
        return self._calls

    def iterations(self) -> int | None:
        return self.counter

    def room(self) -> float:
        return math.inf

    def fetch(self, before: int) -> list[Rows]:
        taken = []
        while self._queue and self._queue[0][0] < before:
            taken.append(self._queue.popleft())
        found = []
        with np.errstate(all="ignore"):
            for form, group in itertools.groupby(taken, lambda entry: entry[1]):
                calls, _, rows = zip(*group, strict=True)
                found.append(self._rows(form, calls, rows))
        return found

    def audit(self, step: int) -> Audit:
        """The weights are out of reach, but the latest failure measured them and their update."""
        if self._last_failure is None:
            return Audit(step)
        form, row = self._last_failure
        with np.errstate(all="ignore"):
            sound: Records = np.asarray(np.isfinite(form.read_details(row)[0]).all(axis=1))
        return Audit(step, tuple(itertools.compress(form.layout.names, ~sound)))

    def is_holding(self) -> bool:
        return self._has_checks and bool(guard.is_holding(self._chain, np.asarray(self.memory)))

    def release(self) -> None:
        self.memory = guard.without_streaks(self._chain, self.memory)

    def store(self) -> Store | None:
        return Store(*internals.shared_values()) if jax.process_count() > 1 else None

    def _rows(self, form: Form, calls: Sequence[int], rows: Sequence[Row]) -> Rows:
        facts, flags, norms = form.read(calls, rows)
        self.counter = int(facts["iterations"][-1]) if form.has_counter else None
        failed: Records = ~np.asarray(np.isfinite(norms).all(axis=(1, 2)))
        if failed.any():
            self._last_failure = form, rows[np.flatnonzero(failed)[-1]]
        detailed = np.flatnonzero(self._in_detail(flags[:, 0], failed))
        size = len(form.layout.names)
        weights: Floats = np.empty((len(detailed), size, len(WEIGHT_STATS)))
        gradients: Floats = np.empty((len(detailed), len(form.taps), size, GRADIENT_WIDTH))
        for place, index in enumerate(detailed.tolist()):
            weights[place], gradients[place] = form.read_details(rows[index])
        summaries = [
            form.read_summary(calls[index], rows[index], which, norms[index])
            for index, which in np.argwhere(flags[:, 1:]).tolist()
        ]
        manifest, stamps = self._manifest(form.layout), facts["call"][detailed]
        return Rows(
            manifest, form.layout.names, facts, norms, stamps, weights, gradients, summaries
        )

    def _in_detail(self, due: Records, failed: Records) -> list[bool]:
        # The device measures every step that fails. The first of a run of them are kept.
        chosen = []
        for is_due, has_failed in zip(due.tolist(), failed.tolist(), strict=True):
            self._failures = (self._failures + 1) * has_failed
            extra = not is_due and 0 < self._failures <= FAILURES_IN_DETAIL and self._credit >= 1
            self._credit = min(self._credit + 1 / STEPS_TO_REGAIN_ONE - extra, BUDGET)
            chosen.append(is_due or extra)
        return chosen

    def _manifest(self, layout: Layout) -> Manifest:
        if layout not in self._manifests:
            every, versions = self._detail_every, {"jax": jax.__version__, **self._versions}
            self._manifests[layout] = make_manifest(
                layout.chain, layout.variables, self._info, every, versions, layout.dropped
            )
        return self._manifests[layout]
