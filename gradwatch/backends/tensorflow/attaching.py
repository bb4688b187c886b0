"""Attaches chains to an optimizer, for `gradwatch._training`. The optimizer stays the same."""

from typing import TypeVar

from gradwatch.backends.tensorflow.aliases import Model, Optimizer
from gradwatch.backends.tensorflow.hook import Hook
from gradwatch.backends.tensorflow.intercepting import interceptor
from gradwatch.backends.tensorflow.optimizers import support
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter
from gradwatch.backends.tensorflow.optimizers.keras3 import KerasAdapter
from gradwatch.backends.tensorflow.stale import renew_traces
from gradwatch.chain import processors as p
from gradwatch.chain.advice import Chain, add_chain, add_wrapper, check_taps
from gradwatch.chain.problems import warn
from gradwatch.chain.wrappers import Accumulate, AfterUpdate

_Same = TypeVar("_Same")


def attach(optimizer: _Same, chain: Chain, model: Model) -> _Same:
    hook, adapter = prepare(optimizer, chain, model)
    if add_chain(hook.attachments, chain):
        hook.advice.on_attach(hook.chain, hook.names)
    if chain:
        _warn_if_traced(adapter, "without these processors")
    return optimizer


def detach(optimizer: _Same) -> _Same:
    adapter = support.make_adapter(optimizer)
    hook = Hook.find(optimizer)
    if hook is None:
        return optimizer
    if hook.claimed:
        raise RuntimeError(
            "This optimizer is being watched. Call detach after the `with` block or `fit` ends."
        )
    hook.remove(optimizer)
    if hook.chain:
        _warn_if_traced(adapter, "with the old processors")
    return optimizer


def prepare(optimizer: Optimizer, chain: Chain, model: Model) -> tuple[Hook, Adapter]:
    """Hook the optimizer, unless `chain` could not run on it."""
    hook = Hook.find(optimizer) or Hook()
    adapter = hook.adapters.get(id(optimizer)) or support.make_adapter(optimizer)
    parts = (Hook.find(worker) for worker in adapter.workers if worker is not adapter.inner)
    if any(part and part.adapters for part in parts):
        raise NotImplementedError(
            "gradwatch is attached to a part of this MultiOptimizer, and could not see that "
            "chain from outside. Detach it there, and attach to the MultiOptimizer itself."
        )
    if any(isinstance(s, p.ScaleUpdate) for s in chain) and not isinstance(adapter, KerasAdapter):
        raise NotImplementedError(
            "ScaleUpdate needs a Keras 3 optimizer: older ones have one learning rate for all "
            "variables. Use ScaleGradient, or an optimizer for each rate."
        )
    if any(isinstance(stage, Accumulate) for stage in chain) and adapter.own_accumulation():
        raise NotImplementedError(
            "This optimizer already has gradient_accumulation_steps. "
            "Use either that or AccumGradOptimizer, with the product of the two counts."
        )
    check_taps(hook.attachments, chain)
    hook.install(adapter, interceptor(optimizer, adapter.method), model)
    return hook, adapter


def wrap(optimizer: _Same, stage: Accumulate | AfterUpdate) -> _Same:
    hook, adapter = prepare(optimizer, (stage,), None)
    add_wrapper(hook.attachments, stage)
    _warn_if_traced(adapter, "without this wrapper")
    return optimizer


def _warn_if_traced(adapter: Adapter, consequence: str) -> None:
    hook = Hook.find(adapter.optimizer)
    # In the middle of `fit`, the trace that is left is the callback's own, which it then renews.
    if renew_traces(adapter) and not (hook and hook.claimed == "fit"):
        warn(
            f"A tf.function that calls this optimizer is already traced, and will go on "
            f"{consequence}. Define that function again."
        )
