"""A hook's variables on the device. A compiled step holds on to them, so they outlive a watcher."""

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from gradwatch.backends.tensorflow.aliases import Variable
from gradwatch.backends.tensorflow.buffers.buffer import Buffer
from gradwatch.backends.tensorflow.inspection.latch import Latch
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.memory import Memory
from gradwatch.backends.tensorflow.step.accumulation import Accumulator
from gradwatch.backends.tensorflow.step.guard import Guard
from gradwatch.backends.tensorflow.step.spikes import spike_memory
from gradwatch.chain import processors as p
from gradwatch.chain.wrappers import Accumulate
from gradwatch.recording.options import Options

# Eager training may call the optimizer with ever new subsets, each with its own buffer.
_MOST_BUFFERS = 32


@dataclass(frozen=True)
class Settings:
    """What the watcher tells the step."""

    watched: bool = False
    detail_every: int = Options.detail_every
    # A step's number, less that of its call.
    offset: int = 0
    # The least number of calls that a ring must hold.
    least_room: int = 0
    session: tf.compat.v1.Session = None
    # With replay: what keeps the weights of a step that fails.
    latch: Latch | None = None

    def vector(self) -> list[int]:
        return [int(self.watched), self.detail_every, self.offset]


class State:
    def __init__(self, device: str | None, settings: Settings) -> None:
        self.memory = Memory(device)
        self.memory.session = settings.session
        # Counters are float64, since a GPU leaves several ops on integers to the host.
        self.settings = self.memory.variable([3], tf.float64, settings.vector())
        # Recorded calls so far. It advances last, so every row below it is complete.
        self.calls = self.memory.variable([], tf.float64)
        # A new list replaces it on each change, since the drain's thread reads it.
        self.buffers: list[Buffer] = []
        self._guards: dict[Layout, Guard] = {}
        self._spike_memories: dict[Layout, dict[int, tf.Variable]] = {}
        self._accumulators: dict[tuple[Accumulate, tuple[str, ...]], Accumulator] = {}

    def configure(self, settings: Settings) -> None:
        self.memory.session = settings.session or self.memory.session
        self.memory.initialize()
        self.memory.put(self.settings, settings.vector())

    def restart(self) -> None:
        """For a new watcher."""
        self.release()
        if self.memory.graph is None:
            self.buffers = [buffer for buffer in self.buffers if buffer.graphs]
        for buffer in self.buffers:
            buffer.restart()

    def is_holding(self) -> bool:
        """Whether a check is holding the updates."""
        return any(guard.is_holding() for guard in list(self._guards.values()))

    def release(self) -> None:
        """Let updates through again, after a check has held them."""
        for guard in list(self._guards.values()):
            guard.release()

    def buffer(self, layout: Layout, names: tuple[str, ...], settings: Settings) -> Buffer:
        for buffer in self.buffers:
            roomy = buffer.room(settings.detail_every) >= settings.least_room
            if buffer.layout is layout and buffer.names == names and roomy:
                break
        else:
            if len(self.buffers) > _MOST_BUFFERS and self.memory.graph is None:
                self.buffers = [buffer for buffer in self.buffers if buffer.in_use]
            buffer = Buffer(self.memory, layout, names, settings.detail_every, settings.least_room)
            self.buffers = [*self.buffers, buffer]
        buffer.prepare()
        return buffer

    def guard(self, layout: Layout) -> Guard | None:
        if layout not in self._guards and layout.indices_of(p.CheckGradient):
            self._guards[layout] = Guard(self.memory, layout)
        return self._guards.get(layout)

    def spike_memories(self, layout: Layout) -> dict[int, tf.Variable]:
        """By the place of each `SkipSpikes` in the chain."""
        if layout not in self._spike_memories:
            self._spike_memories[layout] = {
                index: spike_memory(self.memory, stage)
                for index, stage in enumerate(layout.chain)
                if isinstance(stage, p.SkipSpikes)
            }
        return self._spike_memories[layout]

    def accumulators(
        self, layout: Layout, variables: Mapping[str, Variable]
    ) -> dict[int, Accumulator]:
        found = {}
        for index, stage in enumerate(layout.chain):
            if isinstance(stage, Accumulate) and stage is not layout.own_accumulation:
                key = stage, tuple(variables)
                if key not in self._accumulators:
                    hits = set(layout.plan[index].hits)
                    live = {name: v for name, v in variables.items() if name in hits}
                    self._accumulators[key] = Accumulator(self.memory, stage, live)
                found[index] = self._accumulators[key]
        return found
