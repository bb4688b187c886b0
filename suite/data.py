"""The tasks, on real data that scikit-learn and Python ship."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import datasets

Array = NDArray[Any]
ALPHABET = "abcdefghijklmnopqrstuvwxyz .,"
CONTEXT = 12


@dataclass(frozen=True)
class Task:
    inputs: Array
    targets: Array
    # None for a regression.
    classes: int | None

    @property
    def chance_loss(self) -> float:
        """The loss of the best model that ignores its inputs."""
        if self.classes is None:
            return float(self.targets.var())
        shares = np.unique(self.targets, return_counts=True)[1] / len(self.targets)
        return float(-shares @ np.log(shares))

    def edited(self, edit: Callable[[Array, Array], None]) -> "Task":
        """A copy, after `edit` has changed its inputs and targets in place."""
        inputs, targets = self.inputs.copy(), self.targets.copy()
        edit(inputs, targets)
        return replace(self, inputs=inputs, targets=targets)


def standardised(table: Array) -> Array:
    return np.asarray((table - table.mean(axis=0)) / table.std(axis=0), "float32")


@cache
def digits(count: int = 1792) -> Task:
    """8 x 8 images in [0, 1]. A recurrent model reads one row by row."""
    data = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))[:count]
    return Task((data.images[order] / 16).astype("float32"), data.target[order], 10)


@cache
def text() -> Task:
    """The next character of Python's own documentation."""
    words = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    codes = np.array([ALPHABET.index(c) for c in words[:9000] if c in ALPHABET])
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)[:6400]
    return Task(windows[:, :-1], windows[:, -1], len(ALPHABET))


@cache
def diabetes(unit: float = 1.0) -> Task:
    """Standardised features, and targets from 25 to 346 times `unit`."""
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    inputs = inputs / inputs.std(axis=0)
    return Task(inputs.astype("float32"), (targets[:, None] * unit).astype("float32"), None)


@cache
def tumours() -> Task:
    """Two classes that a linear model nearly separates."""
    inputs, targets = datasets.load_breast_cancer(return_X_y=True)
    return Task(standardised(inputs), targets, 2)
