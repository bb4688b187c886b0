"""Makes two cases of one program: a faulty one, and a healthy one with the bug fixed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

import gradwatch as gw
from suite.case import Case, Symptom, fails, learns
from suite.data import Array
from suite.training import Losses, StepLosses

# How wrong a model's outputs are, where 1 is as wrong as the best constant guess.
Error = Callable[[Array], float]


@dataclass(frozen=True)
class Program:
    """A compiled model and its data. A bug may change the loss, so `error` judges the result."""

    model: Any
    inputs: Array
    targets: Array
    error: Error
    steps: int = 300
    batch_size: int = 32
    shuffle: bool = True

    def train(self, folder: Path) -> Losses:
        losses = StepLosses()
        self.model.fit(
            self.inputs,
            self.targets,
            batch_size=self.batch_size,
            epochs=math.ceil(self.steps / math.ceil(len(self.inputs) / self.batch_size)),
            shuffle=self.shuffle,
            callbacks=[gw.GradWatch(folder, verbose=False), losses],
            verbose=0,
        )
        outputs = self.model.predict(self.inputs, batch_size=256, verbose=0)
        return Losses(losses.values, 1.0, self.error(np.asarray(outputs, np.float64)))


@dataclass
class Twins:
    """Collects cases: `@twins(kinds, ...)` on a function of `fixed`, with the fields of `Case`."""

    faulty: list[Case] = field(default_factory=list)
    healthy: list[Case] = field(default_factory=list)

    def __call__(
        self, kinds: str, symptom: Symptom = fails, **place: Any
    ) -> Callable[[Callable[[bool], Program]], None]:
        def add(make: Callable[[bool], Program]) -> None:
            def train(folder: Path, fixed: bool = False) -> Losses:
                try:
                    return make(fixed).train(folder)
                finally:
                    keras.mixed_precision.set_global_policy("float32")

            name = make.__name__
            self.faulty.append(Case(name, train, symptom, tuple(kinds.split()), **place))
            self.healthy.append(Case(f"{name}_fixed", lambda folder: train(folder, True), learns))

        return add


def misses(labels: Array, threshold: float = 0.5) -> Error:
    """For classes: by the largest output or, with one unit for each label, by `threshold`."""

    def error(outputs: Array) -> float:
        each = outputs.size == labels.size
        guesses = outputs > threshold if each else outputs.argmax(axis=-1)
        commonest = np.unique(labels, return_counts=True)[1].max() / labels.size
        return float((guesses.ravel() != labels.ravel()).mean() / (1 - commonest))

    return error


def squared(targets: Array) -> Error:
    def error(outputs: Array) -> float:
        table = targets.reshape(len(targets), -1)
        return float(
            np.square(outputs.reshape(len(table), -1) - table).mean() / table.var(0).mean()
        )

    return error
