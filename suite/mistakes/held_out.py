"""The twins that the thresholds must not be set on, model-labelled by cause.

This file has the bugs in the model and the optimizer, and gathers the others.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from suite.data import ALPHABET, CONTEXT, digits, text
from suite.mistakes import held_out_data, held_out_losses
from suite.mistakes.twins import Program, Twins, misses, squared

twins = Twins(
    held_out_losses.twins.faulty + held_out_data.twins.faulty,
    held_out_losses.twins.healthy + held_out_data.twins.healthy,
)

# The word itself, and not the middle of "saturated".
_RATE = "(?<![a-z])rate"
LOWER_RATE = f"(lower|reduce|decrease|smaller).*{_RATE}|{_RATE}.*too (high|large)"
RAISE_RATE = f"(raise|increase|higher|larger).*{_RATE}|{_RATE}.*too (low|small)"
INITIALISER = "initiali|initial weights"
# Weights that start too large have no kind of their own, so the text must name the cause.
TOO_LARGE = "exploding saturated"


@twins("dead dead_units vanishing not_learning", says=INITIALISER)
def kernels_start_at_zero(fixed: bool) -> Program:
    task = digits()
    start = "he_normal" if fixed else "zeros"
    model = keras.Sequential(
        [
            keras.Input((8, 8)),
            layers.Flatten(),
            layers.Dense(48, activation="relu", kernel_initializer=start),
            layers.Dense(24, activation="relu", kernel_initializer=start),
            layers.Dense(10, activation="softmax", kernel_initializer=start),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return Program(model, task.inputs, task.targets, misses(task.targets))


class Affine(layers.Layer):  # type: ignore[misc]
    def __init__(self, units: int, activation: str, scaled: bool) -> None:
        super().__init__()
        self.units, self.scaled = units, scaled
        self.activation = keras.activations.get(activation)

    def build(self, shape: tuple[int, ...]) -> None:
        start = keras.initializers.RandomNormal(stddev=shape[-1] ** -0.5 if self.scaled else 1.0)
        self.w = self.add_weight(shape=(shape[-1], self.units), initializer=start, name="w")
        self.b = self.add_weight(shape=(self.units,), initializer="zeros", name="b")

    def call(self, x: Any) -> Any:
        return self.activation(x @ self.w + self.b)


@twins(TOO_LARGE, says=INITIALISER)
def autoencoder_from_a_standard_normal(fixed: bool) -> Program:
    pixels = digits().inputs.reshape(-1, 64)
    encoder = keras.Sequential([Affine(units, "relu", fixed) for units in (64, 48, 16)])
    decoder = keras.Sequential([Affine(48, "relu", fixed), Affine(64, "sigmoid", fixed)])
    image = keras.Input((64,))
    model = keras.Model(image, decoder(encoder(image)))
    model.compile(keras.optimizers.Adam(2e-3), "mse")
    return Program(model, pixels, pixels, squared(pixels), 400)


@twins("update_ratio exploding", says=LOWER_RATE)
def adam_at_the_rate_of_sgd(fixed: bool) -> Program:
    task = digits()
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(32, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-3 if fixed else 0.2), "sparse_categorical_crossentropy")
    return Program(model, task.inputs[..., None], task.targets, misses(task.targets))


# The rate was copied from a recipe that fine-tunes a large model with Adam.
@twins("update_ratio", says=RAISE_RATE)
def sgd_at_a_fine_tuning_rate(fixed: bool) -> Program:
    task = digits()
    rows = keras.Input((8, 8))
    x = layers.SeparableConv1D(24, 3, activation="relu")(layers.Conv1D(16, 1)(rows))
    x = layers.LayerNormalization()(layers.Flatten()(x))
    model = keras.Model(rows, layers.Dense(10, activation="softmax")(x))
    model.compile(keras.optimizers.SGD(0.05 if fixed else 2e-6), "sparse_categorical_crossentropy")
    return Program(model, task.inputs, task.targets, misses(task.targets))


class Block(layers.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.attend = layers.MultiHeadAttention(2, 12)
        self.up, self.down = layers.Dense(48, activation="relu"), layers.Dense(24)
        self.first_norm, self.second_norm = layers.LayerNormalization(), layers.LayerNormalization()

    def call(self, x: Any) -> Any:
        x = self.first_norm(x + self.attend(x, x, use_causal_mask=True))
        return self.second_norm(x + self.down(self.up(x)))


class Decoder(keras.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.letters = layers.Embedding(len(ALPHABET), 24)
        self.places = layers.Embedding(CONTEXT, 24)
        self.blocks = [Block(), Block()]
        self.head = layers.Dense(len(ALPHABET))

    def call(self, codes: Any) -> Any:
        x = self.letters(codes) + self.places(ops.arange(CONTEXT))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


# The schedule lacks its division by the root of the width, so the rate climbs far too high.
@twins("update_ratio exploding saturated loss_spike", says=LOWER_RATE)
def warm_up_to_an_unscaled_peak(fixed: bool) -> Program:
    task = text()
    following = np.column_stack([task.inputs[:, 1:], task.targets])
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, 1000, warmup_target=8e-3 if fixed else 0.4, warmup_steps=60
    )
    model = Decoder()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate, beta_2=0.98), loss)
    return Program(model, task.inputs, following, misses(following), 200)


class Attention(layers.Layer):  # type: ignore[misc]
    def __init__(self, power: float, name: str) -> None:
        super().__init__(name=name)
        self.factor = 128**power
        self.query, self.key, self.value = layers.Dense(128), layers.Dense(128), layers.Dense(32)

    def call(self, x: Any) -> Any:
        scores = self.query(x) @ ops.swapaxes(self.key(x), 1, 2) * self.factor
        return ops.softmax(scores) @ self.value(x)


# The scores are multiplied by the root of the keys' width, where they should be divided by it.
@twins("saturated", layer="(.*/)?attend.*")
def attention_scaled_the_wrong_way(fixed: bool) -> Program:
    items = np.random.default_rng(0).normal(size=(2048, 48, 16)).astype("float32")
    gains = (items[:, :, 0].sum(axis=1) > 0).astype("float32")
    basket = keras.Input((48, 16))
    x = layers.LayerNormalization()(layers.Dense(48)(basket))
    x = Attention(-0.5 if fixed else 0.5, "attend")(x)
    model = keras.Model(basket, layers.Dense(1, activation="sigmoid")(x[:, 0]))
    model.compile("adam", "binary_crossentropy")
    return Program(model, items, gains, misses(gains), 190)


@twins("exploding non_finite saturated dead_units not_learning", says="relu.*tanh|tanh.*relu")
def relu_in_an_lstm(fixed: bool) -> Program:
    random = np.random.default_rng(0)
    walks = random.normal(0, 0.25, (1024, 60, 1)).cumsum(axis=1).astype("float32")
    means = walks.mean(axis=1)
    model = keras.Sequential(
        [
            keras.Input((60, 1)),
            layers.LSTM(24, activation="tanh" if fixed else "relu"),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.03, momentum=0.9), "mse")
    return Program(model, walks, means, squared(means), 120)


# A bias that was meant to make the code sparse keeps every unit of it at 0.
@twins("dead_units dead", layer="(.*/)?code")
def relu_bottleneck_starts_dead(fixed: bool) -> Program:
    clean = digits().inputs[..., None]
    noisy = clean + np.random.default_rng(0).normal(0, 0.1, clean.shape).astype("float32")
    bias = keras.initializers.Constant(-0.01 if fixed else -1.0)
    image = keras.Input((8, 8, 1))
    x = layers.Conv2D(8, 3, padding="same", activation="elu")(image)
    x = layers.Conv2D(8, 2, strides=2, activation="relu", bias_initializer=bias, name="code")(x)
    x = layers.Conv2DTranspose(8, 2, strides=2, activation="elu")(x)
    model = keras.Model(image, layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x))
    model.compile(keras.optimizers.Adam(2e-3), "binary_crossentropy")
    return Program(model, noisy, clean, squared(clean), 200)


# The backbone is frozen as the guides to transfer learning say, but no weights were loaded.
@twins("not_learning no_gradient", says="frozen|freez|trainable")
def backbone_frozen_without_weights(fixed: bool) -> Program:
    task = digits()
    backbone = keras.Sequential([keras.Input((8, 8, 1))], name="backbone")
    for filters in (8, 12, 16):
        backbone.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        backbone.add(layers.BatchNormalization(momentum=0.9))
        backbone.add(layers.ReLU())
    backbone.trainable = fixed
    image = keras.Input((8, 8, 1))
    pooled = layers.GlobalAveragePooling2D()(backbone(image))
    model = keras.Model(image, layers.Dense(10, activation="softmax")(pooled))
    model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
    return Program(model, task.inputs[..., None], task.targets, misses(task.targets))
