"""One call of `stateless_apply`: see `gradwatch.backends.jax.step.step.Call`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from gradwatch.backends.jax.step.details import Change
from gradwatch.backends.jax.step.gradients import distinct
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.step.sources import times
from gradwatch.backends.jax.step.step import Applied, Gathering, Handover
from gradwatch.backends.keras.aliases import Optimizer, Variable
from gradwatch.backends.keras.others import internals, optimizers
from gradwatch.backends.keras.others.names import Names
from gradwatch.backends.keras_optimizers import innermost, is_overwritten
from gradwatch.chain.arrays import Array


class KerasCall:
    def __init__(
        self,
        optimizer: Optimizer,
        original: Callable[..., Any],
        names: Names,
        arrange: Callable[[Mapping[str, Array], Mapping[str, Array]], Layout],
        arguments: tuple[Sequence[Array], Sequence[Array | None], Sequence[Array]],
    ) -> None:
        self._optimizer, self._inner = optimizer, innermost(optimizer)
        self._original, self._names = original, names
        self._state, self._given, self._weights = map(list, arguments)
        trained = internals.built_variables(self._inner)
        self._places = {
            name: place
            for place, name in enumerate(names.of(trained))
            if not is_overwritten(trained[place])
        }
        self._weights = list(map(keras.ops.convert_to_tensor, self._weights))
        weights = {name: self._weights[place] for name, place in self._places.items()}
        given = {name: self._given[place] for name, place in self._places.items()}
        self.layout = arrange(given, weights)
        self.variables: Mapping[str, Array] = distinct({n: weights[n] for n in self.layout.names})
        self.gradients: Mapping[str, Array] = {name: given[name] for name in self.layout.names}
        self.skips_overflow = optimizer is not self._inner
        with keras.StatelessScope(list(zip(optimizer.variables, self._state, strict=True))):
            self.loss_scale = optimizers.loss_scale(optimizer)
            self._rate = keras.ops.convert_to_tensor(self._inner.learning_rate)
        self._calls = self._value(internals.calls_taken(self._inner), self._state)

    def gathering(self) -> Gathering:
        if not (steps := self._inner.gradient_accumulation_steps):
            return Gathering()
        return Gathering((self._calls + 1) % steps == 0, self._calls % steps + 1)

    def total(self, micro_batch: Mapping[str, Array]) -> dict[str, Array]:
        def mean(name: str, gradient: Array) -> Array:
            so_far = internals.accumulator(self._inner, self._names.variables[name])
            return (
                gradient + self._value(so_far, self._state)
            ) / self._inner.gradient_accumulation_steps

        return {name: mean(name, gradient) for name, gradient in micro_batch.items()}

    def apply(self, handover: Handover | None) -> Applied:
        if handover is None:
            weights, state = self._original(self._state, self._given, self._weights)
        else:
            weights, state = self._adjusted(handover)
        changes = {n: Change(old, weights[self._places[n]]) for n, old in self.variables.items()}
        counts = self._calls, self._value(internals.calls_taken(self._inner), state)
        return Applied((weights, state), changes, counts, self._rate)

    def _adjusted(self, handover: Handover) -> tuple[list[Array], list[Array]]:
        pairs = [
            (handover.gradients.get(name), self._names.variables[name]) for name in self._places
        ]
        with optimizers.handing_over(self._inner, pairs):
            weights, state = map(list, self._original(self._state, self._given, self._weights))
        for name, factor in handover.factors.items():
            place, old = self._places[name], self.variables[name]
            weights[place] = old + times(weights[place] - old, factor)
        if handover.allowed is not True:
            old = [self._weights, self._held(handover.discards_total)]
            weights, state = jax.tree.map(
                lambda a, b: jnp.where(handover.allowed, a, b), [weights, state], old
            )
        return weights, state

    def _held(self, discards_total: Array) -> list[Array]:
        """The optimizer's state after a call that is not allowed."""
        state = list(map(keras.ops.convert_to_tensor, self._state))
        if discards_total is False:
            return state
        inner = self._inner
        trained = internals.built_variables(inner)
        afresh = {id(internals.accumulator(inner, variable)): 0 for variable in trained}
        afresh[id(internals.calls_taken(inner))] = self._calls + 1 - self.gathering().batches
        return [
            jnp.where(discards_total, afresh[id(own)], value) if id(own) in afresh else value
            for own, value in zip(self._optimizer.variables, state, strict=True)
        ]

    def _value(self, variable: Variable, state: Sequence[Array]) -> Array:
        return keras.ops.convert_to_tensor(value_of(variable, self._optimizer, state))


def value_of(variable: Variable, optimizer: Optimizer, state: Sequence[Array]) -> Array:
    """One of the optimizer's variables, among the values of them all."""
    return next(v for own, v in zip(optimizer.variables, state, strict=True) if own is variable)
