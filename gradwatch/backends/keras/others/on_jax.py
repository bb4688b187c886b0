"""Keras on JAX. The train function is made again, with the rows among its outputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from gradwatch.backends.jax import internals as of_jax
from gradwatch.backends.jax.backend import JaxBackend
from gradwatch.backends.jax.names import forward_order
from gradwatch.backends.jax.routes import Outlet
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.step.rows import Form
from gradwatch.backends.jax.unwatched import Unwatched
from gradwatch.backends.keras.aliases import Model, Optimizer
from gradwatch.backends.keras.others import fitting, hook, internals, optimizers
from gradwatch.backends.keras.others.jax_call import KerasCall, value_of
from gradwatch.backends.patches import Patches
from gradwatch.chain.arrays import Array
from gradwatch.events.manifest import VariableInfo

_CACHE = "_gradwatch"


class Hook(hook.Hook):
    methods = ("apply", "stateless_apply")
    # Takes the calls while `fit` traces its step.
    outlet: Outlet | None = None

    def rebuild(self) -> None:
        of_jax.check_traces()
        super().rebuild()
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._unwatched = Unwatched(self.before_clip, self.advice, hook.TO_WATCH)

    def call(
        self,
        method: str,
        optimizer: Optimizer,
        original: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        act = self._stateful if method == "apply" else self._stateless
        return act(optimizer, *args, **kwargs)

    def _stateless(
        self, optimizer: Optimizer, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        arguments, original = (
            (optimizer_variables, grads, trainable_variables),
            optimizer.stateless_apply,
        )
        is_ours = self.outlet is not None and self.outlet.is_reachable()
        if not optimizer.built or not (is_ours or any(self.attachments)):
            return original(*arguments)
        call = KerasCall(optimizer, original, self.names, self._arrange, arguments)
        return self.outlet.record(call) if self.outlet and is_ours else self._unwatched.run(call)

    def _stateful(self, optimizer: Optimizer, grads: Any, trainable_variables: Any = None) -> None:
        if not optimizer.built and trainable_variables is not None:
            optimizer.build(trainable_variables)
        trained = internals.built_variables(self.inner)
        chosen = trained if trainable_variables is None else list(trainable_variables)
        given = dict(zip(map(id, chosen), grads, strict=False))
        if not grads or len(grads) != len(chosen) or not given.keys() <= set(map(id, trained)):
            optimizer.apply(grads, trainable_variables)  # Keras says what is wrong
            return
        state, weights = ([v.value for v in part] for part in (optimizer.variables, trained))
        weights, state = self._stateless(
            optimizer, state, [given.get(id(v)) for v in trained], weights
        )
        for variable, value in zip(
            [*trained, *optimizer.variables], [*weights, *state], strict=True
        ):
            variable.assign(value)

    def _arrange(self, gradients: Mapping[str, Array], weights: Mapping[str, Array]) -> Layout:
        if (key := tuple(weights)) not in self._layouts:
            self.advise([self.names.variables[name] for name in key])
            order = forward_order(gradients, weights, key, within_layers=False)
            variables = [VariableInfo(n, weights[n].shape, weights[n].dtype.name) for n in order]
            clip = dict.fromkeys(
                self.clips, lambda g: g.changed(optimizers.clipped(self.inner, g.present))
            )
            self._layouts[key] = Layout(self.before_clip, clip, variables)  # type: ignore[arg-type]
        return self._layouts[key]


class _Backend(JaxBackend):
    def __init__(self, hook: hook.Hook, model: Model) -> None:
        info, versions = optimizers.describe(hook.inner), {"keras": keras.__version__}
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
