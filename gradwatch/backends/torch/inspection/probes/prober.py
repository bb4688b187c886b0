"""Listens to one call of the training step, up to the backward pass that trains the model."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.listening import BACKWARD, Listener, name_of
from gradwatch.backends.torch.inspection.nests import arrays_in, local, loss_in, tensors_in
from gradwatch.backends.torch.inspection.probes.activations import summary_of
from gradwatch.backends.torch.inspection.probes.cuts import reached_from
from gradwatch.backends.torch.inspection.probes.heads import Heads
from gradwatch.backends.torch.inspection.probes.layers import MOST_ARRAYS, Layers
from gradwatch.backends.torch.inspection.probes.traces import Traces
from gradwatch.backends.torch.inspection.rerun.undo import Stop
from gradwatch.backends.torch.inspection.scene import Scene
from gradwatch.backends.torch.inspection.sites import frames
from gradwatch.events.inspections import Origin, Probe

_SCALER = inspect.getfile(torch.amp.GradScaler)
# So many frames reach past the listeners, to the caller of a function.
_NEAR = 12


class Prober(Listener):
    def __init__(self, scene: Scene, *, is_real: bool) -> None:
        """Unless the call `is_real`, it is stopped as soon as all is heard."""
        super().__init__(scene.paths)
        self._scene, self._is_real = scene, is_real
        self._traces = Traces(scene.names)
        self._layers, self._heads = Layers(self._traces), Heads(self._traces)
        self._is_done = self._has_scaled = self._saw_backward = False
        self._loss: float | None = None
        self._error: Exception | None = None
        self._scales_loss: bool | None = None
        # For each parameter that a loss depends on: the cut on the way, if there is no other way.
        self.reached: dict[Tensor, Origin | None] = {}
        self.has_no_gradient = False

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._is_done:
            return function(*args, **kwargs)
        if function in BACKWARD:
            return self._on_backward(tensors_in(args[0]), lambda: function(*args, **kwargs))
        result = function(*args, **kwargs)
        if self._can_look():
            with self._looking():
                self._note(name_of(function), args, kwargs, result)
        return result

    def on_module(self, module: Module, args: Any, run: Callable[[], Any]) -> Any:
        if self._is_done or not self._can_look():
            return run()
        with self._looking():
            began = self._layers.begin(module, args)
        result = run()
        with self._looking():
            if not self.is_in_loss:
                self._layers.end(module, self._path_of(module), began, result)
        return result

    def finish(self, result: Any, *, is_for_backward: bool) -> None:
        """With what the call returned. A trainer takes the gradient of that."""
        with self._looking():
            if (loss := loss_in(result)) is not None:
                self._loss = float(local(loss.detach()))
                if not self._saw_backward and (loss.requires_grad or is_for_backward):
                    self._follow([loss])
            elif isinstance(result, float):
                self._loss = result
        self._is_done = True

    def conclude(self, batch: Any) -> Probe | Exception:
        """The probe's step is for the caller to fill in."""
        with self._looking():
            probe = self._probe(batch)
        return self._error or probe

    def _probe(self, batch: Any) -> Probe:
        heads = self._heads.given(self._loss)
        arrays = arrays_in(batch)[:MOST_ARRAYS]
        inputs = self._layers.inputs or [summary_of(array) for array in arrays[:1]]
        return Probe(
            0,
            tuple(inputs),
            () if heads else tuple(map(summary_of, arrays[1:])),
            self._layers.given({trace.order for _, trace, _ in self._heads.found}),
            heads,
            self._heads.misuse,
            self._scales_loss,
        )

    def _note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name == "mul" and not self._has_scaled:
            callers = itertools.islice(frames(), _NEAR)
            self._has_scaled = any(frame.f_code.co_filename == _SCALER for frame in callers)
        is_in_layer = self.layer is not None and not self.is_in_loss
        self._heads.note(name, args, kwargs, result, is_in_layer=is_in_layer)
        self._layers.note(name, args, kwargs, result, self._attending(), self.layer)

    def _on_backward(self, losses: list[Tensor], run: Callable[[], None]) -> None:
        self._saw_backward = True
        with self._looking():
            self._follow(losses)
            if any(scaler.is_enabled() for scaler in self._scene.reach.all(torch.amp.GradScaler)):
                self._scales_loss = self._has_scaled
            if losses[0].numel() == 1 and not self._has_scaled:
                self._loss = float(local(losses[0].detach()))
        if self._is_done and not self._is_real:
            raise Stop
        run()

    def _follow(self, losses: list[Tensor]) -> None:
        self.has_no_gradient = not any(loss.requires_grad for loss in losses)
        for loss in losses:
            for parameter, cut in reached_from(self._traces.of(loss)).items():
                self.reached[parameter] = self.reached.get(parameter, cut) and cut
        trains = (cut is None and p in self._scene.names for p, cut in self.reached.items())
        self._is_done = self.has_no_gradient or any(trains)

    def _path_of(self, module: Module) -> str | None:
        """A model that is one bare layer goes by its class."""
        is_bare = not list(module.children()) and module is self._scene.model
        return type(module).__name__ if is_bare else self.paths[module]

    def _attending(self) -> str | None:
        around = (m for m in reversed(self.modules) if not isinstance(m, torch.nn.Softmax))
        return next(filter(None, map(self.paths.get, around)), None)

    def _can_look(self) -> bool:
        """Not at a checkpoint's second pass, nor where reading a value is an error."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (is_capturing or internals.running_node() or internals.is_transformed())

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            with internals.unobserved():
                yield
        except Exception as error:  # whatever went wrong with observing, the step must go on
            self._error, self._is_done = self._error or error, True
