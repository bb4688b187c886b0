"""The model, the optimizers and all else that one training step touches."""

from collections.abc import Sequence

import torch
from torch.nn import Module

from gradwatch.backends.torch.backend import TorchBackend
from gradwatch.backends.torch.inspection.rerun.reach import Reach
from gradwatch.backends.torch.names import module_paths

# Outside training they run a fused kernel, unless something listens.
_FUSED = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)


class Scene:
    def __init__(self, backends: Sequence[TorchBackend], reach: Reach) -> None:
        self.reach = reach
        # The parameters that the watched optimizers hold.
        self.names = {p: name for backend in backends for name, p in backend.names.items()}
        modules = reach.all(Module)
        given = (backend.model for backend in backends if backend.model is not None)
        self.model = next(given, None)
        if self.model is None:
            self.model = max(modules, key=self._trained_in, default=None)
        # A module's path is None if it is the model itself, or no part of it.
        self.paths = {} if self.model is None else module_paths(self.model)
        self.paths |= {module: None for module in modules if module not in self.paths}

    def _trained_in(self, module: Module) -> int:
        return sum(parameter in self.names for parameter in module.parameters())

    @property
    def can_listen(self) -> bool:
        """Whether the real step runs just the same while a probe listens to it."""
        is_fused = any(isinstance(m, _FUSED) and not m.training for m in self.paths)
        return not (is_fused or self.reach.is_compiled)

    @property
    def weights(self) -> dict[torch.Tensor, tuple[str | None, str]]:
        """The layer and the own name of each parameter and buffer, as they are now."""
        found = {p: (None, self.names.get(p, "a parameter")) for p in self.reach.parameters}
        return found | {
            tensor: (path, name)
            for module, path in reversed(self.paths.items())
            for own in (module.named_parameters, module.named_buffers)
            for name, tensor in own(recurse=False)
        }
