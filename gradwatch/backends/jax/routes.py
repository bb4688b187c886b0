"""How a row reaches the host: among a step's results, as it runs, or by a callback."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import core

from gradwatch.backends.jax import host, internals
from gradwatch.backends.jax.backend import JaxBackend
from gradwatch.backends.jax.step.rows import Form, Row
from gradwatch.backends.jax.step.step import Call, Step
from gradwatch.backends.jax.unwatched import Unwatched
from gradwatch.chain.advice import Advice
from gradwatch.chain.arrays import Array
from gradwatch.chain.problems import warn

# The settings of a step on which no details are due.
_NO_DETAILS = np.array([1 << 30, 0, (1 << 31) - 1], np.int32)


@dataclass
class Outlet:
    """Gathers the rows of a step that is being traced, for that to return them."""

    settings: Array
    # That of the guards. It may be None if there are none.
    memory: Array
    failed: Array = np.False_
    forms: list[Form] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    trace: object = field(default_factory=core.get_opaque_trace_state)

    def is_reachable(self) -> bool:
        """Nothing gets out of a `scan`, a `cond` or an inner `jit`."""
        return bool(core.get_opaque_trace_state() == self.trace)

    def next_settings(self) -> Array:
        return self.settings + np.array([len(self.rows), 0, 0], np.int32)

    def record(self, call: Call) -> Any:
        step = Step(call, self.memory)
        form, row, failed = step.row(self.next_settings())
        self.forms.append(form)
        self.rows.append(row)
        self.memory = None if self.memory is None else step.verdict.memory
        self.failed |= failed
        return step.result


def can_record(call: Call, advice: Advice) -> bool:
    transform = internals.transform_over(list(call.gradients.values()))
    if transform and advice.is_new(transform):
        warn(
            f"This optimizer is called under {transform}, where gradwatch cannot tell its steps "
            "apart, and records nothing. Watch a loop that trains one model."
        )
    if not transform and advice.is_new("outer") and internals.is_inside_multi_steps():
        warn(
            "This optimizer is inside optax.MultiSteps, which calls it on every micro-batch and "
            "keeps only some of its updates. Watch the MultiSteps itself."
        )
    return transform is None


def eagerly(call: Call, backend: JaxBackend) -> Any:
    step = Step(call, backend.memory)
    form, row, _ = step.row(backend.settings())
    backend.add(form, row, step.verdict.memory)
    return step.result


def by_callback(call: Call, current: Callable[[], JaxBackend | None], unwatched: Unwatched) -> Any:
    """The compiled step may outlive its watcher, and serve the next."""
    layout = call.layout

    def read() -> tuple[Array, Array]:
        if backend := current():
            return backend.settings(), np.asarray(backend.memory)
        return _NO_DETAILS, unwatched.recall(layout)

    settings, memory = host.read(read)
    step = Step(call, memory)
    form, row, _ = step.row(settings)

    def write(row: Row, memory: Array) -> None:
        if backend := current():
            backend.add(form, row, memory)
        else:
            unwatched.remember(layout, memory)

    host.write(write, row, step.verdict.memory)
    return step.result
