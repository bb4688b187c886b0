"""The arguments of a step: which are static, which are worth keeping, and which are the batch."""

import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradwatch.backends.jax.inspection import flax
from gradwatch.backends.jax.names import spelt
from gradwatch.chain.arrays import Array
from gradwatch.events.inspections import LayerOutput

_ANY = inspect.signature(lambda *args, **kwargs: None)
_OF_A_MODEL = re.compile(r"\b(params|kernel|batch_stats|rngs?|keys?)\b|(^|/)(state|model)(/|$)")
_OF_TARGETS = re.compile(r"(^|[/_])(ys?|yb|labels?|targets?)($|[/_])")


@dataclass(frozen=True)
class Batch:
    """By their places among a call's leaves."""

    names: Mapping[int, str]
    size: int | None
    # The layers that get its inputs as they are.
    entries: tuple[LayerOutput, ...] = ()

    @property
    def targets(self) -> set[int]:
        """Those that are named so, or else the second of two."""
        named = {place for place, name in self.names.items() if _OF_TARGETS.search(name)}
        return named or set(list(self.names)[1:] if len(self.names) == 2 else ())


@dataclass(frozen=True)
class Given:
    """One call's arguments, by their places or their keywords."""

    arguments: "Arguments"
    static: Mapping[int | str, Any]
    keys: Sequence[int | str]
    leaves: Sequence[Array]
    structure: Any
    # The leaves that a replay needs: all but those of an optimizer's state.
    needed: Sequence[int]

    def rebuilt(self, leaves: Sequence[Array]) -> tuple[list[Any], dict[str, Any]]:
        values = jax.tree.unflatten(self.structure, leaves)
        every = {**self.static, **dict(zip(self.keys, values, strict=True))}
        keywords = {key: value for key, value in every.items() if isinstance(key, str)}
        return [every[place] for place in range(len(every) - len(keywords))], keywords

    def places(self) -> list[range]:
        """Of each argument's leaves."""
        counts = (part.num_leaves for part in self.structure.children())
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]

    def paths(self) -> list[tuple[int, str]]:
        """For each leaf: the argument that it is part of, and its path, such as `batch/image`."""
        values = jax.tree.unflatten(self.structure, self.leaves)
        return [
            (index, "/".join(filter(None, [self.arguments.name(key), spelt(path)])))
            for index, (key, value) in enumerate(zip(self.keys, values, strict=True))
            for path, _ in jax.tree.leaves_with_path(value)
        ]

    def weight_at(self, place: int) -> tuple[str, str]:
        """The layer and the name of a leaf that is part of the model."""
        argument, _, path = self.paths()[place][1].partition("/")
        path = re.sub(r"^(.*/)?(params|batch_stats)/", "", path)
        layer, _, name = (path or argument).rpartition("/")
        return layer, name

    def batch(self, weights: Sequence[tuple[int, ...]]) -> Batch:
        """The arrays with a row for each example, in arguments that are no part of the model."""
        paths, needed = self.paths(), set(self.needed)
        shapes: dict[int, Counter[object]] = {}
        for (index, _), leaf in zip(paths, self.leaves, strict=True):
            shapes.setdefault(index, Counter())[np.shape(leaf)] += 1
        others = {index for index, held in shapes.items() if weights and held >= Counter(weights)}
        for place, (index, path) in enumerate(paths):
            if place not in needed or _OF_A_MODEL.search(path):
                others.add(index)
        arrays = {
            place: self.leaves[place].shape[0]
            for place, (index, _) in enumerate(paths)
            if index not in others
            and np.ndim(self.leaves[place])
            and not _is_key(self.leaves[place])
        }
        size = next((size for size, _ in Counter(arrays.values()).most_common(1)), None)
        return Batch({place: paths[place][1] for place in arrays if arrays[place] == size}, size)


class Arguments:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.function, self._options = function, options
        try:
            self.signature = inspect.signature(function)
        except (TypeError, ValueError):
            self.signature = _ANY
        parameters = self.signature.parameters.values()
        self._positional = [q.name for q in parameters if q.kind <= q.POSITIONAL_OR_KEYWORD]
        self._either = {q.name for q in parameters if q.kind == q.POSITIONAL_OR_KEYWORD}
        self._static = self.chosen("static")
        self._needed: dict[object, list[int]] = {}

    def chosen(self, kind: str) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """The `static` or `donate` arguments. As in `jax.jit`, either list implies the other."""
        places, names = (self._options.get(f"{kind}_arg{what}") for what in ("nums", "names"))
        either = [pair for pair in enumerate(self._positional) if pair[1] in self._either]
        if names is None:
            names = [name for place, name in either if place in as_tuple(places)]
        elif places is None:
            places = [place for place, name in either if name in as_tuple(names)]
        return as_tuple(places), as_tuple(names)

    def name(self, key: int | str) -> str:
        is_named = isinstance(key, int) and key < len(self._positional)
        return self._positional[int(key)] if is_named else str(key)

    def given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
        every: dict[int | str, Any] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        fixed = [*(i + len(args) * (i < 0) for i in self._static[0]), *self._static[1]]
        static = {key: every.pop(key) for key in fixed if key in every}
        leaves, structure = jax.tree.flatten(list(every.values()))
        needed = self._needed.get(structure)
        if needed is None:
            nodes = jax.tree.leaves(list(every.values()), is_leaf=_is_optimizer)
            flags = [_is_optimizer(node) for node in nodes for _ in jax.tree.leaves(node)]
            needed = self._needed[structure] = [i for i, flag in enumerate(flags) if not flag]
        return Given(self, static, list(every), leaves, structure, needed)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else (value,) if isinstance(value, int | str) else tuple(value)


def _is_optimizer(node: object) -> bool:
    kind = type(node)
    is_state = kind.__module__.startswith("optax.") and kind.__name__.endswith("State")
    return is_state or flax.is_optimizer(node)


def _is_key(array: Array) -> bool:
    is_old_style = array.shape == (2,) and array.dtype == np.uint32
    return is_old_style or bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
