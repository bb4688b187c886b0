"""`watcher.jit`: the user's step, with two hidden arguments in and its rows out."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from gradwatch.backends.jax import internals
from gradwatch.backends.jax.backend import JaxBackend
from gradwatch.backends.jax.hook import Hook, listening
from gradwatch.backends.jax.inspection import flax
from gradwatch.backends.jax.inspection.arguments import Arguments, Batch, as_tuple
from gradwatch.backends.jax.inspection.entries import entry_layers
from gradwatch.backends.jax.inspection.inspector import Inspector
from gradwatch.backends.jax.inspection.latch import kept_if, loss_failed
from gradwatch.backends.jax.optimizers.call import OptaxCall
from gradwatch.backends.jax.routes import Outlet
from gradwatch.backends.jax.step.rows import Form
from gradwatch.chain.arrays import Array

_HIDDEN = ("gradwatch_state", "gradwatch_kept")


@dataclass
class Recording:
    hook: Hook
    backend: JaxBackend
    inspector: Inspector | None = None
    # Each number that the latest step returned, and a copy that no later step is given to donate.
    copies: Sequence[tuple[Array, Array]] = ()


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Traced:
    """What tracing showed. It comes back from every call, with the arrays."""

    forms: Sequence[Form]
    batch: Batch


@dataclass
class _Listener:
    hook: Hook
    outlet: Outlet

    def take(self, hook: Hook, call: OptaxCall, state: Any) -> Any:
        is_ours = hook is self.hook and self.outlet.is_reachable()
        return self.outlet.record(call) if is_ours else None


class Compiled:
    """Outside the `with` block, it is the step as `jax.jit` would have made it."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        current: Callable[[], Recording | None],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._current = function, options, current
        self._plain = jax.jit(function, **options)  # which refuses wrong options at once
        self._arguments = Arguments(function, options)
        self._jit: Callable[..., Any] | None = None
        self._recorded = functools.cache(self._compile)
        # The settings that the latest call left on the device for the next, and their values.
        # Sending them from the host takes half as long as a small model's whole step.
        self._settings: Array = None
        self._foreseen: list[int] = []

    def __getattr__(self, name: str) -> Any:
        """`lower`, `eval_shape` and the like."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._jit is None:
            self._jit = flax.jit_for((args, kwargs))
            self._plain = self._jit(self._function, **self._options)
        recording = self._current()
        if recording is None or not internals.is_eager():
            return self._plain(*args, **kwargs)
        return self._record(recording, args, kwargs)

    def _record(self, recording: Recording, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        hook, backend, inspector = recording.hook, recording.backend, recording.inspector
        placed = functools.partial(_placed, (args, kwargs))
        values = backend.settings().tolist()
        settings = self._settings if values == self._foreseen else placed(np.int32(values))
        memory = placed(backend.memory) if backend.memory.size else None
        latch = None
        kept: list[Array] = []
        if inspector:
            given, inspector.result = self._arguments.given(args, kwargs), None
            latch, kept = inspector.latch.before(given, placed)

        step = self._recorded(hook, len(args))
        kept, result, ours = step((settings, memory, latch), kept, *args, **kwargs)

        (self._settings, memory, latch), traced, rows, copies = ours
        self._foreseen = [values[0] + len(rows), *values[1:]]
        for form, row in zip(traced.forms, rows, strict=True):
            backend.add(form, row, memory)
        leaves = jax.tree.leaves(result)
        recording.copies = [(leaves[place], copy) for place, copy in copies.items()]
        if inspector:
            inspector.latch.after(traced.batch, latch, kept)
            inspector.after(given, traced.batch, result)
        return result

    def _compile(self, hook: Hook, count: int) -> Any:
        """For calls with `count` positional arguments."""
        assert self._jit is not None
        return self._jit(self._with_rows(hook), **self._shifted(count))

    def _with_rows(self, hook: Hook) -> Callable[..., Any]:
        def step(state: Any, kept: list[Array], /, *args: Any, **kwargs: Any) -> Any:
            settings, memory, latch = state
            given, outlet = self._arguments.given(args, kwargs), Outlet(settings, memory)
            with listening(_Listener(hook, outlet)):
                result = self._function(*args, **kwargs)
            if latch is not None:
                latch, kept = kept_if(outlet.failed | loss_failed(result), latch, given, kept)
            shapes = [v.shape for form in outlet.forms[:1] for v in form.layout.variables]
            batch = given.batch(shapes)
            traced = _Traced(outlet.forms, replace(batch, entries=entry_layers(given, batch)))
            leaves = enumerate(jax.tree.leaves(result))
            copies = {place: leaf for place, leaf in leaves if np.shape(leaf) == ()}
            state = outlet.next_settings(), outlet.memory, latch
            # JAX pairs donated arrays with results in order, so `kept` comes first in both.
            return kept, result, (state, traced, outlet.rows, copies)

        step.__name__ = step.__qualname__ = getattr(self._function, "__name__", "step")
        hidden = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in _HIDDEN]
        own = self._arguments.signature.parameters.values()
        step.__signature__ = inspect.Signature([*hidden, *own])  # type: ignore[attr-defined]
        return step

    def _shifted(self, count: int) -> dict[str, Any]:
        """The options, for a step whose `count` arguments come after the hidden ones."""
        options, shift = dict(self._options), len(_HIDDEN)
        for kind, ours in (("static", ()), ("donate", (1,))):
            places, names = self._arguments.chosen(kind)
            options[f"{kind}_argnums"] = (*ours, *(i + shift * (i >= 0) for i in places))
            options[f"{kind}_argnames"] = names
        if "in_shardings" in options:
            given = options["in_shardings"]
            each = count - len(self._arguments.chosen("static")[0])
            spread = as_tuple(given) if isinstance(given, tuple | list) else (given,) * each
            options["in_shardings"] = (None,) * shift + spread
        if "out_shardings" in options:
            options["out_shardings"] = (None, options["out_shardings"], None)
        return options


def _placed(arguments: Any, value: Array) -> Array:
    """Where the step will leave it. Anywhere else, the step would be compiled twice."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if (sharding := _replicated_like(arguments)) is None:
        return jax.device_put(value)
    # Unlike `device_put`, this does not wait for other processes to do the same.
    return jax.make_array_from_callback(value.shape, sharding, np.asarray(value).__getitem__)


def _replicated_like(arguments: Any) -> Any:
    """None if nothing ties the step to its devices."""
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array) and leaf.committed:
            if isinstance(leaf.sharding, jax.NamedSharding):
                return jax.NamedSharding(leaf.sharding.mesh, jax.P())
            return leaf.sharding if len(leaf.devices()) == 1 else None
    return None
