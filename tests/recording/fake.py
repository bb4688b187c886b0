"""A backend with no framework: each call is given its gradients' norms."""

import contextlib
import time

import numpy as np

from gradwatch.chain.processors import CheckGradient
from gradwatch.events.block import HISTOGRAM_BINS, Outcome
from gradwatch.events.manifest import Audit, OptimizerInfo, VariableInfo
from gradwatch.events.stats import GRADIENT_STATS, WEIGHT_STATS
from gradwatch.recording.backend import FACTS, Rows, make_manifest
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session
from gradwatch.recording.step_info import StepInfo


class Fake:
    """Its stages change nothing, except that a check holds the updates after a NaN."""

    is_chief, in_lockstep, describes_every_call = True, False, False
    rate = 0.1

    def __init__(self, chain=(), *, names=("a/bias", "b/bias"), counter=0, room=1000, model=None):
        self.optimizer, self.model, self.counter, self.capacity = self, model, counter, room
        self.chain, self.names, self.damaged = chain, names, ()
        self.rows, self.infos, self.count, self.holding = [], [], 0, False

    def call(self, *norms):
        check = next((i for i, s in enumerate(self.chain) if isinstance(s, CheckGradient)), None)
        trips = check is not None and not self.holding and not np.isfinite(norms).all()
        self.holding |= trips
        before, self.counter = self.counter, self.counter + (not self.holding)
        outcome = Outcome.SKIPPED if self.holding else Outcome.APPLIED
        facts = self.count, before, self.counter, outcome, self.rate, np.nan, check if trips else -1
        self.rows.append(((*facts, trips, trips), [norms] * (len(self.chain) + 1)))
        self.count += 1

    def fetch(self, before):
        rows = [row for row in self.rows[-self.capacity :] if row[0][0] < before]
        del self.rows[: sum(row[0][0] < before for row in self.rows)]
        if not rows:
            return []
        facts, norms = zip(*rows, strict=True)
        count, taps = len(self.names), len({tap.position for tap in self.manifest.taps})
        weights = np.empty((0, count, len(WEIGHT_STATS)))
        gradients = np.empty((0, taps, count, len(GRADIENT_STATS) + 1 + HISTOGRAM_BINS))
        arrays = np.array(list(facts), FACTS), np.array(norms, float), np.empty(0)
        return [Rows(self.manifest, self.names, *arrays, weights, gradients)]

    def start(self, detail_every):
        variables = [VariableInfo(name, (4,), "float32") for name in self.names]
        self.manifest = make_manifest(self.chain, variables, OptimizerInfo("SGD"), detail_every, {})

    def collect(self):
        return [[self.infos.pop(0) for _ in range(len(self.infos))]]

    def release(self):
        self.holding = False

    store = lambda self: None  # noqa: E731
    number_steps = lambda self, offset: None  # noqa: E731
    variables = lambda self: dict.fromkeys(self.names, self)  # noqa: E731
    calls = lambda self: self.count  # noqa: E731
    iterations = lambda self: self.counter  # noqa: E731
    room = lambda self: self.capacity  # noqa: E731
    audit = lambda self, step: Audit(step, (), self.damaged)  # noqa: E731
    is_holding = lambda self: self.holding  # noqa: E731


@contextlib.contextmanager
def watching(folder, fake, **start):
    """Gives the session, with `step(*norms, **info)` added: one call, and its info."""
    options = Options(**{name: start.pop(name) for name in list(start) if hasattr(Options, name)})
    with contextlib.ExitStack() as stack:
        session = Session(folder, {"": fake}, fake, options, stack, if_unused="Unused.")

    def step(*norms, **info):
        fake.call(*norms or [1.0] * len(fake.names))
        fake.infos.append(StepInfo(fake.count, time.time(), **info))
        session.after_steps(1)

    session.step = step
    session.start(**start)
    try:
        yield session
        session.close(raising=True)
    finally:
        session.close()


def train(folder, fake, steps, **options):
    with watching(folder, fake, **options) as session:
        for _ in range(steps):
            session.step()
    return fake
