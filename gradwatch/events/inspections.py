"""What probes and replays found, as the JSON documents of an event file.

They hold summaries of a batch, and never its values. A number that is not finite is None.
"""

from dataclasses import dataclass, field
from typing import Literal

Where = Literal[
    "inputs", "targets", "weights", "forward", "loss", "backward", "chain", "update", "unknown"
]


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an Inf was born. `cause`, `advice` and `source` are for people."""

    where: Where
    # The innermost layer's path, spelt as in variables' names.
    layer: str | None = None
    # For `backward`, the forward op whose derivative failed.
    op: str | None = None
    # The user's own code that is nearest the op.
    file: str | None = None
    line: int | None = None
    # The rows of the batch that hold it, from 0.
    rows: list[int] = field(default_factory=list)
    cause: str = ""
    advice: str = ""
    # The text of that line, if it lies within the training step.
    source: str | None = None
    # Whether values only grew too large, so that the op itself may be innocent.
    overflowed: bool = False


@dataclass(frozen=True)
class Replay:
    """The origin of the failure that began at `step`."""

    step: int
    origin: Origin
    # If it was born under another optimizer of the same model: that run's name, and the step there.
    other_run: str | None = None
    other_step: int | None = None


@dataclass(frozen=True)
class Cut:
    """The op at which the path from some variables to the loss has no derivative."""

    variables: tuple[str, ...]
    origin: Origin
    # Whether no variable had a gradient, so that the optimizer refused to train.
    is_total: bool = False
    step: int = 0


@dataclass(frozen=True)
class Values:
    """A summary of one tensor of a batch. A feature, or a class, is a place on its last axis."""

    shape: tuple[int, ...]
    dtype: str
    non_finite: int = 0
    # These are of the finite elements.
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: float | None = None
    is_whole: bool = False
    # How many different values, counted up to 1,000.
    distinct: int = 0
    # The least and the greatest sum along the last axis.
    least_sum: float | None = None
    greatest_sum: float | None = None
    # Among the features that vary: the least deviation, and the greatest RMS and its feature.
    least_std: float | None = None
    greatest_rms: float | None = None
    largest_feature: int | None = None


@dataclass(frozen=True)
class LayerOutput:
    """One layer's output on a probe. A unit is dead or saturated if it is so on every row."""

    layer: str
    kind: str
    activation: str | None
    finite: bool
    rms: float | None = None
    max_abs: float | None = None
    mean: float | None = None
    zero_fraction: float | None = None
    dead_fraction: float | None = None
    saturated_fraction: float | None = None
    # How much of the RMS differs from row to row: near 0 if all examples give the same output.
    variation: float | None = None
    shape: tuple[int, ...] = ()
    # The largest logit of a softmax inside it, as in attention.
    max_logit: float | None = None
    # Of its largest weight, if it has any of its own. `fan_in` is that weight's size for each unit.
    trainable: bool | None = None
    weight_mean: float | None = None
    weight_std: float | None = None
    fan_in: int | None = None


@dataclass(frozen=True)
class Head:
    """An output of the model, the loss that it goes into, and the targets."""

    layer: str | None
    # "linear" for none, and None if it cannot be told.
    activation: str | None
    # The framework's own loss in snake case, such as "binary_crossentropy", or else "custom".
    loss: str
    from_logits: bool | None
    outputs: Values
    targets: Values
    # The mean loss on this batch, and that of the best constant guess, for the usual losses.
    value: float | None = None
    constant_guess: float | None = None


@dataclass(frozen=True)
class Probe:
    """One batch's way through the model. The first is from before the first update."""

    step: int
    inputs: tuple[Values, ...] = ()
    # Empty if `heads` has them.
    targets: tuple[Values, ...] = ()
    # In the order in which they finished.
    layers: tuple[LayerOutput, ...] = ()
    heads: tuple[Head, ...] = ()
    # A subtraction of targets from outputs that pairs every row with every other.
    broadcast: Origin | None = None
    # Under a loss scaler: whether the step multiplies its loss by the scale.
    scales_loss: bool | None = None
    # The median over variables of the root of the optimizer's mean second moment.
    second_moment: float | None = None
    # Whether it is the first, and yet saw the weights only after their update.
    is_late: bool = False


Inspection = Replay | Cut | Probe
