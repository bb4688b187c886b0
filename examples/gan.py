"""A GAN that learns to draw points on a ring: python examples/gan.py [LOGDIR]

One callback records both optimizers, each in a run named after its attribute.
"""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import gradwatch as gw

logdir = sys.argv[1] if len(sys.argv) > 1 else "runs/gan"
keras.utils.set_random_seed(0)
angles = np.random.uniform(0, 2 * np.pi, 4096).astype("float32")
ring = np.stack([np.cos(angles), np.sin(angles)], axis=1)


def perceptron(outputs, name):
    hidden = layers.Dense(32, "leaky_relu", name="hidden")
    return keras.Sequential(
        [keras.Input((2,)), hidden, layers.Dense(outputs, name="out")], name=name
    )


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = perceptron(2, "generator")
        self.discriminator = perceptron(1, "discriminator")
        self.g_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5)
        self.d_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5)

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            on_fake = self.discriminator(self.generator(tf.random.normal(tf.shape(real))))
            on_real = self.discriminator(real)
            d_loss = tf.reduce_mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real))
            g_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
        d_weights, g_weights = self.discriminator.weights, self.generator.weights
        self.d_optimizer.apply(tape.gradient(d_loss, d_weights), d_weights)
        self.g_optimizer.apply(tape.gradient(g_loss, g_weights), g_weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


gan = GAN()
gan.compile()
gw.apply_grad_processors(gan.d_optimizer, [gw.GlobalNormClip(1)], model=gan)
gan.fit(ring, epochs=2, batch_size=64, verbose=2, callbacks=[gw.GradWatch(logdir)])

for run in gw.find_runs(logdir):
    print(f"{run.name}: median gradient norm {run.steps().global_norm.median():.3f}")
