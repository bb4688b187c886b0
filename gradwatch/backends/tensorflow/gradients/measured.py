"""The gradients at one position in the chain, and their norms."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Gradient, Variable
from gradwatch.backends.tensorflow.gradients import tensors
from gradwatch.backends.tensorflow.gradients.bundles import fill_in
from gradwatch.backends.tensorflow.gradients.norms import careful_norms, norms, row_norms
from gradwatch.backends.tensorflow.names import backing
from gradwatch.chain.arrays import Array, Math
from gradwatch.chain.problems import warn
from gradwatch.chain.running import wrong_shape
from gradwatch.events.block import ABSENT


@dataclass(frozen=True)
class Gradients:
    """See `gradwatch.chain.arrays.Gradients` for the methods that processors use."""

    # Every variable of the call, in the order of `norms`.
    variables: Mapping[str, Variable]
    # Those that no stage has dropped. A value is None if the loss does not depend on the variable.
    by_name: Mapping[str, Gradient | None]
    norms: tf.Tensor
    # What `by_name`, but not `norms`, are still multiplied by. Dividing costs a pass over them
    # all, so it waits until someone needs the elements.
    loss_scale: tf.Tensor | None = None

    @classmethod
    def measure(
        cls,
        variables: Mapping[str, Variable],
        gradients: Mapping[str, Gradient | None],
        loss_scale: tf.Tensor | None = None,
    ) -> "Gradients":
        grads = cls(variables, {}, absent(len(variables))).changed(gradients)
        if loss_scale is None:
            return grads
        return replace(grads, norms=_times(grads.norms, 1 / loss_scale), loss_scale=loss_scale)

    @property
    def present(self) -> dict[str, Gradient]:
        return {name: g for name, g in self.by_name.items() if g is not None}

    def among(self, names: Collection[str]) -> dict[str, Gradient]:
        chosen = set(names)
        return {name: g for name, g in self.present.items() if name in chosen}

    def places(self, names: Collection[str]) -> list[int]:
        place = {name: index for index, name in enumerate(self.variables)}
        return [place[name] for name in names]

    def norms_of(self, names: Collection[str]) -> tf.Tensor:
        places = self.places(names)
        everything = places == list(range(len(self.variables)))
        return self.norms if everything else tf.gather(self.norms, places)

    def size(self, name: str) -> int:
        return int(backing(self.variables[name]).shape.num_elements())

    def elements(self, name: str, gradient: Gradient) -> tf.Tensor:
        return tensors.elements(gradient, backing(self.variables[name]))

    def compact(self) -> "Gradients":
        """For a branch to read. XLA stores all that one may read, on every step."""
        small = {n: tensors.compact(g, backing(self.variables[n])) for n, g in self.present.items()}
        return replace(self, by_name={**self.by_name, **small})

    def finite(self) -> tf.Tensor:
        return tf.reduce_all(tf.math.is_finite(self.norms))

    def global_norm(self) -> tf.Tensor:
        return row_norms(tf.where(tf.not_equal(self.norms, ABSENT), self.norms, 0)[None])[0]

    def unscaled(self) -> "Gradients":
        if self.loss_scale is None:
            return self
        inverse = 1 / self.loss_scale
        true = {name: tensors.multiply(g, inverse) for name, g in self.present.items()}
        return replace(self, by_name={**self.by_name, **true}, loss_scale=None)

    def changed(self, gradients: Mapping[str, Gradient | None]) -> "Gradients":
        """With some gradients replaced, and measured again."""
        new = {
            name: None if g is None else tensors.as_gradient(g, backing(self.variables[name]))
            for name, g in gradients.items()
        }
        fresh = {n: g for n, g in new.items() if g is not None and g is not self.by_name.get(n)}
        grads = replace(self, by_name={**self.by_name, **new})
        if not fresh:
            return grads
        measured = norms([self.elements(name, g) for name, g in fresh.items()])
        return replace(grads, norms=fill_in(measured, self.places(fresh), self.norms))

    def without(self, names: Collection[str]) -> "Gradients":
        gone = set(names) & set(self.by_name)
        if not gone:
            return self
        kept = {name: g for name, g in self.by_name.items() if name not in gone}
        marked = fill_in(absent(len(gone)), self.places(gone), self.norms)
        return replace(self, by_name=kept, norms=marked)

    def merged(self, name: str) -> Gradient | None:
        """Anything but a product is wrong on slices that repeat a row."""
        gradient = self.by_name[name]
        if isinstance(gradient, tf.IndexedSlices):
            return tensors.merge_rows(gradient, backing(self.variables[name]))
        return gradient

    def given_to(self, func: Callable[[Array, Array], Array], name: str) -> Array:
        gradient, variable = self.merged(name), self.variables[name]
        try:
            return func(gradient, variable)
        except (TypeError, AttributeError):
            if not isinstance(gradient, tf.IndexedSlices):
                raise
        result = func(tensors.dense(self.by_name[name], backing(variable)), variable)
        warn(
            f"MapGradient's function cannot take the sparse gradient of {name!r}, so it gets "
            "a dense copy. For a large table, handle tf.IndexedSlices in the function."
        )
        return result

    def identity(self, variable: Variable) -> int:
        return id(backing(variable))

    def checked(self, result: Gradient, name: str, who: str) -> Gradient:
        if isinstance(result, tf.IndexedSlices):
            return result
        expected = backing(self.variables[name])
        result = tf.convert_to_tensor(result, dtype_hint=expected.dtype.base_dtype)
        if not result.shape.is_compatible_with(expected.shape):
            raise wrong_shape(who, name, result.shape, expected.shape)
        return tf.cast(result, expected.dtype.base_dtype)

    def mapped(
        self, names: Collection[str], func: Callable[[Math, Array, Array], Array], *, dense: bool
    ) -> "Gradients":
        new = {}
        for name, gradient in self.among(names).items():
            if dense:
                weight = backing(self.variables[name])
                value = tf.cast(tf.convert_to_tensor(weight), gradient.dtype)
                new[name] = func(tensors.MATH, tensors.dense(gradient, weight), value)
            else:
                new[name] = tensors.map_values(
                    self.merged(name), lambda g: func(tensors.MATH, g, None)
                )
        return self.changed(new)

    def each_within(self, limits: Mapping[str, float]) -> "Gradients":
        names = [name for name in self.among(limits) if self.size(name)]
        if not names:
            return self
        return self._shrunk(names, _clip_factor(self.norms_of(names), [limits[n] for n in names]))

    def jointly_within(
        self, limit: float, names: Collection[str], over: Collection[str]
    ) -> "Gradients":
        names, over = [name for name in self.among(names) if self.size(name)], self.among(over)
        if not names or not over:
            return self
        return self._shrunk(names, _clip_factor(row_norms(self.norms_of(over)[None])[0], limit))

    def _shrunk(self, names: Sequence[str], factors: tf.Tensor) -> "Gradients":
        """`names` times one factor, or a vector of them, none above 1. That needs no measuring."""
        if factors.shape.rank == 0:
            cast = {dtype: tf.cast(factors, dtype) for dtype in (tf.float32, tf.float64)}
            each = [cast.get(self.by_name[name].dtype, factors) for name in names]  # type: ignore[union-attr]
        else:
            each = tf.unstack(factors)
        return self._multiplied(dict(zip(names, each, strict=True)), self.norms_of(names) * factors)

    def scaled(self, factors: Mapping[str, float]) -> "Gradients":
        """Gradients times constants. They are measured only if one may have overflowed."""
        factors = {name: factors[name] for name in self.among(factors) if factors[name] != 1}
        if not factors:
            return self
        sizes = np.abs(list(factors.values()))
        derived = self.norms_of(factors) * sizes
        present = self.present
        if sizes.max() > 1 and internals.has_gpu():  # where a branch makes the host wait
            return self.changed({n: tensors.multiply(present[n], f) for n, f in factors.items()})
        if sizes.max() > 1:
            estimate = derived
            derived = tensors.branch(
                tf.reduce_any(estimate >= tf.float32.max),
                lambda: careful_norms(
                    [self.elements(n, tensors.multiply(present[n], f)) for n, f in factors.items()]
                ),
                lambda: estimate,
            )
        return self._multiplied(factors, derived)

    def _multiplied(
        self, factors: Mapping[str, tf.Tensor | float], derived: tf.Tensor
    ) -> "Gradients":
        present = self.present
        new = {name: tensors.multiply(present[name], factor) for name, factor in factors.items()}
        if any(tensors.is_half(g) for g in new.values()):
            return self.changed(new)  # rounding to half precision moves the norm
        marked = fill_in(derived, self.places(new), self.norms)
        return replace(self, by_name={**self.by_name, **new}, norms=marked)


def absent(count: int) -> tf.Tensor:
    return tf.constant(ABSENT, tf.float64, [count])


def _clip_factor(norm: tf.Tensor, limit: float | list[float]) -> tf.Tensor:
    """NaN for a non-finite norm, as in TensorFlow's own clip: a factor of 0 would hide it."""
    bound = tf.constant(limit, tf.float64)
    return tf.where(tf.math.is_finite(norm), bound / tf.maximum(norm, bound), np.nan)


def _times(values: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(values, ABSENT), values, values * factor)
