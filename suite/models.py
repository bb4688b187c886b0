"""Small models. Each function gives a body: the layers between the inputs and the head."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from suite.data import ALPHABET

Body = Callable[[Any], Any]


def normal(deviation: float) -> Callable[[], Any]:
    """Makes initialisers: a shared one would give every layer the same weights."""
    return lambda: keras.initializers.RandomNormal(stddev=deviation)


def dense(
    depth: int = 2,
    activation: str = "relu",
    *,
    width: int = 48,
    init: Callable[[], Any] = lambda: "glorot_uniform",
    between: Callable[[], Any] | None = None,
    biases: dict[int, float] | None = None,
) -> Body:
    def body(x: Any) -> Any:
        x = layers.Flatten()(x)
        for i in range(depth):
            bias = keras.initializers.Constant((biases or {}).get(i, 0.0))
            x = layers.Dense(
                width, kernel_initializer=init(), bias_initializer=bias, name=f"dense{i}"
            )(x)
            x = layers.Activation(activation)(between()(x) if between else x)
        return x

    return body


def convolutional(
    depth: int = 2,
    activation: str = "relu",
    *,
    init: Callable[[], Any] = lambda: "glorot_uniform",
    batch_norm: bool = False,
    bias: float = 0.0,
) -> Body:
    def body(x: Any) -> Any:
        x = layers.Reshape((8, 8, 1))(x)
        for i in range(depth):
            start = keras.initializers.Constant(bias if i == depth - 1 else 0.0)
            options = {"kernel_initializer": init(), "bias_initializer": start}
            x = layers.Conv2D(8, 3, padding="same", name=f"conv{i}", **options)(x)
            x = layers.BatchNormalization(name=f"norm{i}")(x) if batch_norm else x
            x = layers.Activation(activation)(x)
        return layers.Flatten()(x)

    return body


def recurrent(cell: str, *, depth: int = 1, gain: float = 1.0, **options: Any) -> Body:
    def body(x: Any) -> Any:
        x = _sequence(x)
        for i in range(depth):
            x = getattr(layers, cell)(
                32,
                return_sequences=i < depth - 1,
                recurrent_initializer=keras.initializers.Orthogonal(gain),
                name=f"rnn{i}",
                **options,
            )(x)
        return x

    return body


def attention(depth: int = 1, *, pre_norm: bool = True, dropout: float = 0.0) -> Body:
    def body(x: Any) -> Any:
        x = _Positions(name="positions")(_sequence(x))
        for i in range(depth):
            norm = layers.LayerNormalization(name=f"norm{i}")
            seen = norm(x) if pre_norm else x
            heads = layers.MultiHeadAttention(2, 12, dropout=dropout, name=f"attention{i}")
            x = x + heads(seen, seen)
            x = x if pre_norm else norm(x)
            wide = layers.Dense(48, activation="gelu", name=f"up{i}")(x)
            x = x + layers.Dense(24, name=f"down{i}")(wide)
        return x[:, -1]

    return body


def embedding(rows: int = len(ALPHABET), then: Body | None = None) -> Body:
    return lambda x: (then or dense(1))(layers.Embedding(rows, 12, name="embedding")(x))


def residual(depth: int, *, gate: float | None = None) -> Body:
    """Each branch starts at zero, or else behind a learned gate that starts at `gate`."""

    def body(x: Any) -> Any:
        x = layers.Dense(32, name="stem")(layers.Flatten()(x))
        for i in range(depth):
            init = "zeros" if gate is None else "glorot_uniform"
            branch = layers.Dense(32, activation="relu", name=f"up{i}")(x)
            branch = layers.Dense(32, kernel_initializer=init, name=f"down{i}")(branch)
            x = x + (branch if gate is None else _Gate(gate, name=f"gate{i}")(branch))
        return x

    return body


def linear_into_batch_norm(x: Any) -> Any:
    x = layers.Dense(32, name="second")(layers.Dense(32, name="first")(layers.Flatten()(x)))
    return layers.ReLU()(layers.BatchNormalization(name="norm")(x))


def through(first: Body, operation: Callable[[Any], Any]) -> Body:
    """`first`, an operation with no weights, and one more layer."""
    return lambda x: layers.Dense(32, activation="relu", name="after")(
        layers.Lambda(operation)(first(x))
    )


def root(x: Any) -> Any:
    """The derivative at 0 is infinite, and the mask's zero times that is NaN."""
    return ops.sqrt(x * ops.cast(x > 0, x.dtype))


def _sequence(x: Any) -> Any:
    if len(x.shape) == 2:
        return layers.Embedding(len(ALPHABET), 24, name="embedding")(x)
    return layers.Dense(24, name="embedding")(x)


class _Positions(layers.Layer):  # type: ignore[misc]
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="uniform", name="table")

    def call(self, x: Any) -> Any:
        return x + self.table


class _Gate(layers.Layer):  # type: ignore[misc]
    def __init__(self, start: float, name: str) -> None:
        super().__init__(name=name)
        self.start = keras.initializers.Constant(start)

    def build(self, shape: tuple[int, ...]) -> None:
        self.gate = self.add_weight(shape=shape[-1:], initializer=self.start, name="gate")

    def call(self, x: Any) -> Any:
        return x * self.gate
