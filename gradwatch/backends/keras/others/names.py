"""Each variable's one name."""

from collections.abc import Iterator, Sequence

import keras

from gradwatch.backends.keras.aliases import Model, Variable
from gradwatch.backends.keras.others import internals


class Names:
    """As on TensorFlow: the path of layers below the model, or with no model the variable's own."""

    def __init__(self, model: Model) -> None:
        if model is not None and not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras model, but got {model!r}.")
        self._model = model
        self.variables: dict[str, Variable] = {}
        self._by_id: dict[int, str] = {}

    def of(self, variables: Sequence[Variable]) -> list[str]:
        if any(id(variable) not in self._by_id for variable in variables):
            known = () if self._model is None else _paths(self._model, "")
            for variable, path in (*known, *((variable, variable.path) for variable in variables)):
                self._add(variable, path)
        return [self._by_id[id(variable)] for variable in variables]

    def _add(self, variable: Variable, path: str) -> None:
        name, count = path, 1
        while id(variable) not in self._by_id and name in self.variables:
            count += 1
            name = f"{path}#{count}"
        self.variables.setdefault(self._by_id.setdefault(id(variable), name), variable)


def _paths(layer: Model, prefix: str) -> Iterator[tuple[Variable, str]]:
    """Sublayers come first, so what is left of a layer's weights is its own."""
    for sublayer in internals.sublayers(layer):
        yield from _paths(sublayer, f"{prefix}{sublayer.name}/")
    yield from ((variable, prefix + variable.name) for variable in layer.weights)
