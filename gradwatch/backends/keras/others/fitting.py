"""Everything that is attached to a model for the length of one `fit`, or until a new `compile`."""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from gradwatch.backends.keras.aliases import Model
from gradwatch.backends.keras.fit_frame import FitFrame
from gradwatch.backends.keras.others.hook import Hook, claimed
from gradwatch.backends.keras_optimizers import optimizers_in
from gradwatch.backends.patches import Patches
from gradwatch.chain.advice import Chain
from gradwatch.chain.arrays import Array
from gradwatch.chain.problems import warn
from gradwatch.events.block import UNKNOWN
from gradwatch.recording.backend import Backend
from gradwatch.recording.options import Options
from gradwatch.recording.session import Session
from gradwatch.recording.step_info import StepInfo
from gradwatch.recording.watcher import HeldSteps

_UNUSED = (
    "GradWatch recorded nothing. It sees only the model's own train_step, calling an optimizer "
    "that is an attribute of the model, outside any cond or scan."
)


class Losses:
    """Hears each step's own loss, as the input of a `Mean`. What `fit` logs is a running mean."""

    def __init__(
        self, model: Model, patches: Patches, kept: Callable[[Array], Array | None]
    ) -> None:
        self._heard: dict[str, Array | None] = {}
        for metric in model.metrics:
            if type(metric) is keras.metrics.Mean and "loss" in metric.name:
                patches.set(metric, "update_state", self._listening(metric, kept))

    def begin(self) -> None:
        self._heard.clear()

    def of(self, optimizer: str) -> Array | None:
        """A GAN's `d_optimizer` goes with its `d_loss`."""
        own = re.sub("optimizer|optim|opt", "loss", optimizer)
        return self._heard.get(own if own in self._heard or len(self._heard) > 1 else "loss")

    def _listening(self, metric: Any, kept: Callable[[Array], Array | None]) -> Callable[..., Any]:
        original = metric.update_state

        def update_state(values: Array, sample_weight: Array = None) -> Any:
            is_even = sample_weight is None or not getattr(sample_weight, "shape", ())
            self._heard[metric.name] = kept(values) if is_even else None
            return original(values, sample_weight=sample_weight)

        return update_state


class Fitting(abc.ABC):
    describes_every_call = True

    def __init__(
        self,
        model: Model,
        logdir: Path,
        chain: Chain,
        options: Options,
        frame: FitFrame,
        finish: Callable[[], None],
    ) -> None:
        """`finish` is called if `fit` turns out to have ended, and must close the session."""
        self.model, self._frame, self._finish = model, frame, finish
        self.begin_epoch(UNKNOWN)
        self.optimizers = optimizers_in(model, lambda v: isinstance(v, keras.Optimizer))
        if not self.optimizers:
            raise ValueError("GradWatch found no optimizer on the model: compile it with one.")
        if options.save_batch:
            warn("save_batch has no effect: Keras has replay only on its TensorFlow backend.")
        with Patches() as patches:
            self.hooks: dict[str, Hook] = {
                name: patches.enter_context(claimed(optimizer, model, chain))
                for name, optimizer in self.optimizers.items()
            }
            model.make_train_function()
            self.backends = self._attach(patches)
            self._steps = {name: HeldSteps(self._fetch) for name in self.backends}
            self._plain, self._train = model.train_function, self._train_function
            model.train_function = self._train
            patches.callback(self._restore)
            self.session = Session(
                logdir,
                self.backends,
                self,
                options,
                patches,
                if_unused=_UNUSED,
                subfolder=self._subfolder,
            )

    @abc.abstractmethod
    def _attach(self, patches: Patches) -> Mapping[str, Backend]:
        """A backend for each optimizer, until `patches` closes."""

    @abc.abstractmethod
    def _run(self, *arguments: Any) -> Any:
        """The train function. It calls `_begin` first, and `_note` for each batch."""

    @staticmethod
    @abc.abstractmethod
    def _fetch(values: list[Array]) -> list[float]: ...

    @property
    def is_current(self) -> bool:
        """False once a callback has compiled the model again."""
        return self.model.train_function is self._train

    def begin_epoch(self, epoch: int, batch: int = 0) -> None:
        self.epoch, self._batch = epoch, batch

    def collect(self) -> Sequence[list[StepInfo]]:
        return [steps.collect()[0] for steps in self._steps.values()]

    def _begin(self) -> None:
        """Only now has every callback had its chance to restore a checkpoint."""
        if not self.session.has_started:
            self.session.start(self.epoch, self._frame.has_ended, self._finish)

    def _note(self, losses: Mapping[str, Array | None]) -> None:
        for name, backend in self.backends.items():
            scalars = {} if losses[name] is None else {"loss": losses[name]}
            self._steps[name].add(backend.calls(), scalars, self.epoch, self._batch)
        self._batch += 1

    def _train_function(self, *arguments: Any) -> Any:
        if not self._frame.is_caller(1) and self._frame.has_ended():
            self._finish()
            self.session.close()  # waits, if the drain's thread got there first
            return self._plain(*arguments)
        try:
            before, result = self._batch, self._run(*arguments)
            self.session.after_steps(self._batch - before)
        except StopIteration:
            raise  # the data ran out, and `fit` goes on
        except BaseException:
            if self._frame.is_caller(1) and self._frame.in_fit:
                self._finish()
            raise
        return result

    def _restore(self) -> None:
        if self.is_current:
            self.model.train_function = self._plain

    def _subfolder(self, name: str) -> str:
        """`compile` gives a model with optimizers of its own a default one too, often unused."""
        working = {n for n, backend in self.backends.items() if n != "optimizer" or backend.calls()}
        return "" if working <= {name} else name
