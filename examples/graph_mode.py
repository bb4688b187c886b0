"""A TF1 program with tensorpack's vocabulary: python examples/graph_mode.py [LOGDIR]"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

import gradwatch as gw
from gradwatch import gradproc, optimizer  # was: from tensorpack.tfutils import ...

tf.disable_v2_behavior()
tf.set_random_seed(0)
logdir = sys.argv[1] if len(sys.argv) > 1 else "runs/graph_mode"
digits = load_digits()


def dense(name, inputs, width):
    with tf.variable_scope(name):
        weights = tf.get_variable("W", (inputs.shape[-1], width))
        return inputs @ weights + tf.get_variable("b", (width,), initializer=tf.zeros_initializer)


pixels, labels = tf.placeholder(tf.float32, (None, 64)), tf.placeholder(tf.int64, (None,))
logits = dense("fc1", tf.nn.relu(dense("fc0", pixels / 16, 32)), 10)
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)

# The chain goes on before `minimize`, which builds it into the graph.
opt = optimizer.apply_grad_processors(
    tf.train.MomentumOptimizer(0.05, 0.9),
    [gradproc.ScaleGradient((".*/b", 2)), gradproc.GlobalNormClip(5), gradproc.SummaryGradient()],
)
train_op = opt.minimize(loss, tf.train.get_or_create_global_step())

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    with gw.watch(logdir, opt, session=session) as watcher:
        for batch in np.random.default_rng(0).choice(len(digits.data), (100, 32)):
            feed = {pixels: digits.data[batch], labels: digits.target[batch]}
            watcher.step(loss=session.run([loss, train_op], feed)[0])

print(gw.open_run(logdir).rules().to_string())
