"""Every private name of JAX and Optax that gradwatch uses. The checks run on attaching."""

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from gradwatch.chain.arrays import Array

Function = Callable[..., Any]
_DIVERTED = "_gradwatch_diverted"
# Under these, one call of the optimizer is many or none.
_TRANSFORMS = {"BatchTracer": "jax.vmap", "JVPTracer": "jax.grad", "LinearizeTracer": "jax.grad"}


@functools.cache
def check_traces() -> None:
    def in_a_trace(x: Array) -> None:
        assert equations_so_far([x + 1])[0]
        assert not is_eager()
        assert not named_axes()

    with _or_refuse(f"JAX {jax.__version__}", "jax 0.10"):
        jax.eval_shape(in_a_trace, 0.0)


@functools.cache
def check_optax(optax: Any) -> None:
    """It is given the module, since Keras on JAX does without it."""
    with _or_refuse(f"Optax {optax.__version__}", "optax 0.2.9"):
        plain = optax.identity()
        for optimizer, kind, names in [
            (optax.chain(plain), "chain", {"update_fns"}),
            (optax.named_chain(("a", plain)), "named_chain", {"transforms"}),
            (optax.with_extra_args_support(plain), "with_extra_args_support", {"tx"}),
            (optax.masked(plain, True), "masked", {"inner"}),
            (
                optax.apply_if_finite(plain, 1),
                "apply_if_finite",
                {"inner", "max_consecutive_errors"},
            ),
            (
                optax.inject_hyperparams(optax.scale)(1),
                "inject_hyperparams",
                {"inner_factory", "other_hps"},
            ),
            (optax.clip(1), "clip", {"max_delta"}),
            (optax.clip_by_global_norm(1), "clip_by_global_norm", {"max_norm"}),
            (optax.scale(1), "scale", {"step_size"}),
            (optax.scale_by_schedule(abs), "scale_by_schedule", {"step_size_fn"}),
        ]:
            found, values = opened(optimizer.update)
            assert found == kind, kind
            assert names <= values.keys(), names
        steps = optax.MultiSteps(optax.identity(), 2)
        assert batches_of(steps, 0) == 2
        assert takes_the_mean(steps)
        assert added(steps, 1.0, 3.0, 1) == 2
        assert not refuses(steps, None, optax.MultiStepsState(0, 0, (), ()), None)
        assert around(steps, optax.identity()).inner_opt is not steps.inner_opt


@contextlib.contextmanager
def _or_refuse(found: str, known: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, AttributeError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"gradwatch does not know {found}: {error!r}. Upgrade gradwatch, or install {known}."
        ) from error


# Traces.


def is_eager() -> bool:
    return bool(jax._src.core.trace_state_clean())


def named_axes() -> tuple[str, ...]:
    """Those of the `pmap` or the `shard_map` that is being traced."""
    return tuple(core.unsafe_get_axis_names_DO_NOT_USE())


def transform_over(arrays: Sequence[Array]) -> str | None:
    kinds = (type(array).__name__ for array in arrays)
    return next((_TRANSFORMS[kind] for kind in kinds if kind in _TRANSFORMS), None)


def equations_so_far(arrays: Sequence[Array]) -> tuple[list[Any], list[Any]]:
    """The equations and the inputs of the trace that made these, if one did."""
    for array in arrays:
        if type(array).__name__ == "DynamicJaxprTracer":
            return array._trace.frame.get_eqns(), array._trace.frame.invars
    return [], []


def variable_of(array: Array) -> Any:
    """What stands for it in `equations_so_far`."""
    return array.val if type(array).__name__ == "DynamicJaxprTracer" else None


def scopes(equation: Any) -> tuple[list[str], list[str]]:
    """The names of its scopes, and those of the transforms that made it, such as `transpose`."""
    stack = equation.source_info.name_stack.stack
    names = [
        [part.name for part in stack if type(part).__name__ == k] for k in ("Scope", "Transform")
    ]
    return names[0], names[1]


def evaluate(equation: Any, inputs: Sequence[Array]) -> list[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


# Optax, whose optimizers are closures.


def opened(update: Function) -> tuple[str, Mapping[str, Any]]:
    """The function of Optax that made `update`, and its variables. Empty for any other."""
    update = undiverted(update)
    if not inspect.isfunction(update) or not update.__module__.startswith("optax."):
        return "", {}
    values = {}
    for name, cell in zip(update.__code__.co_freevars, update.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it was never set
            values[name] = cell.cell_contents
    return update.__qualname__.partition(".")[0], values


def is_inside_multi_steps() -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_qualname.startswith("MultiSteps."):
        frame = frame.f_back
    return frame is not None


def batches_of(steps: Any, updates_so_far: Array) -> Array:
    return steps._every_k_schedule(updates_so_far)


def takes_the_mean(steps: Any) -> bool:
    return bool(steps._use_grad_mean)


def added(steps: Any, gradient: Array, total: Array, batches_so_far: Array) -> Array:
    return steps._acc_update(gradient, total, n_acc=batches_so_far)


def refuses(steps: Any, gradients: Any, state: Any, params: Any) -> Array:
    return steps._should_skip_update_fn(gradients, state.gradient_step, params)[0]


def around(steps: Any, inner: Any) -> Any:
    """A `MultiSteps` like this one, around another optimizer that takes extra arguments."""
    twin = copy.copy(steps)
    vars(twin).pop("update", None)
    twin._opt = inner
    return twin


# Python's own. An optimizer is a tuple, so its `update` can be changed only from within.


def is_closure(function: Function) -> bool:
    """Whether this very function belongs to one optimizer, and is no module's global."""
    return inspect.isfunction(function) and "<locals>" in function.__code__.co_qualname


def undiverted(function: Any) -> Function:
    """What a closure does of its own. It is a copy, which `diverted` leaves alone."""
    if not is_closure(function):
        return function  # type: ignore[no-any-return]
    source = vars(function).get(_DIVERTED, function)
    twin = types.FunctionType(
        source.__code__, source.__globals__, None, source.__defaults__, source.__closure__
    )
    twin.__kwdefaults__ = source.__kwdefaults__
    return twin


def target_of(function: Any) -> Any:
    """Where it is diverted to, or None."""
    return function.__kwdefaults__["_target"] if hasattr(function, _DIVERTED) else None


@contextlib.contextmanager
def diverted(function: Any, target: Function) -> Iterator[None]:
    """All who hold this closure call `target` instead, for the length of the block."""
    own = undiverted(function)
    # New code must have as many free variables as the closure has cells.
    cells = ", ".join(f"cell{i}" for i in range(len(function.__closure__ or ())))
    source = (
        f"def outer({cells}):\n def update(*args, _target, **kwargs):\n"
        f"  if False: [{cells}]\n  return _target(*args, **kwargs)\n return update"
    )
    space: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), space)
    vars(function)[_DIVERTED] = own
    function.__code__ = space["outer"](*function.__closure__ or ()).__code__
    function.__defaults__, function.__kwdefaults__ = None, {"_target": target}
    try:
        yield
    finally:
        function.__code__ = own.__code__
        function.__defaults__, function.__kwdefaults__ = own.__defaults__, own.__kwdefaults__
        del vars(function)[_DIVERTED]


def shared_values() -> tuple[Callable[[str, str], None], Callable[[str, float], str]]:
    """Sets and gets, in the key-value store that `jax.distributed.initialize` connects to."""
    own = jax._src.distributed.global_state
    return (
        lambda key, value: own.client.key_value_set(key, value),
        lambda key, seconds: own.client.blocking_key_value_get(key, int(seconds * 1e3)),
    )
