"""Says of a birth where it was: its place, layer, op, line and rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gradwatch.backends.torch.inspection.replay import faults
from gradwatch.backends.torch.inspection.replay.blame import Birth
from gradwatch.backends.torch.inspection.replay.ops import Op
from gradwatch.backends.torch.inspection.sites import located
from gradwatch.events.inspections import Origin, Where
from gradwatch.recording.faults import in_batch, in_weight


@dataclass(frozen=True)
class Verdict:
    birth: Birth
    # Whether it was found in the loss. If not, then in a gradient.
    is_in_loss: bool
    # The stage of the chain that made it, or "" for the step's own code after the backward pass.
    stage: str | None = None


def of_weight(layer: str | None, name: str, *, is_watched: bool) -> Origin:
    suspects = "any code that sets it. torch.empty leaves a weight with any bits"
    origin = in_weight(layer, name, suspects)
    advice = (
        "This optimizer does not train it. Look at its checkpoint, and at what does update "
        "it: a running mean, or another optimizer, which needs a watcher of its own."
    )
    return origin if is_watched else replace(origin, advice=advice)


def of_data(verdict: Verdict, *, is_input: bool) -> Origin:
    where: Where = "inputs" if is_input else "targets"
    birth = verdict.birth
    return in_batch(where, birth.rows, has_nan=birth.has_nan, reached_loss=verdict.is_in_loss)


def of_op(verdict: Verdict, in_model: Collection[Op]) -> Origin:
    """`in_model` has the ops that some module's output depends on."""
    birth = verdict.birth
    op, fault = birth.op.forward or birth.op, birth.fault
    assert fault is not None
    where: Where = "backward"
    if verdict.stage is not None:
        place = f"the chain's {verdict.stage}" if verdict.stage else "the step's work on gradients"
        where, fault = "chain", fault._replace(cause=f"{fault.cause}, in {place}")
    elif fault is faults.NO_TARGETS:
        where = "targets"
    elif verdict.is_in_loss and not birth.op.forward:
        is_forward = not op.is_in_loss and (op.layer or op in in_model or not in_model)
        where = "forward" if is_forward else "loss"
    elif not birth.op.forward:
        fault = faults.WORDING.guarded(fault)
    origin = Origin(where, op.layer, op.called, rows=birth.rows, **fault._asdict())
    return located(origin, birth.op.site or op.site)
