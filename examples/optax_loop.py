"""A Flax model with an Optax optimizer: python examples/optax_loop.py [LOGDIR]"""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax

import gradwatch as gw


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(nn.relu(nn.Dense(32, name="stem")(x)))


def main(logdir):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 32, 8)).astype("float32")
    y = x[..., :3].argmax(-1)

    model = Classifier()
    params = jax.jit(model.init)(jax.random.key(0), x[0])
    schedule = optax.cosine_decay_schedule(1e-2, len(x), alpha=0.1)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    state = tx.init(params)

    def train_step(params, state, x, y):
        def loss_of(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, optax.tree.norm(grads)

    with gw.watch(logdir, tx) as watcher:
        step = watcher.jit(train_step, donate_argnums=(0, 1))  # in place of jax.jit
        for batch in zip(x, y, strict=True):
            params, state, loss, norm = step(params, state, *batch)
            watcher.step(loss=loss, optax_norm=norm)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/optax")
