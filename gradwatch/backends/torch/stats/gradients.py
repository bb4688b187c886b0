"""The gradients at one position in the chain, and their norms. No tensor is changed in place."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradwatch.backends.torch.stats import tensors
from gradwatch.chain.arrays import Array, Math
from gradwatch.chain.problems import warn
from gradwatch.chain.running import wrong_shape
from gradwatch.events.block import ABSENT


@dataclass(frozen=True, eq=False)
class Gradients:
    """See `gradwatch.chain.arrays.Gradients` for the methods that processors use."""

    variables: Mapping[str, Tensor]
    by_name: Mapping[str, Tensor | None]
    # The norm of each gradient that is present, in order.
    vector: Tensor
    # What the gradients and their norms are still multiplied by. A stage gets them `unscaled`.
    loss_scale: Tensor | None = None

    @classmethod
    def measure(
        cls,
        variables: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor | None],
        loss_scale: Tensor | None = None,
    ) -> "Gradients":
        present = [gradient for gradient in gradients.values() if gradient is not None]
        return cls(variables, gradients, tensors.norms(present), loss_scale)

    @property
    def present(self) -> Mapping[str, Tensor]:
        if self.vector.numel() == len(self.by_name):
            return self.by_name
        return {name: g for name, g in self.by_name.items() if g is not None}

    @functools.cached_property
    def norms(self) -> Mapping[str, Tensor]:
        return dict(zip(self.present, self.vector.unbind(), strict=True))

    @functools.cached_property
    def row(self) -> Tensor:
        """Each variable's true norm, or ABSENT."""
        if self.vector.numel() == len(self.variables):
            row = self.vector
        else:
            device = next(iter((self.norms or self.variables).values())).device
            absent = torch.full((), ABSENT, dtype=tensors.widest(device), device=device)
            row = torch.stack([self.norms.get(name, absent) for name in self.variables])
        if self.loss_scale is None:
            return row
        return torch.where(row == ABSENT, row, row / self.loss_scale.to(row.device))

    @functools.cached_property
    def is_finite(self) -> bool:
        """This waits for the device."""
        return tensors.are_finite(self.row)

    def unscaled(self) -> "Gradients":
        if self.loss_scale is None:
            return self
        inverse = self.loss_scale.reciprocal()
        return replace(self, loss_scale=None)._times(dict.fromkeys(self.present, inverse))

    def size(self, name: str) -> int:
        return int(self.variables[name].numel())

    def without(self, names: Collection[str]) -> "Gradients":
        gone = self.by_name.keys() & names
        if not gone:
            return self
        kept = {name: g for name, g in self.by_name.items() if name not in gone}
        return self._with(kept, {})

    def changed(self, gradients: Mapping[str, Tensor]) -> "Gradients":
        if not gradients:
            return self
        vector = tensors.norms(list(gradients.values()))
        vector = vector.to(self.vector.device) if self.norms else vector
        return self._with({**self.by_name, **gradients}, dict(zip(gradients, vector, strict=True)))

    def scaled(self, factors: Mapping[str, float]) -> "Gradients":
        hits = self._among(factors).items()
        return self.changed({name: g * factors[name] for name, g in hits if factors[name] != 1})

    def each_within(self, limits: Mapping[str, float]) -> "Gradients":
        names = [name for name in self._among(limits) if self.size(name)]
        return self._times({name: _clip_factor(self.norms[name], limits[name]) for name in names})

    def jointly_within(
        self, limit: float, names: Collection[str], over: Collection[str]
    ) -> "Gradients":
        if not (norms := [self.norms[name] for name in self._among(over)]):
            return self
        factor = _clip_factor(tensors.joint_norm(torch.stack(norms)), limit)
        return self._times(dict.fromkeys(self._among(names), factor))

    def mapped(
        self, names: Collection[str], func: Callable[[Math, Array, Array], Array], *, dense: bool
    ) -> "Gradients":
        new = {}
        for name, gradient in self._among(names).items():
            if gradient.is_sparse and not dense:
                new[name] = gradient.coalesce().clone()
                new[name].values().copy_(func(torch, new[name].values(), None))
            else:
                whole = gradient.to_dense() if gradient.is_sparse else gradient
                new[name] = func(torch, whole, self.variables[name] if dense else None)
        return self.changed(new)

    def given_to(self, func: Callable[[Array, Array], Array], name: str) -> Array:
        gradient, variable = self.by_name[name], self.variables[name]
        if gradient is None or not gradient.is_sparse:
            return func(gradient, variable)
        try:
            return func(gradient.coalesce(), variable)
        except RuntimeError:  # as is the NotImplementedError of an op with no sparse kernel
            result = func(gradient.to_dense(), variable)
        warn(
            f"MapGradient's function cannot take the sparse gradient of {name!r}, so it gets "
            "a dense copy. For a large table, handle sparse tensors in the function."
        )
        return result

    def identity(self, variable: Tensor) -> int:
        return id(variable)

    def checked(self, result: Array, name: str, who: str) -> Tensor:
        variable, result = self.variables[name], torch.as_tensor(result)
        if result.shape != variable.shape:
            raise wrong_shape(who, name, tuple(result.shape), tuple(variable.shape))
        return result.to(variable.device, variable.dtype)

    def _among(self, names: Collection[str]) -> dict[str, Tensor]:
        chosen = set(names)
        return {name: g for name, g in self.present.items() if name in chosen}

    def _times(self, factors: Mapping[str, Tensor]) -> "Gradients":
        """With no factor above 1 nothing overflows, so the norms follow."""
        if not factors:
            return self
        present = self.present
        new = {n: _multiplied(present[n], factor) for n, factor in factors.items()}
        if any(g.dtype.itemsize < 4 for g in new.values()):
            return self.changed(new)  # rounding to half precision moves the norm
        norms = {n: _multiplied(self.norms[n], factor) for n, factor in factors.items()}
        return self._with({**self.by_name, **new}, norms)

    def _with(self, by_name: Mapping[str, Tensor | None], new: Mapping[str, Tensor]) -> "Gradients":
        """`new` has the norms of those that differ."""
        norms = {**self.norms, **new}
        kept = [norms[name] for name, gradient in by_name.items() if gradient is not None]
        return replace(self, by_name=by_name, vector=torch.stack(kept) if kept else self.vector[:0])


def _multiplied(tensor: Tensor, factor: Tensor) -> Tensor:
    """A scalar parameter's gradient would otherwise take the factor's type."""
    return (tensor * factor.to(tensor.device)).to(tensor.dtype)


def _clip_factor(norm: Tensor, limit: float) -> Tensor:
    """NaN for a non-finite norm: a factor of 0 would hide it."""
    return torch.where(norm.isfinite(), limit / norm.clamp(min=limit), math.nan)
