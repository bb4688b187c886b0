"""`GradWatch`, the callback for Lightning's `Trainer`."""

import contextlib
import functools
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradwatch.backends.torch import internals, shards, support
from gradwatch.backends.torch.inspection.rerun.calls import Step
from gradwatch.backends.torch.pausing import is_paused
from gradwatch.backends.torch.trainers.fitting import TrainerCallback, replaced
from gradwatch.backends.torch.trainers.metrics import CallbackMetrics
from gradwatch.chain.wrappers import OwnClip
from gradwatch.recording.measuring.user_stage import UserStage

Trainer = Any
# Lightning comes under two names, and each takes only callbacks of its own class.
_PACKAGES = [name for name in ("lightning", "pytorch_lightning") if find_spec(name)]
_BASES: list[Any] = [import_module(name).Callback for name in _PACKAGES or ["lightning"]]


class GradWatch(TrainerCallback, *_BASES):  # type: ignore[misc]
    """Records every parameter's gradient, on every step of `trainer.fit`, to the folder `logdir`.

    The arguments are those of `gradwatch.GradWatch`. `processors` run after the trainer's own clip.
    """

    # The sum of the losses since the last step, and whether a step has taken it.
    _loss: Tensor | None = None
    _is_taken = False

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Any earlier, a resumed trainer's `global_step` is still 0."""
        if not trainer.optimizers:
            return
        self._scaler = support.checked_scaler(getattr(trainer.precision_plugin, "scaler", None))
        self._loss = None
        fitting = self._begin(trainer.optimizers, pl_module, self._scaler, trainer.global_step)
        fitting.describe({"lightning": import_module(_PACKAGES[0]).__version__})
        if clip := _own_clip(trainer, pl_module):
            fitting.backends[0].user_stage = UserStage(declared=True, clip=clip)
        fitting.inspect(trainer.strategy, "training_step", _step(trainer, pl_module, self._scaler))
        fitting.session.reactions.loggers = trainer.loggers
        fitting.session.reactions.stop = functools.partial(_stop, trainer, fitting.undo)
        fitting.session.start(trainer.current_epoch)
        self._metrics = CallbackMetrics(trainer, fitting.session)
        fitting.undo.callback(delattr, self, "_metrics")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: object, batch_idx: int
    ) -> None:
        if fitting := self._fitting:
            self._metrics.record()
            fitting.epoch, fitting.batch = trainer.current_epoch, batch_idx
            is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
            ends = is_last and trainer.current_epoch + 1 == trainer.max_epochs
            ends = ends or 0 <= trainer.max_steps <= trainer.global_step + len(trainer.optimizers)
            more = not is_last and (batch_idx + 1) % trainer.accumulate_grad_batches > 0
            fitting.expect(more=more, last=ends)

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """This loss is divided by the accumulation already, and multiplied by the loss scale."""
        if self._fitting and not is_paused():
            loss = shards.local(loss.detach()).sum()
            if self._scaler and (scale := internals.loss_scale(self._scaler)) is not None:
                loss = loss / scale
            self._loss = loss if self._is_taken or self._loss is None else self._loss + loss
            self._is_taken = False

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: Module, optimizer: Optimizer
    ) -> None:
        if self._fitting:
            self._fitting.before_call(optimizer, self._loss)
            self._is_taken = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, *others: object) -> None:
        if self._is_taken:
            self._loss = None
        if self._fitting:
            self._fitting.after_batch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._fitting:
            self._fitting.session.flush()

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._fitting:
            self._metrics.begin_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._fitting:
            self._metrics.end_validation()

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._fitting:
            self._metrics.record()
        self._finish(raising=True)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._finish()


def _stop(trainer: Trainer, undo: contextlib.ExitStack) -> None:
    """`min_epochs` and `min_steps` are to outlast a plateau, and would keep a broken run going."""
    trainer.should_stop, loop = True, trainer.fit_loop
    for owner, name in ((loop, "min_epochs"), (loop.epoch_loop, "min_steps")):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, 0)


def _step(trainer: Trainer, module: Module, scaler: object) -> Step:
    """The strategy's step is the module's, under the trainer's precision and parallelism."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    uses = [module.training_step, trainer.strategy.model, module.optimizers(), schedulers, scaler]
    return Step(trainer.strategy.training_step, 0, uses, (), functools.partial(_quietly, module))


@contextlib.contextmanager
def _quietly(module: Module) -> Iterator[None]:
    """In a second run, these would reach the trainer's metrics and its other callbacks."""
    with contextlib.ExitStack() as stack:
        for name in ("log", "log_dict", "print"):
            stack.enter_context(replaced(module, name, lambda _: lambda *args, **kwargs: None))
        stack.enter_context(replaced(module, "manual_backward", lambda _: _backward))
        yield


def _backward(loss: Tensor, *args: object, **kwargs: object) -> None:
    loss.backward(*args, **kwargs)


def _own_clip(trainer: Trainer, module: Module) -> OwnClip | None:
    """A module that configures its clip by itself is watched for what it does, as a loop is."""
    configurer = type(module).configure_gradient_clipping.__module__.partition(".")[0]
    if not trainer.gradient_clip_val or configurer not in _PACKAGES:
        return None
    option = "clipvalue" if trainer.gradient_clip_algorithm == "value" else "global_clipnorm"
    return OwnClip(option, float(trainer.gradient_clip_val), "gradient_clip_val")
