"""`fit` on JAX. The train function is made again, with the rows among its outputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from gradwatch.backends.jax.backend import JaxBackend
from gradwatch.backends.jax.routes import Outlet
from gradwatch.backends.jax.step.rows import Form
from gradwatch.backends.keras.aliases import Model
from gradwatch.backends.keras.others import fitting, internals
from gradwatch.backends.keras.others.jax_call import value_of
from gradwatch.backends.keras.others.jax_hook import Hook
from gradwatch.backends.keras_optimizers import describe, settings_of
from gradwatch.backends.patches import Patches
from gradwatch.chain.arrays import Array

_CACHE = "_gradwatch"


class _Backend(JaxBackend):
    def __init__(self, hook: Hook, model: Model) -> None:
        info, versions = describe(hook.inner, settings_of(hook.inner)), {"keras": keras.__version__}
        super().__init__(hook.inner, hook.before_clip, info, versions)
        self.model, self._hook = model, hook

    def variables(self) -> dict[str, object]:
        trained = internals.built_variables(self._hook.inner)
        return dict(zip(self._hook.names.of(trained), trained, strict=True))


@dataclass(frozen=True)
class _Slice:
    """One step's part of an output, which is cut out on the host."""

    whole: Array
    index: int

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(np.asarray(self.whole)[self.index], dtype)


@dataclass
class _Compiled:
    """Our train function, kept on Keras's own so that a second `fit` need not trace again."""

    key: object
    model: Model
    fitting: "Fitting | None" = None
    # What the trace showed: the structure of the logs and of our outputs, and each row's form.
    structures: tuple[Any, Any] = (None, None)
    forms: dict[str, Sequence[Form]] = field(default_factory=dict)
    # What the guards have seen, for the next `fit`.
    memories: dict[str, Array] = field(default_factory=dict)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return internals.jax_function(self.model, lambda state, data: self._step(state, data))

    def _step(self, state: Sequence[Any], data: Any) -> tuple[Any, tuple[Any, ...]]:
        assert self.fitting is not None
        *own, carried = state
        outlets = {name: Outlet(*carried[name]) for name in self.fitting.hooks}
        outlet = next(iter(outlets.values()))

        def kept(loss: Array) -> Array | None:
            return jnp.mean(jnp.asarray(loss, "float32")) if outlet.is_reachable() else None

        with Patches() as patches:
            losses = fitting.Losses(self.model, patches, kept)
            for name, one in self.fitting.hooks.items():
                patches.set(one, "outlet", outlets[name])
            logs, own = self.model.train_step(tuple(own), data)
        self.forms = {name: outlet.forms for name, outlet in outlets.items()}
        ours = {name: (o.rows, o.memory, losses.of(name)) for name, o in outlets.items()}
        leaves, self.structures = zip(*map(jax.tree.flatten, (logs, ours)), strict=True)
        # Keras joins the outputs of the steps of one call, along their first axis.
        outputs = [[jnp.asarray(leaf)[None] for leaf in part] for part in leaves]
        return outputs, (
            *own,
            {name: [o.next_settings(), o.memory] for name, o in outlets.items()},
        )


@jax.jit  # type: ignore[untyped-decorator]
def _last(arrays: list[Array]) -> list[Array]:
    return [array[-1] for array in arrays]


class Fitting(fitting.Fitting):
    hooks: dict[str, Hook]  # type: ignore[assignment]
    backends: Mapping[str, _Backend]

    def _attach(self, patches: Patches) -> dict[str, _Backend]:
        model = self.model
        internals.check_jax_model(model)
        key = [
            (id(h.inner), [id(s) for chain in h.attachments for s in chain])
            for h in self.hooks.values()
        ]
        self._compiled = vars(model.train_function).get(_CACHE)
        if self._compiled is None or self._compiled.key != key:
            self._compiled = vars(model.train_function)[_CACHE] = _Compiled(key, model)
        patches.set(self._compiled, "fitting", self)
        self._function = self._compiled.function
        # The device's own memories. It is given them to donate, so the drain reads a copy.
        self._memories: dict[str, Array] = {}
        backends = {name: _Backend(one, model) for name, one in self.hooks.items()}
        for name, memory in self._compiled.memories.items():
            backends[name].memory = memory
            backends[name].release()
        return backends

    def _run(self, *arguments: Any) -> Any:
        state, iterator = arguments
        if not self.session.has_started:
            own = internals.calls_taken(self.hooks["optimizer"].inner)
            self.backends["optimizer"].counter = int(value_of(own, self.model.optimizer, state[2]))
        self._begin()
        carried = {
            name: [
                b.settings(),
                b.memory if isinstance(b.memory, np.ndarray) else self._memories[name],
            ]
            for name, b in self.backends.items()
        }
        (logs, ours), (*state, carried) = self._function((*state, carried), iterator)
        internals.keep_jax_state(self.model, state)
        self._memories = {name: memory for name, (_, memory) in carried.items()}
        of_logs, of_ours = self._compiled.structures
        for index in range(len(ours[0])):
            outputs = jax.tree.unflatten(of_ours, [_Slice(leaf, index) for leaf in ours])
            for name, (rows, memory, _) in outputs.items():
                for form, row in zip(self._compiled.forms[name], rows, strict=True):
                    self.backends[name].add(form, row, memory)
                self._compiled.memories[name] = memory
            self._note({name: loss for name, (*_, loss) in outputs.items()})
        return jax.tree.unflatten(of_logs, _last(logs)), tuple(state)

    @staticmethod
    def _fetch(values: list[Array]) -> list[float]:
        return [float(np.asarray(value)) for value in values]
