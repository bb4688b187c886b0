"""The functions that take an optimizer. Each hands it to the backend of its own framework.

A backend's package has a module `watcher` with a class `Watcher`, and a module `attaching` with
`attach`, `wrap` and `detach`. Its module `standalone` serves what needs no optimizer.
"""

import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Literal, TypeVar, cast

from gradwatch._lazy import framework_of, load_training
from gradwatch.causes.finding import Finding
from gradwatch.chain.arrays import Array
from gradwatch.chain.processors import GradientProcessor, GradsAndVars, check_processors
from gradwatch.chain.wrappers import Accumulate, AfterUpdate
from gradwatch.recording.options import Options
from gradwatch.recording.reacting.forwarding.trackers import LogTo
from gradwatch.recording.writing.folders import run_folder

_Same = TypeVar("_Same")
# The arguments of `watch` that only one framework has.
_OWN_ARGUMENTS = {
    "session": ("tensorflow", "TensorFlow's graph mode"),
    "scaler": ("torch", "PyTorch's GradScaler"),
}


def watch(
    logdir: str | os.PathLike[str],
    optimizer: object,
    *,
    model: object = None,
    detail_every: int = 10,
    initial_step: int | None = None,
    session: object = None,
    scaler: object = None,
    verbose: bool = True,
    probe_every: int | None = 500,
    replay: bool = True,
    save_batch: bool = False,
    numbered: bool = False,
    on_finding: Callable[[Finding], object] | None = None,
    stop_on: Literal["warning", "error"] | None = None,
    log_to: LogTo | None = None,
) -> Any:
    """Record each call of `optimizer` to the folder `logdir`, for the length of a `with` block.

    With a `model`, variables are named by its layers. `session` is for TensorFlow's graph mode, and
    `scaler` is PyTorch's `GradScaler`. The rest are as for `GradWatch`. Probes and replay need
    `watcher.wrap`, or in JAX `watcher.jit`. `stop_on` leaves the block, and the program goes on.
    """
    recording = detail_every, initial_step, verbose, probe_every, replay, save_batch, numbered
    options = Options(*recording, on_finding, stop_on, log_to)
    own = {k: v for k, v in {"session": session, "scaler": scaler}.items() if v is not None}
    for name in own:
        framework, purpose = _OWN_ARGUMENTS[name]
        if _framework(optimizer) != framework:
            raise TypeError(f"{name}= is for {purpose}. Leave it out with this optimizer.")
    folder = run_folder(logdir)
    return _backend(optimizer, "watcher").Watcher(folder, optimizer, model, options, **own)


def apply_grad_processors(
    optimizer: _Same, processors: Iterable[GradientProcessor], *, model: object = None
) -> _Same:
    """Run `processors`, in order, on the gradients of each of the optimizer's calls.

    What a later call attaches runs first. With a `model`, variables are named by its layers.
    A chain is not saved with the optimizer: attach it again after loading or copying. Optax's
    optimizers cannot be changed, so there only the one that is returned has the chain.
    """
    chain = check_processors(processors)
    return cast(_Same, _backend(optimizer, "attaching").attach(optimizer, chain, model))


def detach(optimizer: _Same) -> _Same:
    """Remove all that gradwatch attached to `optimizer`."""
    return cast(_Same, _backend(optimizer, "attaching").detach(optimizer))


def AccumGradOptimizer(optimizer: _Same, niter: int, *, reduce: str = "sum") -> _Same:
    """Update once in `niter` calls, with the `"sum"` or the `"mean"` of their gradients.

    Processors attached before this see the total. Those attached after it see each micro-batch.
    """
    return _wrap(optimizer, Accumulate(niter, reduce))


def PostProcessOptimizer(
    optimizer: _Same, func: Callable[[Array], object], colocate: bool = True
) -> _Same:
    """Call `func(variable)` after each update. `colocate` is tensorpack's, and has no effect."""
    return _wrap(optimizer, AfterUpdate(func, assigns=False))


def VariableAssignmentOptimizer(optimizer: _Same, func: Callable[[Array], object]) -> _Same:
    """After each update, assign `func(variable)` to the variable, unless that is `None`."""
    return _wrap(optimizer, AfterUpdate(func, assigns=True))


def compute_mean_abs_norm(grads_and_vars: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """`(mean_abs_grad, mean_abs_weight)`, as scalar tensors.

    Each is the unweighted mean, over the variables that have a gradient, of the variable's mean
    absolute value. An empty variable has no mean, and is left out.
    """
    pairs = [(g, v) for g, v in grads_and_vars if g is not None and 0 not in tuple(v.shape)]
    if not pairs:
        raise ValueError(
            "compute_mean_abs_norm got no gradient: pass (gradient, variable) pairs, "
            "and check that the loss depends on the variables."
        )
    standalone = _standalone(pairs, "gradwatch.compute_mean_abs_norm")
    return cast(tuple[Array, Array], standalone.compute_mean_abs_norm(pairs))


def process(processor: GradientProcessor, pairs: GradsAndVars) -> GradsAndVars:
    standalone = _standalone(pairs, f"{type(processor).__name__}.process")
    return cast(GradsAndVars, standalone.process(processor, pairs))


def _standalone(pairs: GradsAndVars, purpose: str) -> ModuleType:
    framework = next((framework_of(variable) for _, variable in pairs), None)
    return load_training(
        f"{framework if framework in ('torch', 'jax') else 'tensorflow'}.standalone", purpose
    )


def _wrap(optimizer: _Same, stage: Accumulate | AfterUpdate) -> _Same:
    return cast(_Same, _backend(optimizer, "attaching").wrap(optimizer, stage))


def _backend(optimizer: object, module: str) -> ModuleType:
    return load_training(f"{_framework(optimizer)}.{module}", "gradwatch")


def _framework(optimizer: object) -> str:
    framework = framework_of(optimizer)
    if framework is None:
        example = "torch.optim.AdamW(model.parameters())" if "torch" in sys.modules else None
        example = "optax.adam(1e-3)" if "optax" in sys.modules else example
        if example is None or "keras" in sys.modules:
            example = "keras.optimizers.Adam() or model.optimizer"
        raise TypeError(
            f"gradwatch attaches to an optimizer, but got {optimizer!r}. "
            f"Pass the optimizer itself, such as {example}."
        )
    return framework
