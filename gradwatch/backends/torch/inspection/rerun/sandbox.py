"""The block in which a step runs again. It may open in the middle of the real step."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.listening import Listener
from gradwatch.backends.torch.inspection.nests import mapped
from gradwatch.backends.torch.inspection.rerun.randomness import (
    generators_of_torch,
    other_generators,
    states_of,
)
from gradwatch.backends.torch.inspection.rerun.reach import Reach
from gradwatch.backends.torch.inspection.rerun.state import Snapshot, restore
from gradwatch.backends.torch.inspection.rerun.undo import Refusal, UndoLog
from gradwatch.backends.torch.pausing import paused

StandIns = dict[torch.Tensor, torch.Tensor]


@contextlib.contextmanager
def undone(
    reach: Reach,
    undo_log: UndoLog,
    listener: Listener,
    on_update: Callable[[torch.optim.Optimizer], object],
) -> Iterator[StandIns]:
    """No optimizer steps within it: `on_update` is called instead. The rest is put back after it.

    This gives the parameters that stand in for the real ones, if any do.
    """
    if reach.obstacle:
        raise Refusal(reach.obstacle)
    with contextlib.ExitStack() as stack:
        stack.enter_context(paused())
        stack.callback(restore, states_of(generators_of_torch(reach) + other_generators(reach)))
        stack.callback(Snapshot(reach).restore)
        stack.callback(undo_log.undo)
        for parameter in reach.parameters:
            undo_log.set_aside(parameter)
        for optimizer in reach.all(torch.optim.Optimizer):
            vars(optimizer)["step"] = _in_place_of_step(optimizer, on_update)
        for scaler in reach.all(torch.amp.GradScaler):
            internals.forget_steps(scaler)
        stand_ins = _leave_the_group(reach)
        # The real step has given its warnings.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        # A GPU's backward pass would run on another thread, which numbers its nodes anew.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(undo_log)
        stack.enter_context(listener.listening(alone=True))
        yield stand_ins


def _in_place_of_step(
    optimizer: torch.optim.Optimizer, on_update: Callable[[torch.optim.Optimizer], object]
) -> Callable[..., Any]:
    def step(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        loss = closure() if closure else None
        on_update(optimizer)
        return loss

    return step


def _leave_the_group(reach: Reach) -> StandIns:
    """DDP hooks the parameters themselves, so the second run gets others, on the same memory."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    stand_ins = {
        real: torch.nn.Parameter(real.detach(), real.requires_grad)
        for real in reach.parameters
        if real.requires_grad and type(real) is torch.nn.Parameter
    }
    for module in reach.all(torch.nn.Module):
        own = internals.parameter_slots(module)
        for name, real in list(own.items()):
            own[name] = stand_ins.get(real, real)
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            vars(module)["forward"] = functools.partial(_forward_alone, module)
    return stand_ins


def _forward_alone(wrapper: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """As DDP does, this moves the arguments to the process's device."""
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        args, kwargs = mapped(lambda a: a.to(device) if torch.is_tensor(a) else a, (args, kwargs))
    return wrapper.module(*args, **kwargs)
