"""A replay's limits, and the words for what it finds. Each backend decides which words fit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradwatch.chain.problems import figure
from gradwatch.events.inspections import Origin, Where

# The time for one pass, the size of the failed tensors that it holds, and the rows that it lists.
SECONDS, MOST_BYTES, MOST_ROWS = 60.0, 4 << 30, 1000
# What a repaired input holds in place of NaN and Inf: it is inside the domain of nearly every op.
HARMLESS = 0.5

DOMAINS = {"acos": "-1 to 1", "asin": "-1 to 1", "atanh": "-1 to 1", "acosh": "1 upward"}
# Ops whose derivative can fail where their value does not, the likeliest first, and at what.
STEEP = {
    "sqrt": "the square root of 0",
    "pow": "a fractional power of 0",
    "cbrt": "the cube root of 0",
    **{op: f"{op} at the end of its domain" for op in DOMAINS},
    "atan2": "atan2 at (0, 0)",
    "rsqrt": "1 / sqrt near 0",
    "log": "log near 0",
    "div": "a division by nearly 0",
}
_OF_INF = {"mul": "0 times Inf", "sub": "Inf minus Inf", "add": "Inf minus Inf"}


class Fault(NamedTuple):
    cause: str
    advice: str
    overflowed: bool = False


@dataclass(frozen=True)
class Wording:
    """The faults of ops, with advice in one framework's code. Ops are named as in JAX."""

    # What comes before a function's name, and `x` held above the number in the braces.
    prefix: str
    at_least: str
    # What works from logits, what stands in for `exp`, and a finite mask.
    from_logits: str
    instead_of_exp: str
    finite_mask: str
    # Whole sentences: on denominators, and on the roots that norms take.
    safe_division: str
    of_norms: str

    def log(self, has_nan: bool) -> Fault:
        return Fault(
            f"log of {'a negative number' if has_nan else '0'}",
            f"{self._above_zero('log', '1e-7')} For probabilities, work from the logits: "
            f"{self.from_logits}.",
        )

    def root(self, has_nan: bool) -> Fault:
        return Fault(
            "square root of a negative number" if has_nan else "1 over the square root of 0",
            f"{self._above_zero('sqrt', '1e-8')} Rounding can take a variance or a squared "
            "distance just below 0.",
        )

    def division(self, has_nan: bool) -> Fault:
        return Fault(
            "0 divided by 0" if has_nan else "division by 0",
            f"{self.safe_division} A count, a sum or a norm over nothing is 0, and so is 1e-8 in "
            "float16.",
        )

    def power(self, has_nan: bool) -> Fault:
        return Fault(
            "a fractional power of a negative number" if has_nan else "a negative power of 0",
            f"Keep the base above 0, as in {self.at_least.format('1e-8')} ** p.",
        )

    def outside_domain(self, op: str) -> Fault:
        return Fault(
            f"{op} of a number outside its domain",
            f"Clip its argument to just inside {DOMAINS[op]}: rounding can take it outside.",
        )

    def exponential(self, op: str, dtype: str) -> Fault:
        return Fault(
            f"{op} overflowed {dtype}",
            f"Bound its argument, or use {self.instead_of_exp}, which do not overflow.",
        )

    def masked_row(self) -> Fault:
        return Fault(
            "softmax of a row that is -Inf throughout",
            f"That row is wholly masked. Mask with {self.finite_mask}, or leave out examples that "
            "are all padding.",
        )

    def meant_inf(self, op: str, shown: str) -> Fault:
        """The op made a NaN of an Inf that is there on purpose. Users know it as `shown`."""
        return Fault(
            _OF_INF.get(op, f"{shown} of Inf"),
            "A mask or a constant here is infinite, perhaps only in float16. Mask with "
            f"{self.finite_mask}.",
        )

    def derivative(self, op: str) -> Fault:
        """Of one of `STEEP`, whose value was finite."""
        advice = {
            "sqrt": f"Add a small number inside the root: {self.prefix}sqrt(x + 1e-8). "
            f"{self.of_norms}",
            "pow": self.power(has_nan=False).advice,
            "cbrt": "Keep its argument away from 0.",
            **{name: f"Clip its argument to 1e-6 inside {span}." for name, span in DOMAINS.items()},
            "atan2": "Move such points off the origin with a small number.",
            "rsqrt": "Raise the epsilon inside the root.",
            "log": self._above_zero("log", "1e-7"),
            "div": "Raise the denominator's epsilon.",
        }
        return Fault(f"the derivative of {STEEP[op]}", advice[op])

    def guarded(self, fault: Fault) -> Fault:
        """For a value that failed and was left out of the loss."""
        where = f"{self.prefix}where"
        return Fault(
            f"the gradient went through {fault.cause} that the loss leaves out",
            "A where or a mask after an op guards its value, but not its gradient. Guard its input "
            f"too, as in {where}(ok, f({where}(ok, x, 1.0)), 0.0).",
        )

    def _above_zero(self, function: str, least: str) -> str:
        call = f"{self.prefix}{function}({self.at_least.format(least)})"
        return f"Keep its argument above 0, as in {call}."


def overflow(subject: str, has_nan: bool, largest: float, dtype: str, dtype_max: float) -> Fault:
    """Of any other op, whose inputs were as large as `largest`."""
    if has_nan and largest < dtype_max**0.25:
        return Fault(f"{subject} gave NaN", "Look at what it does with that step's values.")
    advice = "Values grew without bound. Look at the learning rate and the scale of the data."
    if dtype == "float16":
        advice = (
            "float16 ends at 65,504. Scale the values down, compute this part in float32, or train "
            "in bfloat16."
        )
    given = f" on values of up to {figure(largest, 2)}" if math.isfinite(largest) else ""
    return Fault(f"{subject} overflowed {dtype}{given}", advice, True)


def unknown(reason: str, advice: str = "") -> Origin:
    return Origin("unknown", cause=reason, advice=advice)


def empty_batch() -> Origin:
    advice = "The data's length is probably rounded up, or one too large. Skip that batch."
    return Origin("inputs", cause="the batch is empty", advice=advice)


def in_batch(where: Where, rows: list[int], *, has_nan: bool, reached_loss: bool) -> Origin:
    advice = f"Find those {where} in the data, and drop them or fill them in."
    if not reached_loss:
        advice += (
            " The loss was finite because a where or a mask hides them, but after an op that "
            "guards only its value, and not its gradient. Replace them before the first op."
        )
    cause = f"{'NaN' if has_nan else 'Inf'} in the {where}"
    return Origin(where, rows=rows, cause=cause, advice=advice)


def in_weight(layer: str | None, name: str, suspects: str) -> Origin:
    """`suspects` is what may have set the weight, besides its initialiser and the checkpoint."""
    advice = (
        f"No gradient failed before. Look at the initialiser or the checkpoint, and at {suspects}."
    )
    return Origin("weights", layer or None, cause=f"{name} already held NaN or Inf", advice=advice)
