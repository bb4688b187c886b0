"""Tells whether the loop has changed the gradients between `backward` and `step`."""

from collections.abc import Collection

from torch import Tensor

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.stats import tensors


class Marks:
    """The gradients' versions, but not the gradients, which `zero_grad` must be able to free.

    A tensor's version misses a change through `.data` or NumPy, and a seal on its memory does not.
    Only a CPU's gradients get one: CUDA's allocator would ignore `record_stream` on theirs.
    """

    def __init__(self, gradients: Collection[Tensor | None]) -> None:
        self._versions = _versions(gradients)
        present = [gradient for gradient in gradients if gradient is not None]
        self._is_sealed = all(map(tensors.is_on_host, present)) and internals.seal_each(present)

    def show_change(self, gradients: Collection[Tensor | None]) -> bool:
        """Whether one was replaced or changed in place. `GradScaler.unscale_` does not show."""
        return _versions(gradients) != self._versions

    def prove_no_write(self, gradients: Collection[Tensor | None]) -> bool:
        """Whether all seals are intact. This removes them, so that no optimizer meets one."""
        return self._is_sealed and internals.unseal_each([g for g in gradients if g is not None])


def _versions(gradients: Collection[Tensor | None]) -> list[tuple[int, int] | None]:
    return [None if g is None else (id(g), internals.version(g)) for g in gradients]
