"""A custom loop with gradient accumulation: python examples/accumulation.py [LOGDIR]"""

import sys

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

import gradwatch as gw

logdir = sys.argv[1] if len(sys.argv) > 1 else "runs/accumulation"
keras.utils.set_random_seed(0)
digits = load_digits()
batches = tf.data.Dataset.from_tensor_slices((digits.data / 16, digits.target))
batches = batches.shuffle(2000).batch(8).take(200)

model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(32, "relu", name="hidden"), layers.Dense(10, name="head")]
)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# What is attached last runs first: decay and clip each micro-batch, average four, clip the mean.
optimizer = keras.optimizers.Adam(0.01)
gw.apply_grad_processors(optimizer, [gw.GlobalNormClip(1)], model=model)
gw.AccumGradOptimizer(optimizer, 4, reduce="mean")
gw.apply_grad_processors(optimizer, [gw.WeightDecay(1e-4, ".*/kernel"), gw.ValueClip(-0.5, 0.5)])


@tf.function
def train_step(pixels, labels):
    with tf.GradientTape() as tape:
        loss = cross_entropy(labels, model(pixels, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


with gw.watch(logdir, optimizer) as watcher:
    for pixels, labels in batches:
        watcher.step(loss=train_step(pixels, labels))

steps = gw.open_run(logdir).steps()
print(steps[["step", "outcome", "loss", "global_norm", "applied_norm"]].tail(8).to_string())
