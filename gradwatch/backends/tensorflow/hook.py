"""The hook: replaces one method on the optimizer instance, and keeps what is attached to it.

The optimizer's class and variables stay as they were, so a checkpoint holds nothing of ours.
"""

import types
from typing import Literal

from gradwatch.backends.keras_optimizers import innermost
from gradwatch.backends.patches import Patches
from gradwatch.backends.tensorflow.advice import Advice
from gradwatch.backends.tensorflow.aliases import Model, Optimizer
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.names import Names, forward_order
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter
from gradwatch.backends.tensorflow.step.state import Settings, State
from gradwatch.chain import processors as p
from gradwatch.chain.wrappers import Accumulate, AfterUpdate

_ATTRIBUTE = "_gradwatch"


class Hook:
    """An optimizer and the loss scalers around it share one, which records the outermost call."""

    def __init__(self) -> None:
        self.names = Names()
        # The latest model given, even if names were fixed before it.
        self.model: Model = None
        self.settings = Settings()
        self.state: State | None = None
        self.claimed: Literal["fit", "loop"] | None = None
        self.advice = Advice()
        self.saw_no_gradient = False
        # For `watcher.wrap`. Traced steps hold on to it, so it outlives a watcher.
        self.inspector: object = None
        # What each call of `apply_grad_processors` attached, the first to run first.
        self.attachments: list[tuple[p.GradientProcessor, ...]] = []
        self.adapters: dict[int, Adapter] = {}
        self._patches = Patches()
        self._layouts: dict[object, Layout] = {}
        # While the optimizer runs, when its calls of itself go straight through.
        self.is_inside = False

    @staticmethod
    def find(optimizer: Optimizer) -> "Hook | None":
        hook: Hook | None = getattr(innermost(optimizer), "__dict__", {}).get(_ATTRIBUTE)
        return hook

    def install(self, adapter: Adapter, replacement: types.MethodType, model: Model) -> None:
        self._adopt(model)
        adapter.inner.__dict__[_ATTRIBUTE] = self
        if id(adapter.optimizer) not in self.adapters:
            self.adapters[id(adapter.optimizer)] = adapter
            self._patches.set(adapter.optimizer, adapter.method, replacement)

    def _adopt(self, model: Model) -> None:
        """The first to attach a pattern, or to take a step, fixes the names."""
        if model is None:
            return
        names = Names(model)
        self.model = model
        patterns = any(not isinstance(stage, Accumulate | AfterUpdate) for stage in self.chain)
        if not (patterns or self.names.variables or self.names.model is not None):
            self.names = names

    def claim(self, by: Literal["fit", "loop"]) -> None:
        """For a watcher, of which there can be one at a time."""
        if self.claimed:
            raise RuntimeError(
                "This optimizer is already being watched. Use one GradWatch or one watch block."
            )
        self.claimed = by

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        if self.state:
            self.state.configure(settings)

    def release(self, added: tuple[p.GradientProcessor, ...] | None) -> None:
        """The watcher leaves, with the chain that it `added`. Traced steps keep their state."""
        self.claimed = None
        self.attachments = [chain for chain in self.attachments if chain is not added]
        if not self.attachments:
            self._patches.close()
            self.adapters.clear()
        if self.settings.watched:
            self.configure(Settings())
        self.settings = Settings()

    def remove(self, optimizer: Optimizer) -> None:
        self._patches.close()
        del innermost(optimizer).__dict__[_ATTRIBUTE]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the optimizer has no hook, just as one that was saved and loaded."""
        return type(None), ()

    @property
    def chain(self) -> tuple[p.GradientProcessor, ...]:
        return tuple(stage for attachment in self.attachments for stage in attachment)

    @property
    def chain_key(self) -> tuple[int, ...]:
        """By identity, since a user's processor may be unhashable. Layouts keep them alive."""
        return tuple(map(id, self.chain))

    def layout(self, adapter: Adapter, names: tuple[str, ...]) -> Layout:
        key = id(adapter.optimizer), self.chain_key, repr([clip for clip, _ in adapter.own_clips()])
        if key not in self._layouts:
            self._layouts[key] = Layout(adapter, self.chain)
        layout = self._layouts[key]
        known = set(layout.columns)
        if not known.issuperset(names):
            every = dict.fromkeys([*self.names.of(adapter.variables()), *names])
            layout.extend(forward_order(self.names, [n for n in every if n not in known]))
            self.advice.on_plan(layout, self.names, self.model)
        return layout
