"""What is attached to one optimizer, on its instance, which a saved model leaves out."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import keras

from gradwatch.backends.keras.aliases import Model, Optimizer, Variable
from gradwatch.backends.keras.others import internals
from gradwatch.backends.keras.others.names import Names
from gradwatch.backends.keras_optimizers import innermost, own_accumulation, own_clip
from gradwatch.backends.patches import Patches
from gradwatch.chain.advice import Advice, Chain
from gradwatch.chain.equality import same_chain
from gradwatch.chain.plan import make_plan
from gradwatch.chain.problems import warn, wrong_backend
from gradwatch.chain.processors import GradientProcessor

TO_WATCH = "Pass gradwatch.GradWatch(logdir) to fit."


class Hook:
    """A subclass takes the place of `methods`, on the optimizer and any loss scaler around it.

    It has a method of each name, which gets the optimizer, the original method and the arguments.
    The optimizer's calls of itself go straight to the original.
    """

    methods: tuple[str, ...]

    def __init__(self, inner: Optimizer, model: Model) -> None:
        internals.check_optimizer(inner)
        if hasattr(inner, "optimizers"):
            raise NotImplementedError(
                f"gradwatch follows a MultiOptimizer only on TensorFlow, and this is "
                f"{keras.backend.backend()}. For a rate by layer, use ScaleUpdate."
            )
        self.inner, self.names, self.advice = inner, Names(model), Advice()
        self.attachments: list[Chain] = []
        self.is_claimed = self._is_inside = False
        self._patches = Patches()
        self.rebuild()

    @staticmethod
    def find(optimizer: Optimizer) -> "Hook | None":
        return getattr(vars(innermost(optimizer)).get("apply"), "hook", None)

    def rebuild(self) -> None:
        """The attachments have changed."""
        accumulation, clip = own_accumulation(self.inner), own_clip(self.inner)
        stages = [accumulation] if accumulation else []
        attached = (stage for chain in self.attachments for stage in chain)
        # Keras accumulates before a chain, and clips after it.
        self.before_clip: tuple[GradientProcessor, ...] = (*stages, *attached)
        self.clips = [clip] if clip else []

    def install(self, optimizer: Optimizer) -> None:
        for target in (self.inner, optimizer):
            for method in self.methods:
                if not hasattr(vars(target).get(method), "hook"):
                    self._patches.set(target, method, self._replacement(target, method))

    def remove(self) -> None:
        self._patches.close()

    def advise(self, variables: Sequence[Variable]) -> None:
        names = self.names.of(variables)
        plan = make_plan(self.before_clip, names)
        self.advice.on_patterns(self.before_clip, plan, names)
        self.advice.on_hits(self.before_clip, plan)

    def _replacement(self, optimizer: Optimizer, method: str) -> Callable[..., Any]:
        original = getattr(optimizer, method)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return original(*args, **kwargs)
            self._is_inside = True
            try:
                return getattr(self, method)(optimizer, original, *args, **kwargs)
            finally:
                self._is_inside = False

        replacement.hook = self  # type: ignore[attr-defined]
        return replacement


def framework() -> Any:
    """The module for the backend that Keras is set to."""
    backend = keras.backend.backend()
    if backend not in ("jax", "torch"):
        raise wrong_backend(backend)
    return import_module(f"gradwatch.backends.keras.others.on_{backend}")


def hooked(optimizer: Optimizer, model: Model) -> Hook:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"gradwatch attaches to an optimizer, but got {optimizer!r}. "
            "Pass the optimizer itself, such as keras.optimizers.Adam() or model.optimizer."
        )
    hook = Hook.find(optimizer) or framework().Hook(innermost(optimizer), model)
    hook.install(optimizer)
    return hook


@contextlib.contextmanager
def claimed(optimizer: Optimizer, model: Model, chain: Chain) -> Iterator[Hook]:
    """Hook the optimizer, with `chain` before what it has, for the length of one `fit`."""
    was_hooked, hook = Hook.find(optimizer) is not None, hooked(optimizer, model)
    if hook.is_claimed:
        raise RuntimeError("This optimizer is already being watched. Use one GradWatch.")
    hook.is_claimed = True
    try:
        if chain and any(same_chain(chain, other) for other in hook.attachments):
            chain = ()
            warn("GradWatch's processors are already attached to the optimizer. They run once.")
        hook.attachments.insert(0, chain)
        hook.rebuild()
        make_plan(hook.before_clip, [])  # refuses equal tap names
        yield hook
    finally:
        hook.attachments = [other for other in hook.attachments if other is not chain]
        hook.is_claimed = False
        hook.rebuild()
        if not was_hooked:
            hook.remove()
