"""Every private name of PyTorch that gradwatch uses. `check` looks for them when attaching."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils import _python_dispatch

_NAMES = (
    "_C._current_graph_task_id",
    "_C.DisableTorchFunctionSubclass",
    "_C._nn.flatten_dense_tensors",
    "autograd.Variable._execution_engine.queue_callback",
    "_foreach_norm",
    "_foreach_copy_",
    "_foreach_mul",
    "_foreach_sub_",
    "_fused_sgd_",
    "_lazy_clone",
    "_C._is_cow_tensor",
    "Tensor._version",
    "_C._current_autograd_node",
    "_C._autograd._get_sequence_nr",
    "_C._is_fwd_grad_enabled",
    "_C._are_functorch_transforms_active",
    "_C.DisableTorchFunction",
    "autograd.graph._engine_run_backward",
    "nn.Module._call_impl",
    "nn.Module._compiled_call_impl",
    "utils._python_dispatch._disable_current_modes",
)
_SCALER_NAMES = ("_scale", "_per_optimizer_states")
# What wrappers put into a parameter's name: `torch.compile`, and activation checkpointing.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
DispatchMode = _python_dispatch.TorchDispatchMode


def check(scaler: GradScaler | None = None) -> None:
    wanted = [(torch, name) for name in _NAMES]
    wanted += [(scaler, name) for name in _SCALER_NAMES if scaler is not None]
    for owner, name in wanted:
        try:
            functools.reduce(getattr, name.split("."), owner)
        except AttributeError:
            raise RuntimeError(
                f"gradwatch needs PyTorch's {name}, which version {torch.__version__} lacks. "
                "Upgrade gradwatch, or install a version of PyTorch that its docs name."
            ) from None


def backward_id() -> int:
    """Tells one backward pass from the next."""
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """Queued only once, it would run before DDP has averaged the gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def even_if_lazy() -> AbstractContextManager[None]:
    """A lazy module's parameter refuses nearly every method until the first forward pass."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def version(tensor: Tensor) -> int:
    """It rises with each change in place, except through `.data` or by `GradScaler.unscale_`."""
    try:
        count: int = tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0
    return count


def seal_each(tensors: Sequence[Tensor]) -> bool:
    """Make their memory copy-on-write. With no second owner, a write copies nothing, but shows.

    Memory that cannot be resized is shared, as with a NumPy array, whose writes would not show.
    """
    try:
        for tensor in tensors:
            if type(tensor) is not Tensor or not tensor.untyped_storage().resizable():
                return False
            torch._lazy_clone(tensor)
    except RuntimeError:  # it is sparse, or not from the usual allocator
        return False
    return True


def unseal_each(tensors: Sequence[Tensor]) -> bool:
    """Whether all were still sealed."""
    try:
        were_sealed = all(map(torch._C._is_cow_tensor, tensors))
        for tensor in tensors:
            tensor.data_ptr()
    except RuntimeError:  # one has become sparse
        return False
    return were_sealed


def each_norm(tensors: Sequence[Tensor], order: float = 2) -> Sequence[Tensor]:
    norms: Sequence[Tensor] = torch._foreach_norm(tensors, order, dtype=torch.float64)
    return norms


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of all their elements, end to end."""
    flat = torch._C._nn.flatten_dense_tensors(tensors)
    return flat if len(tensors) > 1 else flat.clone()


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def subtract_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_sub_(targets, sources)


def add_each_unless(targets: Sequence[Tensor], sources: Sequence[Tensor], skip: Tensor) -> None:
    """SGD's fused kernel is the only op with a branch on the device: it returns if `skip` is 1."""
    plain = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(
        targets,
        sources,
        [],
        weight_decay=0,
        momentum=0,
        lr=-1,
        dampening=0,
        found_inf=skip,
        **plain,
    )


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """A copy of it. `get_scale` would wait for the device."""
    return None if scaler._scale is None else scaler._scale.clone()


def was_offered(scaler: GradScaler, optimizer: Optimizer) -> Callable[[], bool]:
    """Tells later whether `scaler.step(optimizer)` came before the scaler's next `update`."""
    states = scaler._per_optimizer_states
    return lambda: id(optimizer) in states and states[id(optimizer)]["stage"].name == "STEPPED"


def calls_step_hooks(optimizer: Optimizer) -> bool:
    """`Optimizer.__init__` sees to that."""
    steps = (vars(kind).get("step") for kind in type(optimizer).__mro__)
    is_hooked = any(getattr(step, "hooked", False) for step in steps)
    return is_hooked and hasattr(optimizer, "_optimizer_step_pre_hooks")


def is_inside_own_step(optimizer: Optimizer) -> bool:
    """From a step hook: whether a subclass has called `super().step()`, which fires it again."""
    return sum(owner is optimizer for owner in _owners_on_stack("wrapper", Optimizer)) > 1


def scaler_on_stack() -> GradScaler | None:
    return next(_owners_on_stack("step", GradScaler), None)


def _owners_on_stack(function: str, kind: type) -> Iterator[Any]:
    frame, file = sys._getframe(), inspect.getfile(kind)
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code.co_name == function and frame.f_code.co_filename == file:
            yield frame.f_locals.get("self")


def is_flattened(parameter: Tensor) -> bool:
    """By FSDP1, with or without `use_orig_params`."""
    return any(getattr(parameter, name, False) for name in ("_is_flat_param", "_fsdp_flattened"))


def is_partitioned_by_deepspeed(parameter: Tensor) -> bool:
    return any(hasattr(parameter, name) for name in ("ds_id", "_hp_mapping"))


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def running_node() -> Any:
    """The node of the backward pass that this thread is in, or None."""
    return torch._C._current_autograd_node()


def number_of(node: Any = None) -> int:
    """Nodes are numbered as the forward pass makes them. By default, that of the latest."""
    return int(node._sequence_nr() if node else torch._C._autograd._get_sequence_nr() - 1)


def is_in_custom_function() -> bool:
    """Whether this is the `forward` of an `autograd.Function`, where nothing is recorded."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_transformed() -> bool:
    """Whether tensors are stand-ins here, under `vmap` or the like."""
    return bool(torch._C._are_functorch_transforms_active())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode sees the ops in this block."""
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


def arguments_of(op: Any) -> Any:
    """Those that an op of ATen declares."""
    return op._schema.arguments


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def stored_values(tensor: Tensor) -> Tensor:
    """Of a sparse tensor, only those that it stores."""
    return tensor._values() if tensor.is_sparse else tensor


def is_compiled(thing: object) -> bool:
    """Whether it is a function or a module that `torch.compile` made."""
    own = getattr(thing, "__dict__", {})
    if own.get("_compiled_call_impl") is not None:
        return not isinstance(own["_compiled_call_impl"], _AroundCall)
    return "_torchdynamo_orig_callable" in own and "_torchdynamo_disable" not in own


def parameter_slots(module: Module) -> dict[str, Tensor | None]:
    """The very dict that its attributes come from."""
    slots: dict[str, Tensor | None] = module._parameters
    return slots


def forget_steps(scaler: GradScaler) -> None:
    """Let a scaler that is in the middle of a step begin one."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


class _AroundCall:
    def __init__(self, module: Module, around: Callable[..., Any]) -> None:
        self._module, self._around = module, around
        self.inner = vars(module).get("_compiled_call_impl")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._module._call_impl(*args, **kwargs)
        # A replica of DataParallel shares this object, and must run on its own weights.
        caller: Any = sys._getframe(1).f_locals.get("self")
        if caller is not self._module and getattr(caller, "_is_replica", False):
            return caller._call_impl(*args, **kwargs)
        return self._around(self._module, self._inner, args, kwargs)

    def _inner(self, *args: Any, **kwargs: Any) -> Any:
        return (self.inner or self._module._call_impl)(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


@contextlib.contextmanager
def around_calls(module: Module, around: Callable[..., Any]) -> Iterator[None]:
    """Send the module's calls through `around(module, call, args, kwargs)`.

    A forward hook would get into copies and pickles. The slot of `Module.compile` does not.
    """
    own = vars(module)
    own["_compiled_call_impl"] = ours = _AroundCall(module, around)
    try:
        yield
    finally:
        if own.get("_compiled_call_impl") is ours:
            del own["_compiled_call_impl"]
            if ours.inner is not None:
                own["_compiled_call_impl"] = ours.inner


def unobserved_functions() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = torch._C.DisableTorchFunction()
    return guard


def callback_metrics(trainer: Any) -> dict[str, Any]:
    """Lightning's, as it last worked them out.

    The public property works them out again, which waits for the device if one is in the progress
    bar, and fixes an epoch's value before the module's own hooks have run.
    """
    return dict(getattr(getattr(trainer, "_logger_connector", None), "_callback_metrics", {}))


def store_of_the_group() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
