"""The hook on JAX, which runs the chain in `stateless_apply`, whether `fit` calls that or not."""

from collections.abc import Callable, Mapping
from typing import Any

from gradwatch.backends.jax import internals as of_jax
from gradwatch.backends.jax.names import forward_order
from gradwatch.backends.jax.routes import Outlet
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.unwatched import Unwatched
from gradwatch.backends.keras.aliases import Optimizer
from gradwatch.backends.keras.others import hook, internals, optimizers
from gradwatch.backends.keras.others.jax_call import KerasCall
from gradwatch.chain.arrays import Array
from gradwatch.events.manifest import VariableInfo


class Hook(hook.Hook):
    methods = ("apply", "stateless_apply")
    # Takes the calls while `fit` traces its step.
    outlet: Outlet | None = None

    def rebuild(self) -> None:
        of_jax.check_traces()
        super().rebuild()
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._unwatched = Unwatched(self.before_clip, self.advice, hook.TO_WATCH)

    def stateless_apply(
        self,
        optimizer: Optimizer,
        original: Callable[..., Any],
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        arguments = optimizer_variables, grads, trainable_variables
        is_ours = self.outlet is not None and self.outlet.is_reachable()
        if not optimizer.built or not (is_ours or any(self.attachments)):
            return original(*arguments)
        call = KerasCall(optimizer, original, self.names, self._arrange, arguments)
        return self.outlet.record(call) if self.outlet and is_ours else self._unwatched.run(call)

    def apply(
        self,
        optimizer: Optimizer,
        original: Callable[..., Any],
        grads: Any,
        trainable_variables: Any = None,
    ) -> None:
        if not optimizer.built and trainable_variables is not None:
            optimizer.build(trainable_variables)
        trained = internals.built_variables(self.inner)
        chosen = trained if trainable_variables is None else list(trainable_variables)
        given = dict(zip(map(id, chosen), grads, strict=False))
        if not grads or len(grads) != len(chosen) or not given.keys() <= set(map(id, trained)):
            original(grads, trainable_variables)  # Keras says what is wrong
            return
        state, weights = ([v.value for v in part] for part in (optimizer.variables, trained))
        weights, state = self.stateless_apply(
            optimizer,
            optimizer.stateless_apply,
            state,
            [given.get(id(v)) for v in trained],
            weights,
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
