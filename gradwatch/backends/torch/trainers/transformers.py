"""`GradWatch`, the callback for Hugging Face's `Trainer`."""

import functools
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import transformers
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from gradwatch.backends.torch import shards, support
from gradwatch.backends.torch.inspection.rerun.calls import Step
from gradwatch.backends.torch.trainers import fitting
from gradwatch.chain.wrappers import OwnClip
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.frames import Running
from gradwatch.recording.measuring.user_stage import UserStage


class GradWatch(fitting.TrainerCallback, TrainerCallback):  # type: ignore[misc]
    """Records every parameter's gradient, on every step of `trainer.train`, to the folder `logdir`.

    The arguments are those of `gradwatch.GradWatch`. `raw` is from before `max_grad_norm`, and
    `processors` run after it.
    """

    # The sum over this step's micro-batches.
    _loss: Tensor | None = None
    _running: Running

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: object, **given: Any
    ) -> None:
        trainer, frame = _find_trainer()
        if trainer.is_deepspeed_enabled:
            raise support.deepspeed_refusal()
        for earlier in [callback for callback in _RUNNING if callback._running.has_ended()]:
            earlier._finish()
        run = self._begin([trainer.optimizer], trainer.model, None, state.global_step)
        self._running, self._loss, self._accelerator = Running(frame), None, trainer.accelerator
        self._state = state
        _RUNNING.add(self)
        run.describe({"transformers": transformers.__version__})
        clips = 0 < (args.max_grad_norm or 0) < math.inf
        clip = OwnClip("global_clipnorm", float(args.max_grad_norm or 0), "max_grad_norm")
        run.backends[0].user_stage = UserStage(declared=True, clip=clip if clips else None)
        self._steps_an_epoch = _steps_an_epoch(given.get("train_dataloader"), args)
        uses = [trainer.compute_loss, trainer.compute_loss_func, trainer.accelerator.scaler]
        run.inspect(trainer, "training_step", Step(trainer.training_step, 1, uses, [trainer]))
        run.undo.enter_context(fitting.replaced(trainer, "training_step", self._summing_losses))
        # The trainer tells no callback of an exception. `has_ended` covers what these do not.
        exits = [(trainer, name) for name in ("training_step", "get_batch_samples", "evaluate")]
        for owner, name in [*exits, (trainer.callback_handler, "call_event")]:
            run.undo.enter_context(fitting.replaced(owner, name, self._guarded))
        run.session.reactions.stop = functools.partial(_stop, trainer)
        run.session.start(int(state.epoch or 0), self._running.has_ended, self._finish)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: object, **given: Any
    ) -> None:
        loss, self._loss = self._loss, None
        if run := self._fitting:
            if loss is not None and self._accelerator.num_processes > 1:
                loss = self._accelerator.reduce(loss, "mean")
            run.epoch, run.batch = int(state.epoch or 0), UNKNOWN
            if self._steps_an_epoch:
                run.epoch, run.batch = divmod(state.global_step, self._steps_an_epoch)
            run.before_call(given["optimizer"], loss)

    def on_step_end(self, *arguments: object, **given: Any) -> None:
        if self._fitting:
            self._fitting.after_batch()

    def on_log(self, *arguments: object, **given: Any) -> None:
        if self._fitting:
            self._fitting.session.add_metrics(given.get("logs"))

    def on_epoch_end(self, *arguments: object, **given: Any) -> None:
        if self._fitting:
            self._fitting.session.flush()

    def on_train_end(self, *arguments: object, **given: Any) -> None:
        self._finish(raising=True)

    def _finish(self, *, raising: bool = False) -> None:
        try:
            super()._finish(raising=raising)
        finally:
            if self in _RUNNING:
                _RUNNING.discard(self)
                self._running.release()
                self._accelerator = None

    def _summing_losses(self, training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """No event has a step's own loss, and the logged mean passes over a NaN."""

        def step(*args: Any, **kwargs: Any) -> Tensor:
            if self._fitting:
                is_last = self._state.global_step + 1 == self._state.max_steps
                self._fitting.expect(more=not self._accelerator.sync_gradients, last=is_last)
            loss = training_step(*args, **kwargs)
            own = shards.local(loss.detach()).mean().float()
            self._loss = own if self._loss is None else self._loss + own
            return loss

        return step

    def _guarded(self, func: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return func(*args, **kwargs)
            except BaseException:
                if _is_uncaught(sys._getframe(1), self._running):
                    self._finish()
                raise

        return guarded


# A training that fails leaves its callback here for a moment, and the next one must not wait.
_RUNNING: set[GradWatch] = set()


def _stop(trainer: Trainer) -> None:
    """As at its last step, a trainer that saves by steps saves. One that does by epochs will."""
    control = trainer.control
    if not control.should_training_stop:
        control.should_training_stop = True
        control.should_save |= trainer.args.save_strategy == "steps"


def _find_trainer() -> tuple[Trainer, FrameType]:
    """A callback is given no way to reach its trainer, so this looks on the stack."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer, frame
        frame = frame.f_back
    raise RuntimeError(
        "This GradWatch is a callback for transformers.Trainer, and something else called it. "
        "In a loop of your own, use gradwatch.watch(logdir, optimizer, model=model)."
    )


def _is_uncaught(frame: FrameType | None, running: Running) -> bool:
    """Whether only the library's own code lies between `frame` and the training loop."""
    while frame and not running.is_in(frame):
        if not frame.f_globals.get("__name__", "").startswith("transformers."):
            return False
        frame = frame.f_back
    return frame is not None


def _steps_an_epoch(loader: Any, args: TrainingArguments) -> int | None:
    try:
        return math.ceil(len(loader) / int(args.gradient_accumulation_steps))
    except TypeError:  # a stream has no length
        return None
