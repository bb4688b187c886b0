"""What gradwatch can attach to, and what it reads from an optimizer."""

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, shards
from gradwatch.events.manifest import OptimizerInfo

# Their optimizers only pass each call on to the one that they hold as `.optimizer`.
_WRAPPING_PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
_FUSIBLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
# The manifest has these under the names that the checks know.
_RENAMED = {"lr": "learning_rate", "eps": "epsilon"}


def inner(optimizer: Optimizer) -> Optimizer:
    """The one that really steps: a wrapper such as Lookahead calls no hooks of its own."""
    if _package(optimizer) in _WRAPPING_PACKAGES and hasattr(optimizer, "optimizer"):
        return inner(optimizer.optimizer)
    if isinstance(optimizer, Optimizer) and not internals.calls_step_hooks(optimizer):
        held = [part for part in vars(optimizer).values() if isinstance(part, Optimizer)]
        if len(held) != 1:
            raise NotImplementedError(
                f"{type(optimizer).__name__} calls no step hooks, because it never ran "
                "Optimizer.__init__. Attach to each optimizer that it holds."
            )
        return inner(held[0])
    return optimizer


def checked_optimizer(optimizer: Optimizer) -> Optimizer:
    """The `inner` one. This raises if it cannot be watched."""
    optimizer = inner(optimizer)
    if _package(optimizer) == "deepspeed" and not isinstance(optimizer, Optimizer):
        raise deepspeed_refusal()
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"gradwatch attaches to an optimizer, but got a {type(optimizer).__name__}. "
            "Pass the optimizer itself, such as torch.optim.AdamW(model.parameters())."
        )
    for parameter in parameters_of(optimizer):
        if internals.is_partitioned_by_deepspeed(parameter):
            raise deepspeed_refusal()
        if internals.is_flattened(parameter):
            raise NotImplementedError(
                "gradwatch cannot record FullyShardedDataParallel (FSDP1): it joins parameters "
                "into flat shards, whose norms are no variable's. Use FSDP2: "
                "torch.distributed.fsdp.fully_shard."
            )
    internals.check()
    return optimizer


def deepspeed_refusal() -> NotImplementedError:
    return NotImplementedError(
        "gradwatch cannot record DeepSpeed: its engine moves the gradients into buffers of its "
        "own, where no hook sees them. Use DDP or FSDP2, or read DeepSpeed's TensorBoard log "
        "with `gradwatch check`."
    )


def checked_model(model: object) -> Module | None:
    if _package(model) == "deepspeed":
        raise deepspeed_refusal()
    if model is not None and not isinstance(model, Module):
        raise TypeError(
            f"model= takes a torch.nn.Module, but got a {type(model).__name__}. "
            "For several, pass torch.nn.ModuleDict({'encoder': encoder, 'head': head})."
        )
    return model


def checked_scaler(scaler: object) -> GradScaler | None:
    """None for one that is turned off."""
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler= takes a torch.amp.GradScaler, but got {scaler!r}.")
    if scaler is None or not scaler.is_enabled():
        return None
    internals.check(scaler)
    return scaler


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Whether it leaves all alone if its `found_inf` is 1.

    SGD that skips a parameter's first update is left with a momentum that was never filled.
    """
    return type(optimizer) in _FUSIBLE and all(
        group.get("fused")
        and not (
            group.get("momentum")
            and any(p.grad is not None and not optimizer.state.get(p) for p in group["params"])
        )
        for group in optimizer.param_groups
    )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def main_group(optimizer: Optimizer) -> int:
    """The one with the most weights, whose learning rate is logged."""
    with internals.even_if_lazy():
        sizes = [sum(p.numel() for p in group["params"]) for group in optimizer.param_groups]
    return sizes.index(max(sizes))


def own_counter(optimizer: Optimizer) -> int | None:
    """The count of updates that it saves in checkpoints. SGD has none."""
    counts = [state["step"] for state in optimizer.state.values() if "step" in state]
    return max((int(shards.local(torch.as_tensor(count))) for count in counts), default=None)


def describe(optimizer: Optimizer) -> OptimizerInfo:
    settings = dict(optimizer.param_groups[main_group(optimizer)])
    settings |= {f"beta_{n}": beta for n, beta in enumerate(settings.get("betas") or (), 1)}
    config = {
        _RENAMED.get(key, key): value
        for key, value in settings.items()
        if type(value) in (bool, int, str) or (type(value) is float and abs(value) < torch.inf)
    }
    return OptimizerInfo(type(optimizer).__name__, config)


def _package(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]
