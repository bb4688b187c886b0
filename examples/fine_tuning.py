"""Fine-tune in two phases with one chain: python examples/fine_tuning.py [LOGDIR]

The head trains first. Then the backbone joins in, at a tenth of the learning rate.
"""

import sys

import keras
from keras import layers
from sklearn.datasets import load_digits

import gradwatch as gw

logdir = sys.argv[1] if len(sys.argv) > 1 else "runs/fine_tuning"
keras.utils.set_random_seed(0)
digits = load_digits()
images, labels = digits.images[..., None] / 16, digits.target

backbone = keras.Sequential(
    [
        layers.Conv2D(8, 3, activation="relu", name="conv1"),
        layers.Conv2D(16, 3, activation="relu", name="conv2"),
        layers.Flatten(),
    ],
    name="backbone",
)
model = keras.Sequential([keras.Input((8, 8, 1)), backbone, layers.Dense(10, name="head")])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

backbone.trainable = False
model.compile(keras.optimizers.Adam(0.01), loss)
model.fit(images, labels, verbose=2, callbacks=[gw.GradWatch(logdir)])

backbone.trainable = True
chain = [gw.CheckGradient(), gw.GlobalNormClip(2), gw.ScaleUpdate({"backbone/.*": 0.1})]
model.compile(gw.apply_grad_processors(keras.optimizers.Adam(0.01), chain, model=model), loss)
model.fit(images, labels, epochs=2, verbose=2, callbacks=[gw.GradWatch(logdir)])

print(gw.open_run(logdir).rules().to_string())
