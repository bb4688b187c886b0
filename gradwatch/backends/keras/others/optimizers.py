"""What a step needs to know of a Keras optimizer, and how it is handed the chain's gradients."""

from collections.abc import Mapping, Sequence

import keras

from gradwatch.backends.keras.aliases import Optimizer, Variable
from gradwatch.backends.keras.others import internals
from gradwatch.backends.keras_optimizers import innermost
from gradwatch.backends.patches import Patches
from gradwatch.chain.arrays import Array


def clipped(inner: Optimizer, gradients: Mapping[str, Array]) -> dict[str, Array]:
    """By Keras's own code."""
    results = getattr(inner, internals.CLIP)(list(gradients.values()))
    return dict(zip(gradients, results, strict=True))


def loss_scale(optimizer: Optimizer) -> Array | None:
    is_scaled = innermost(optimizer) is not optimizer or optimizer.loss_scale_factor is not None
    return keras.ops.convert_to_tensor(optimizer.scale_loss(1.0), "float32") if is_scaled else None


def handing_over(inner: Optimizer, pairs: Sequence[tuple[Array | None, Variable]]) -> Patches:
    """In the block, the optimizer takes these in place of the gradients that it has worked out.

    So its loss scaler and its accumulation still see what the step gave it. None drops a variable.
    """
    clip, update, decay = (
        getattr(inner, n) for n in (internals.CLIP, internals.UPDATE, internals.DECAY)
    )
    kept = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
    ids, patches = {id(variable) for _, variable in kept}, Patches()
    patches.set(inner, internals.CLIP, lambda own: clip([gradient for gradient, _ in kept]))
    patches.set(inner, internals.DECAY, lambda own: decay([v for v in own if id(v) in ids]))
    patches.set(
        inner, internals.UPDATE, lambda grads, _, rate: update(grads, [v for _, v in kept], rate)
    )
    return patches
