"""GPT-2 and ResNet-50 in JAX, with float32 weights and bfloat16 products."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.gpu.sizes import GPT2, ResNet

_HALF = jnp.bfloat16
_RNG = np.random.default_rng(0)


def _kernel(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape, "float32") * np.float32(0.02)


def _dense_weights(incoming: int, outgoing: int) -> dict:
    return {"kernel": _kernel(incoming, outgoing), "bias": np.zeros(outgoing, "float32")}


def _norm_weights(width: int) -> dict:
    return {"scale": np.ones(width, "float32"), "offset": np.zeros(width, "float32")}


def _conv_weights(incoming: int, outgoing: int, size: int) -> dict:
    return {"kernel": _kernel(size, size, incoming, outgoing), **_norm_weights(outgoing)}


def _dense(w: dict, x: jax.Array) -> jax.Array:
    return x.astype(_HALF) @ w["kernel"].astype(_HALF) + w["bias"].astype(_HALF)


def _norm(w: dict, x: jax.Array, axes: int | tuple[int, ...] = -1) -> jax.Array:
    return (jax.nn.standardize(x.astype("float32"), axes) * w["scale"] + w["offset"]).astype(_HALF)


def _conv(w: dict, x: jax.Array, stride: int = 1) -> jax.Array:
    """With a batch norm, whose running statistics are left out."""
    arguments = x.astype(_HALF), w["kernel"].astype(_HALF), (stride, stride), "SAME"
    x = jax.lax.conv_general_dilated(*arguments, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return _norm(w, x, (0, 1, 2))


def _gpt2_weights(size: GPT2) -> dict:
    width = size.width
    shapes = {"qkv": (1, 3), "out": (1, 1), "widen": (1, 4), "narrow": (4, 1)}
    blocks = [
        {name: _dense_weights(a * width, b * width) for name, (a, b) in shapes.items()}
        | {name: _norm_weights(width) for name in ("first", "second")}
        for _ in range(size.layers)
    ]
    tables = {"words": _kernel(size.words, width), "places": _kernel(size.length, width)}
    return tables | {"blocks": blocks, "last": _norm_weights(width)}


def _gpt2(size: GPT2, params: dict, ids: jax.Array) -> jax.Array:
    x = params["words"][ids] + params["places"]
    for w in params["blocks"]:
        qkv = _dense(w["qkv"], _norm(w["first"], x)).reshape(*ids.shape, 3, size.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += _dense(w["out"], mixed.reshape(x.shape))
        x += _dense(w["narrow"], jax.nn.gelu(_dense(w["widen"], _norm(w["second"], x))))
    return _norm(params["last"], x) @ params["words"].astype(_HALF).T


def _resnet_weights(size: ResNet) -> dict:
    blocks = []
    for incoming, inner, _ in size.bottlenecks():
        shapes = {"a": (incoming, inner, 1), "b": (inner, inner, 3), "c": (inner, 4 * inner, 1)}
        shapes |= {} if incoming == 4 * inner else {"shortcut": (incoming, 4 * inner, 1)}
        blocks.append({name: _conv_weights(*shape) for name, shape in shapes.items()})
    head = _dense_weights(4 * inner, size.classes)
    return {"stem": _conv_weights(3, size.width, 7), "blocks": blocks, "head": head}


def _resnet(size: ResNet, params: dict, images: jax.Array) -> jax.Array:
    x = jax.nn.relu(_conv(params["stem"], images, 2))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for w, (*_, stride) in zip(params["blocks"], size.bottlenecks(), strict=True):
        main = _conv(w["c"], jax.nn.relu(_conv(w["b"], jax.nn.relu(_conv(w["a"], x)), stride)))
        x = jax.nn.relu(main + (_conv(w["shortcut"], x, stride) if "shortcut" in w else x))
    return _dense(params["head"], x.mean(axis=(1, 2)))


class Training:
    model = None

    def __init__(self, size: GPT2 | ResNet, is_compiled: bool) -> None:
        if isinstance(size, GPT2):
            params, self._forward = _gpt2_weights(size), functools.partial(_gpt2, size)
            self.optimizer = optax.adamw(1e-5)
            inputs = _RNG.integers(size.words, size=(size.batch, size.length), dtype="int32")
            labels = _RNG.integers(size.words, size=(101, *inputs.shape), dtype="int32")
        else:
            params, self._forward = _resnet_weights(size), functools.partial(_resnet, size)
            self.optimizer = optax.sgd(1e-3, momentum=0.9)
            inputs = _RNG.standard_normal((size.batch, size.pixels, size.pixels, 3), "float32")
            labels = _RNG.integers(size.classes, size=(101, size.batch), dtype="int32")
        self.weights = sum(leaf.size for leaf in jax.tree.leaves(params))
        params, self.inputs, self.labels = jax.device_put((params, inputs, list(labels)))
        self._state = params, self.optimizer.init(params)

    def stepper(self, watcher: object) -> Callable[[jax.Array, jax.Array], jax.Array]:
        def train_step(params, state, inputs, labels):
            def loss_of(params):
                logits = self._forward(params, inputs).astype("float32")
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

            loss, grads = jax.value_and_grad(loss_of)(params)
            updates, state = self.optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        compiled = (watcher.jit if watcher else jax.jit)(train_step, donate_argnums=(0, 1))

        def step(inputs: jax.Array, labels: jax.Array) -> jax.Array:
            *self._state, loss = compiled(*self._state, inputs, labels)
            return loss

        return step

    def wait(self) -> None:
        jax.block_until_ready(self._state)


def gpu() -> str | None:
    device = jax.devices()[0]
    return f"{device.device_kind}, JAX {jax.__version__}" if device.platform == "gpu" else None


def peak_bytes() -> int:
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
