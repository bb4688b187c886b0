"""Attaches chains to a Keras optimizer on JAX or torch, for `gradwatch._training`."""

import gc
from typing import NoReturn

import keras

from gradwatch.backends.keras.aliases import Model, Optimizer
from gradwatch.backends.keras.others.hook import Hook, hooked
from gradwatch.backends.keras_optimizers import innermost
from gradwatch.chain.advice import Chain, add_chain
from gradwatch.chain.wrappers import Accumulate, AfterUpdate, label


def attach(optimizer: Optimizer, chain: Chain, model: Model) -> Optimizer:
    hook = _unclaimed(hooked(optimizer, model))
    add_chain(hook.attachments, chain)
    hook.rebuild()
    _retrace(optimizer)
    return optimizer


def detach(optimizer: Optimizer) -> Optimizer:
    if hook := Hook.find(optimizer):
        _unclaimed(hook).remove()
        _retrace(optimizer)
    return optimizer


def wrap(optimizer: Optimizer, stage: Accumulate | AfterUpdate) -> NoReturn:
    instead = "Give the optimizer gradient_accumulation_steps"
    if isinstance(stage, AfterUpdate):
        instead = "Give the weights a constraint, or use a callback"
    raise NotImplementedError(
        f"{label(stage)} needs Keras's TensorFlow backend, and this is "
        f"{keras.backend.backend()}. {instead}."
    )


def _unclaimed(hook: Hook) -> Hook:
    if hook.is_claimed:
        raise RuntimeError("This optimizer is being watched. Change its chain after `fit` ends.")
    return hook


def _retrace(optimizer: Optimizer) -> None:
    """A model that has trained keeps its compiled step. An optimizer does not know its models."""
    if optimizer.built and keras.backend.backend() == "jax":
        for model in gc.get_objects():
            own = vars(model).get("optimizer") if keras.Model in type(model).__mro__ else None
            if innermost(own) is innermost(optimizer) and model.train_function is not None:
                model.make_train_function(force=True)
