"""A hooked optimizer, as the host sees it: see `gradwatch.recording.backend.Backend`."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import keras
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model, Optimizer, Variable
from gradwatch.backends.tensorflow.attaching import prepare
from gradwatch.backends.tensorflow.buffers.buffer import Buffer
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.inspection.latch import Latch
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.names import backing, first_copy, weights_of
from gradwatch.backends.tensorflow.optimizers import support
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter
from gradwatch.backends.tensorflow.step.state import Settings
from gradwatch.chain.equality import same_chain
from gradwatch.chain.problems import warn
from gradwatch.chain.processors import CheckGradient, GradientProcessor
from gradwatch.events.manifest import Audit, Manifest, VariableInfo
from gradwatch.recording.backend import Rows, Store, make_manifest


@contextlib.contextmanager
def attached(
    optimizer: Optimizer,
    model: Model,
    by: Literal["fit", "loop"],
    settings: Settings,
    chain: tuple[GradientProcessor, ...] = (),
) -> Iterator["TensorFlowBackend"]:
    """Hook the optimizer, with `chain` before what it has, for the length of one session."""
    hook, adapter = prepare(optimizer, chain, model)
    hook.claim(by)
    added = None
    try:
        if chain and any(same_chain(chain, other) for other in hook.attachments):
            warn("GradWatch's processors are already attached to the optimizer. They run once.")
        elif chain:
            hook.attachments.insert(0, added := chain)
        yield TensorFlowBackend(hook, adapter, settings)
    finally:
        hook.release(added)


class TensorFlowBackend:
    def __init__(self, hook: Hook, adapter: Adapter, settings: Settings) -> None:
        self.hook, self._adapter, self._settings = hook, adapter, settings
        self.optimizer, self.model = adapter.inner, hook.model
        self.is_chief = support.is_chief(adapter)
        checks = any(isinstance(stage, CheckGradient) for stage in hook.chain)
        self.in_lockstep = checks and support.worker_count(adapter) > 1
        self._info = adapter.info()
        self._manifests: dict[Layout, tuple[object, Manifest]] = {}

    def start(self, detail_every: int) -> None:
        self._settings = replace(self._settings, watched=True, detail_every=detail_every)
        self.hook.configure(self._settings)
        if self.hook.state:
            self.hook.state.restart()

    def keep_failures(self, latch: Latch) -> None:
        """In steps that are traced from now on."""
        self._settings = replace(self._settings, latch=latch)
        self.hook.settings = replace(self.hook.settings, latch=latch)

    def number_steps(self, offset: int) -> None:
        self.hook.configure(replace(self._settings, offset=offset))

    def variables(self) -> dict[str, tf.Variable]:
        names = self.hook.names.of(self._adapter.variables())
        names += [name for buffer in self._buffers() for name in buffer.layout.columns]
        return {name: backing(self.hook.names.variables[name]) for name in names}

    def calls(self) -> int:
        state = self.hook.state
        return int(state.memory.fetch(state.calls)) if state else 0

    def iterations(self) -> int | None:
        counter, session = self._adapter.counter(None), self._settings.session
        if counter is None:
            return None
        return int(counter.numpy() if session is None else session.run(counter))

    def room(self) -> float:
        rooms = (buffer.room(self._settings.detail_every) for buffer in self._buffers())
        return min(rooms, default=math.inf)

    def fetch(self, before: int) -> list[Rows]:
        buffers = self._buffers()
        manifests = {buffer.layout: self._manifest(buffer.layout) for buffer in buffers}
        found = (buffer.fetch(before, manifests[buffer.layout]) for buffer in buffers)
        return [rows for rows in found if len(rows.facts)]

    def audit(self, step: int) -> Audit:
        hook = self.hook
        assert hook.state is not None
        memory = hook.state.memory
        weights = weights_of(hook.model) or list(hook.names.variables.values())
        if memory.graph is not None and hook.model is None:
            weights = self._weights_in(memory.graph)
        # A fixed weight that holds -Inf, and nothing worse, is a mask.
        damaged = [
            weight
            for weight in weights
            if backing(weight).dtype.is_floating
            and memory.is_damaged(first_copy(weight), allow_minus_inf=not weight.trainable)
        ]
        trainable = hook.names.of([weight for weight in damaged if weight.trainable])
        others = hook.names.of([weight for weight in damaged if not weight.trainable])
        return Audit(step, tuple(trainable), tuple(others))

    def is_holding(self) -> bool:
        return bool(self.hook.state and self.hook.state.is_holding())

    def release(self) -> None:
        if self.hook.state:
            self.hook.state.release()

    def store(self) -> Store | None:
        return (
            Store(*internals.shared_values()) if support.worker_count(self._adapter) > 1 else None
        )

    def _buffers(self) -> list[Buffer]:
        return self.hook.state.buffers if self.hook.state else []

    def _manifest(self, layout: Layout) -> Manifest:
        """It is made anew only when training has revealed more."""
        known = layout.columns, layout.seen_dropped, layout.sparse, layout.sampled
        if layout not in self._manifests or self._manifests[layout][0] != known:
            columns, dropped, sparse, sampled = known
            weights = {name: backing(self.hook.names.variables[name]) for name in columns}
            variables = [
                VariableInfo(
                    n,
                    tuple(w.shape.as_list()),
                    w.dtype.base_dtype.name,
                    n in sparse,
                    estimated_update=n in sampled,
                )
                for n, w in weights.items()
            ]
            versions = {"tensorflow": tf.__version__, "keras": keras.__version__}
            every = self._settings.detail_every
            made = make_manifest(layout.chain, variables, self._info, every, versions, dropped)
            self._manifests[layout] = known, made
        return self._manifests[layout][1]

    def _weights_in(self, graph: tf.Graph) -> list[Variable]:
        with graph.as_default():
            own = self._adapter.inner.variables
            slots = {id(slot) for slot in (own() if callable(own) else own)}
            return [v for v in tf.compat.v1.global_variables() if id(v) not in slots]
