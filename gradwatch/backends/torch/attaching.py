"""Attaches chains to an optimizer, for `gradwatch._training`. The optimizer stays the same."""

from typing import TypeVar

import torch

from gradwatch.backends.torch import support
from gradwatch.backends.torch.step.hook import Hook
from gradwatch.chain.advice import Chain, add_chain, add_wrapper, check_taps
from gradwatch.chain.wrappers import Accumulate, AfterUpdate

_Same = TypeVar("_Same")


def attach(optimizer: _Same, chain: Chain, model: object) -> _Same:
    hook = prepare(optimizer, chain, model)
    add_chain(hook.attachments, chain)
    hook.rebuild()
    return optimizer


def wrap(optimizer: _Same, stage: Accumulate | AfterUpdate) -> _Same:
    hook = prepare(optimizer, (stage,), None)
    add_wrapper(hook.attachments, stage)
    hook.rebuild()
    return optimizer


def detach(optimizer: _Same) -> _Same:
    if hook := Hook.find(support.checked_optimizer(optimizer)):
        if hook.is_claimed:
            raise RuntimeError(
                "This optimizer is being watched. Call detach after the `with` block or "
                "training ends."
            )
        hook.attachments.clear()
        hook.remove_if_idle()
    return optimizer


def prepare(optimizer: object, chain: Chain, model: object) -> Hook:
    """Hook the optimizer, unless `chain` could not run on it."""
    inner, module = support.checked_optimizer(optimizer), support.checked_model(model)
    if isinstance(inner, torch.optim.LBFGS) and any(isinstance(s, Accumulate) for s in chain):
        raise NotImplementedError(
            "AccumGradOptimizer cannot wrap LBFGS, which asks for new gradients within one step. "
            "Sum the micro-batches inside its closure."
        )
    check_taps(hook.attachments if (hook := Hook.find(inner)) else [], chain)
    return Hook.install(inner, module)
