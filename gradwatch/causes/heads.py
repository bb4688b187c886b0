"""Whether a head, its loss and its targets fit together.

Each loss asks something of both its arguments, and each activation has a range.
"""

import math
from collections.abc import Iterator

from gradwatch.causes.mistake import Mistake
from gradwatch.chain.dialects import Dialect
from gradwatch.chain.problems import figure
from gradwatch.events.inspections import Head, LayerOutput, Probe, Values

_SQUASHING = ("softmax", "sigmoid", "hard_sigmoid")
_RANGES = {
    **dict.fromkeys(_SQUASHING, (0, 1)),
    **dict.fromkeys(("tanh", "softsign", "hard_tanh"), (-1, 1)),
    **dict.fromkeys(("relu", "softplus", "exponential"), (0, math.inf)),
    "relu6": (0, 6),
    "elu": (-1, math.inf),
    "log_softmax": (-math.inf, 0),
}
_DISTANCES = ("mean_squared_error", "mean_absolute_error", "huber", "log_cosh")
_OVERLAPS = ("dice", "tversky", "kl_divergence")
# Noisy labels, and images after resizing, go a little beyond their range.
_SLACK = 0.25
# What is wrong, what to do, and whether that is proven.
_Faults = Iterator[tuple[str, str, bool]]


def mismatch(head: Head, probe: Probe, dialect: Dialect) -> Mistake | None:
    if head.outputs.low is None or head.targets.low is None:
        return None
    fit = _Fit(head, _feeding(head, probe), dialect)
    faults = [*fit.one_unit(), *fit.shapes(), *fit.labels(), *fit.probabilities(), *fit.reach()]
    if not faults:
        return None
    message, advice, is_proven = min(faults, key=lambda fault: not fault[2])
    return Mistake("loss_mismatch", [head.layer] if head.layer else [], message, advice, is_proven)


def _feeding(head: Head, probe: Probe) -> LayerOutput | None:
    """For a head with no weights, the activation that it gets straight from the last that has."""
    layers = [layer for layer in probe.layers if layer.shape == head.outputs.shape]
    names = [layer.layer for layer in layers]
    if head.layer not in names or layers[place := names.index(head.layer)].trainable is not None:
        return None
    nearest = (f for f in reversed(layers[:place]) if f.activation or f.trainable is not None)
    return next(nearest, None)


class _Fit:
    def __init__(self, head: Head, feeding: LayerOutput | None, dialect: Dialect) -> None:
        takes_logits = head.from_logits and head.activation != "log_softmax"
        names = dialect.logit_losses if takes_logits else dialect.losses
        self.dialect, self.loss = dialect, names.get(head.loss, head.loss)
        self.head, self.feeding, self.activation = head, feeding, head.activation
        self.outputs, self.targets = head.outputs, head.targets
        self.low, self.high = head.targets.low or 0.0, head.targets.high or 0.0
        self.units = head.outputs.shape[-1] if len(head.outputs.shape) > 1 else 1
        self.name = repr(head.layer) if head.layer else "the head"
        self.is_entropy = head.loss.endswith("crossentropy")
        self.is_sparse = head.loss.startswith("sparse")
        self.is_binary = head.loss.startswith("binary")
        # Whether the loss takes the classes to exclude each other.
        self.picks_one = self.is_entropy and not self.is_binary

    def one_unit(self) -> _Faults:
        if self.units > 1:
            return
        advice = (
            f"For two classes, use one unit with {self.dialect.binary_head}. For more, give "
            "each class a unit. For a number, use no activation."
        )
        if self.activation == "softmax" and self.outputs.distinct == 1:
            yield f"Softmax over the one unit of {self.name} is always 1.", advice, True
        elif self.picks_one and len(self.outputs.shape) > 1:
            yield f"With the one unit of {self.name}, {self.loss} is always 0.", advice, True

    def shapes(self) -> _Faults:
        mine, theirs = self.outputs.shape, self.targets.shape
        compares = self.head.loss != "custom" and not self.is_sparse and self.targets.distinct > 1
        if compares and math.prod(mine) != math.prod(theirs):
            cure = "Give both the same shape."
            if len(mine) > max(2, len(theirs)):
                cure = f"Flatten or pool before the head, or {self.dialect.last_output}."
            yield (
                f"The outputs of {self.name} have the shape {mine} and the targets {theirs}, so "
                "the loss broadcasts one over the other.",
                cure,
                True,
            )

    def labels(self) -> _Faults:
        span = f"the targets go from {figure(self.low)} to {figure(self.high)}"
        needs_shares = self.is_entropy or self.head.loss in _OVERLAPS
        if self.is_sparse:
            if not self.targets.is_whole or self.low < 0 or self.high >= self.units:
                yield (
                    f"{self.loss} needs whole labels from 0 to {self.units - 1}, but {span}"
                    f"{'' if self.targets.is_whole else ' and are not whole'}.",
                    f"Number the classes from 0, and give {self.name} a unit for each. For "
                    f"padding, {self.dialect.skip_padding}.",
                    True,
                )
        elif needs_shares and (self.low < -_SLACK or self.high > 1 + _SLACK):
            yield (
                f"{self.loss} needs targets from 0 to 1, but {span}.",
                self._into_range(),
                True,
            )
        elif self._has_several_labels() and (self.activation == "softmax" or self.picks_one):
            culprit = self.loss if self.picks_one else f"The softmax of {self.name}"
            yield (
                f"{culprit} makes the classes exclude each other, but a row of the targets sums "
                f"to {figure(self.targets.greatest_sum or 0)}.",
                f"For several labels on one example, use {self.dialect.binary_head}.",
                True,
            )

    def _has_several_labels(self) -> bool:
        alike = self.targets.shape[-1:] == self.outputs.shape[-1:] and self.units > 1
        known = self.head.loss != "custom" and self.high <= 1
        return alike and known and (self.targets.greatest_sum or 0) > 1 + _SLACK

    def _into_range(self) -> str:
        mse = self.dialect.squared_error
        if (self.low, self.high) == (-1, 1):
            return "Map the targets to 0 and 1, with (y + 1) / 2."
        if self.low >= 0 and 100 < self.high <= 255 and self.targets.is_whole:
            return "Divide the targets by 255."
        if self.targets.is_whole and self.targets.distinct == 2:
            return "Number the two classes 0 and 1."
        if self.targets.is_whole and self.low >= 0:
            return (
                "If they are class numbers, give each class a unit, and use "
                f"{self.dialect.label_loss}. If they are amounts, use {mse}."
            )
        return f"Scale the targets to that range, or use {mse} with no activation."

    def probabilities(self) -> _Faults:
        """A cross-entropy takes either logits or probabilities, and must be told which."""
        if not self.is_entropy:
            return
        activation, wanted = self.activation, "sigmoid" if self.is_binary else "softmax"
        before = self.feeding.activation if self.feeding else None
        dialect = self.dialect
        if self.head.from_logits and activation in _RANGES and activation != "log_softmax":
            has_other_cure = activation == wanted and dialect.take_probabilities
            other = f", or {dialect.take_probabilities}" if has_other_cure else ""
            yield (
                f"The loss takes logits, but {self.name} ends in {activation}.",
                f"Remove that activation{other}.",
                activation in _SQUASHING or self.is_binary,
            )
        elif self.head.from_logits is False and self._is_no_probability():
            head = dialect.binary_head if self.is_binary else dialect.class_head
            logs = self.loss == "NLLLoss"
            yield (
                f"The loss takes {'log-' * logs}probabilities, but {self.name} has no "
                f"{'log_' * logs}{wanted}: its outputs go from {_span(self.outputs)}.",
                f"End in {wanted}, or use no activation and {dialect.take_logits}."
                if dialect.take_logits
                else f"Use {head}.",
                True,
            )
        elif self.feeding and before in _RANGES and activation in _SQUASHING:
            yield (
                f"{self.feeding.layer!r} ends in {before}, and {self.name} applies {activation} "
                "to that, so the model can never be sure of a class.",
                f"Remove the activation of {self.feeding.layer!r}.",
                before in _SQUASHING or self.is_binary,
            )
        elif activation in _SQUASHING and activation != wanted and self.units > 2:
            yield (
                f"{self.name} ends in {activation}, but {self.loss} goes with {wanted}.",
                f"Use {dialect.class_head} if the classes exclude each other, and "
                f"{dialect.binary_head} if they do not.",
                False,
            )

    def _is_no_probability(self) -> bool:
        outside = (self.outputs.low or 0) < -1e-3 or (self.outputs.high or 0) > 1 + 1e-2
        return outside or self.activation in ("linear", "relu", "tanh")

    def reach(self) -> _Faults:
        """A distance shrinks to 0 only if the activation can give the targets."""
        is_distance = self.head.loss in _DISTANCES
        if self.activation not in _RANGES or not (is_distance or self.head.loss == "custom"):
            return
        least, most = _RANGES[self.activation]
        slack = _SLACK * (most - least if math.isfinite(most - least) else self.high - self.low) / 2
        # A loss of the user's own may read its targets as class numbers, or as anything else.
        alike = math.prod(self.outputs.shape) == math.prod(self.targets.shape)
        if alike and (self.low < least - slack or self.high > most + slack):
            bound = f"below {least:g}" if self.low < least - slack else f"above {most:g}"
            yield (
                f"{self.name} ends in {self.activation}, which cannot go {bound}, but the targets "
                f"go from {_span(self.targets)}.",
                "Remove that activation, or scale the targets into its range.",
                is_distance,
            )


def _span(values: Values) -> str:
    return f"{figure(values.low or 0)} to {figure(values.high or 0)}"
