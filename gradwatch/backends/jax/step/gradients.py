"""The gradients at one position in the chain, and their norms."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from gradwatch.backends.jax.step.branches import for_a_branch
from gradwatch.backends.jax.step.norms import Norms, norms, two_to
from gradwatch.backends.jax.step.sources import measuring_dtype, times
from gradwatch.chain.arrays import Array, Math
from gradwatch.chain.running import wrong_shape


@dataclass(frozen=True)
class Gradients:
    """See `gradwatch.chain.arrays.Gradients` for the methods that processors use."""

    # In the order of `norms`. A weight that the optimizer was not given is a `ShapeDtypeStruct`.
    variables: Mapping[str, Array]
    by_name: Mapping[str, Array | None]
    norms: Norms
    # What `by_name`, but not `norms`, have yet to be multiplied by. That costs a pass over them
    # all, so it waits until someone needs the elements.
    pending: Array | None = None

    @classmethod
    def measure(
        cls, variables: Mapping[str, Array], gradients: Mapping[str, Array | None]
    ) -> "Gradients":
        nothing = Norms.absent(len(variables), measuring_dtype(list(variables.values())))
        return cls(variables, {}, nothing).changed(gradients)

    @property
    def present(self) -> dict[str, Array]:
        return {name: g for name, g in self.by_name.items() if g is not None}

    def size(self, name: str) -> int:
        return int(self.variables[name].size)

    def finite(self) -> Array:
        return jnp.all(jnp.isfinite(self.norms.roots))

    def global_norm(self) -> Array:
        """In float32, whose greatest number stands for all finite ones beyond it."""
        if not self.present:
            return jnp.zeros((), np.float32)
        root, shift = self.norms.take(self._places(self.present)).joint()
        norm = jnp.minimum(root * two_to(shift, root.dtype), np.finfo(np.float32).max)
        return jnp.where(jnp.isfinite(root), norm, np.nan).astype(np.float32)

    def lazily_scaled(self, factor: Array) -> "Gradients":
        return replace(self.settled(), norms=self.norms.times(factor), pending=factor)

    def settled(self) -> "Gradients":
        if self.pending is None:
            return self
        true = {name: times(g, self.pending) for name, g in self.present.items()}
        return replace(self, by_name={**self.by_name, **true}, pending=None)

    def changed(self, gradients: Mapping[str, Array | None]) -> "Gradients":
        fresh = {
            name: g
            for name, g in gradients.items()
            if g is not None and g is not self.by_name.get(name)
        }
        grads = replace(self, by_name={**self.by_name, **gradients})
        if not fresh:
            return grads
        measured = norms(for_a_branch([*fresh.values()]))
        return replace(grads, norms=self.norms.put(self._places(fresh), measured))

    def without(self, names: Collection[str]) -> "Gradients":
        gone = set(names) & set(self.by_name)
        if not gone:
            return self
        kept = {name: g for name, g in self.by_name.items() if name not in gone}
        nothing = Norms.absent(len(gone), self.norms.roots.dtype)
        return replace(self, by_name=kept, norms=self.norms.put(self._places(gone), nothing))

    def scaled(self, factors: Mapping[str, float]) -> "Gradients":
        chosen = {name: g for name, g in self._among(factors).items() if factors[name] != 1}
        return self.changed({name: times(g, factors[name]) for name, g in chosen.items()})

    def each_within(self, limits: Mapping[str, float]) -> "Gradients":
        names = [name for name in self._among(limits) if self.size(name)]
        if not names:
            return self
        bounds = np.array([limits[name] for name in names], self.norms.roots.dtype)
        factors = self.norms.take(self._places(names)).factors_to(bounds)
        return self._shrunk(names, factors, list(factors))

    def jointly_within(
        self, limit: float, names: Collection[str], over: Collection[str]
    ) -> "Gradients":
        names, over = [name for name in self._among(names) if self.size(name)], self._among(over)
        if not names or not over:
            return self
        factor = self.norms.take(self._places(over)).joint().factors_to(limit)
        return self._shrunk(names, factor, [factor] * len(names))

    def mapped(
        self, names: Collection[str], func: Callable[[Math, Array, Array], Array], *, dense: bool
    ) -> "Gradients":
        return self.changed(
            {
                name: func(jnp, g, self.variables[name] if dense else None).astype(g.dtype)
                for name, g in self._among(names).items()
            }
        )

    def given_to(self, func: Callable[[Array, Array], Array], name: str) -> Array:
        return func(self.by_name[name], self.variables[name])

    def identity(self, variable: Array) -> int:
        return id(variable)

    def checked(self, result: Array, name: str, who: str) -> Array:
        before, variable = self.by_name[name], self.variables[name]
        if result is before:
            return result
        if jnp.shape(result) != variable.shape:
            raise wrong_shape(who, name, jnp.shape(result), variable.shape)
        return jnp.asarray(result, (variable if before is None else before).dtype)

    def _among(self, names: Collection[str]) -> dict[str, Array]:
        chosen = set(names)
        return {name: g for name, g in self.present.items() if name in chosen}

    def _places(self, names: Collection[str]) -> list[int]:
        place = {name: index for index, name in enumerate(self.variables)}
        return [place[name] for name in names]

    def _shrunk(self, names: Sequence[str], factors: Array, each: Sequence[Array]) -> "Gradients":
        new = {n: times(self.by_name[n], factor) for n, factor in zip(names, each, strict=True)}
        if any(gradient.dtype.itemsize < 4 for gradient in new.values()):
            return self.changed(new)  # rounding to half precision moves the norm
        places = self._places(names)
        derived = self.norms.put(places, self.norms.take(places).times(factors))
        return replace(self, by_name={**self.by_name, **new}, norms=derived)


def distinct(variables: Mapping[str, Array]) -> dict[str, Array]:
    """One array may stand for two variables, which a user's processor must tell apart."""
    first = {id(variable): name for name, variable in reversed(list(variables.items()))}
    return {name: v if first[id(v)] == name else jnp.copy(v) for name, v in variables.items()}
