"""Runs the calls of a failed step again, until the loss or a gradient fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.optim import Optimizer

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.backend import TorchBackend
from gradwatch.backends.torch.inspection.nests import arrays_in, loss_in
from gradwatch.backends.torch.inspection.replay import origins
from gradwatch.backends.torch.inspection.replay.births import Births
from gradwatch.backends.torch.inspection.replay.blame import Birth, is_finite
from gradwatch.backends.torch.inspection.replay.layouts import batch_axes
from gradwatch.backends.torch.inspection.replay.ops import Op, Tracer, ancestors
from gradwatch.backends.torch.inspection.replay.origins import Verdict
from gradwatch.backends.torch.inspection.rerun.calls import Call
from gradwatch.backends.torch.inspection.rerun.sandbox import undone
from gradwatch.backends.torch.inspection.rerun.undo import Refusal, Stop
from gradwatch.backends.torch.inspection.scene import Scene
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.chain.plan import make_plan
from gradwatch.chain.running import run_stage
from gradwatch.events.inspections import Origin
from gradwatch.recording.faults import empty_batch, unknown

_FINITE = unknown(
    "the step came out finite when it was replayed",
    "The failure depends on something that a replay does not repeat: code outside the wrapped "
    "step, state outside the model, or a compiled kernel's own rounding.",
)


@dataclass(frozen=True)
class Diagnosis:
    origin: Origin
    # The call in which it was born, or else the last.
    call: Call
    # One that was broken already.
    weight: torch.Tensor | None = None


class Replay:
    def __init__(self, scene: Scene, failed: TorchBackend | None, updates: int) -> None:
        """`failed` has the gradients that failed, unless only the loss did.

        `updates` is how many the step had made before, with any watched optimizer.
        """
        self._scene, self._failed, self._updates = scene, failed, updates
        self._weights = scene.weights
        self._births = births = Births(self._weights)
        self._tracer = births.tracer = Tracer(scene.paths, self._on_backward, self._on_output)
        self._outputs: list[Op] = []
        self._verdict: Verdict | None = None
        self._passes = 0

    def run(self, calls: Sequence[Call]) -> Diagnosis:
        call = calls[-1]
        try:
            with undone(
                self._scene.reach, self._births, self._tracer, self._on_update
            ) as stand_ins:
                names = self._failed.names if self._failed else {}
                self._parameters = {name: stand_ins.get(p, p) for name, p in names.items()}
                for call in calls:
                    self._repeat(call)
                self._judge_update()
        except Refusal as refusal:
            return Diagnosis(unknown(f"the step cannot be replayed: {refusal}"), call)
        except torch.OutOfMemoryError:
            return Diagnosis(unknown("the step cannot be replayed: it needs too much memory"), call)
        except Stop:
            pass
        found = self._diagnosis(call)
        if len(calls) == 1 or not self._verdict or found.origin.where in ("weights", "chain"):
            return found
        place = f"That batch is number {calls.index(call) + 1} of those that the step accumulates."
        return replace(found, origin=replace(found.origin, advice=f"{found.origin.advice} {place}"))

    def _repeat(self, call: Call) -> None:
        if not call.is_intact:
            raise Refusal("its batch was changed in place")
        passes, self._outputs = self._passes, []
        loss = loss_in(call.repeat(self._births, self._births.begin))
        if loss is not None and loss.requires_grad and self._passes == passes:
            loss.backward()  # the trainer does so, after the call
        elif loss is not None:
            self._judge([loss], is_in_loss=True)

    def _on_output(self, output: torch.Tensor) -> None:
        self._outputs.append(self._births.op_of(output))

    def _on_backward(self, losses: list[torch.Tensor], run: Callable[[], None]) -> None:
        self._judge(losses, is_in_loss=True)
        run()
        self._passes += 1
        self._judge(self._gradients(), is_in_loss=False)

    def _on_update(self, optimizer: Optimizer) -> None:
        """Lightning wraps an optimizer in another, which shares its groups."""
        if self._failed is None or not any(p in self._scene.names for p in _first_of(optimizer)):
            return
        self._updates -= 1
        if self._updates < 0:
            self._judge_update()
            raise Stop

    def _judge_update(self) -> None:
        """The backward passes were finite, if there were any."""
        if self._failed is None:
            return
        self._judge(self._gradients(), is_in_loss=False, stage="" if self._passes else None)
        chain, trained = self._failed.chain, self._parameters
        with torch.no_grad():
            grads = Gradients.measure(trained, {name: p.grad for name, p in trained.items()})
            for processor, stage in zip(chain, make_plan(chain, list(trained)), strict=True):
                grads = run_stage(processor, stage, grads)
                self._judge(list(grads.present.values()), is_in_loss=False, stage=stage.processor)

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self._parameters.values() if p.grad is not None]

    def _judge(
        self, tensors: list[torch.Tensor], *, is_in_loss: bool, stage: str | None = None
    ) -> None:
        with internals.unobserved():
            births = list(filter(None, map(self._births.birth_of, tensors)))
        if births:
            first = min(births, key=lambda birth: birth.op.order)
            self._verdict = Verdict(first, is_in_loss, stage)
            raise Stop

    def _diagnosis(self, call: Call) -> Diagnosis:
        arrays = arrays_in(call.batch)
        if any(array.ndim for array in arrays) and not batch_axes(arrays)[0]:
            return Diagnosis(empty_batch(), call)
        if (verdict := self._verdict) is None:
            return Diagnosis(_FINITE, call)
        birth, in_model = verdict.birth, ancestors(self._outputs)
        if birth.source is None:
            return Diagnosis(origins.of_op(verdict, in_model), call, self._broken_elsewhere())
        if (weight := self._births.weight_of(birth.source)) is not None:
            is_watched = weight in self._scene.names
            return Diagnosis(
                origins.of_weight(*self._weights[weight], is_watched=is_watched), call, weight
            )
        origin = origins.of_data(verdict, is_input=self._is_input(birth, in_model))
        return Diagnosis(origin, call, self._broken_elsewhere())

    def _is_input(self, birth: Birth, in_model: set[Op]) -> bool:
        """With no module to go by, the first tensor is."""
        return birth.op in in_model if in_model else birth.op not in self._births.batch[1:]

    def _broken_elsewhere(self) -> torch.Tensor | None:
        """Another model of the same loop may have failed first."""
        others = (p for p in self._scene.reach.parameters if p not in self._scene.names)
        with internals.unobserved():
            return next((p for p in others if not is_finite(p.detach())), None)


def _first_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"][:1]]
