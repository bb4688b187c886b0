"""The processors. Each checks its arguments, and says in `_act` what it does to the gradients.

A class here, with its name in `__all__`, is all that a new one needs.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from gradwatch.chain import arguments
from gradwatch.chain.arguments import Multipliers
from gradwatch.chain.arrays import Array, Gradients, Math
from gradwatch.chain.patterns import check_pattern, select

if TYPE_CHECKING:
    from gradwatch.chain.plan import Stage

__all__ = [
    "AverageNormClip",
    "CheckGradient",
    "FilterGradientVariables",
    "FilterNoneGrad",
    "GlobalNormClip",
    "GradientProcessor",
    "MapGradient",
    "NormClip",
    "PrintGradient",
    "ScaleGradient",
    "ScaleUpdate",
    "SkipSpikes",
    "SummaryGradient",
    "ValueClip",
    "WeightDecay",
]

GradsAndVars = list[tuple[Array, Array]]


class GradientProcessor:
    """The base of all processors. For one of your own, override `_process`."""

    # The package's facade fills this in, so that declaring a chain needs no TensorFlow.
    _run_alone: ClassVar[Callable[["GradientProcessor", GradsAndVars], GradsAndVars]]

    # For a clip: the attributes that hold its threshold.
    _limits: ClassVar[tuple[str, ...]] = ()

    def process(self, grads_and_vars: Iterable[tuple[Array, Array]]) -> GradsAndVars:
        """Apply this processor to `(gradient, variable)` pairs, with no optimizer."""
        return GradientProcessor._run_alone(self, list(grads_and_vars))

    def _process(self, grads_and_vars: GradsAndVars) -> GradsAndVars:
        """Return the new pairs. A variable that is left out is dropped from the update."""
        raise NotImplementedError(
            f"{type(self).__name__} must define _process(self, grads_and_vars), "
            "and return the new list of (gradient, variable) pairs."
        )

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        """What the plan drops is gone already. Taps and checks leave the rest as it is."""
        return gradients

    def __repr__(self) -> str:
        public = (f"{k}={v!r}" for k, v in attributes(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(public)})"


def attributes(processor: GradientProcessor) -> dict[str, Any]:
    """`vars`, with the fields of a dataclass that keeps them in slots."""
    fields = getattr(processor, "__dataclass_fields__", ())
    return {n: getattr(processor, n) for n in fields if hasattr(processor, n)} | vars(processor)


class ScaleGradient(GradientProcessor):
    """Multiply gradients by the factor of the first row that matches. 0 drops the variable."""

    def __init__(self, multipliers: Multipliers, verbose: bool = True) -> None:
        self.multipliers = arguments.multiplier_table(multipliers, "ScaleGradient")
        self.verbose = verbose

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        return gradients.scaled(stage.factors)


class ScaleUpdate(GradientProcessor):
    """Multiply the step that the optimizer takes: a learning rate multiplier, even under Adam."""

    def __init__(self, multipliers: Multipliers) -> None:
        self.multipliers = arguments.multiplier_table(multipliers, "ScaleUpdate")


class GlobalNormClip(GradientProcessor):
    """Rescale the matches when the norm over `norm_over` (by default, over them) is too large."""

    _limits = ("global_norm",)
    # For a subclass with an `__init__` of its own, such as a dataclass.
    norm_over: str | None = None

    def __init__(self, global_norm: float, regex: str = ".*", norm_over: str | None = None) -> None:
        self.global_norm = arguments.positive(global_norm, "GlobalNormClip's global_norm")
        self.regex = check_pattern(regex, "GlobalNormClip")
        self.norm_over = None if norm_over is None else check_pattern(norm_over, "GlobalNormClip")

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        over = (
            stage.hits if self.norm_over is None else select(self.norm_over, [*gradients.present])
        )
        return gradients.jointly_within(self.global_norm, stage.hits, over)


class NormClip(GradientProcessor):
    """Bound each matching gradient's L2 norm."""

    _limits = ("norm",)

    def __init__(self, norm: float, regex: str = ".*") -> None:
        self.norm = arguments.positive(norm, "NormClip's norm")
        self.regex = check_pattern(regex, "NormClip")

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        return gradients.each_within(dict.fromkeys(stage.hits, self.norm))


class AverageNormClip(GradientProcessor):
    """Bound each matching gradient's L2 norm divided by its number of elements."""

    _limits = ("norm",)

    def __init__(self, norm: float, regex: str = ".*") -> None:
        self.norm = arguments.positive(norm, "AverageNormClip's norm")
        self.regex = check_pattern(regex, "AverageNormClip")

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        hits = set(stage.hits).intersection(gradients.present)
        return gradients.each_within({name: self.norm * gradients.size(name) for name in hits})


class ValueClip(GradientProcessor):
    """Bound each element of the matching gradients."""

    _limits = ("low", "high")

    def __init__(self, low: float, high: float, regex: str = ".*") -> None:
        self.low = arguments.number(low, "ValueClip's low", allow_infinite=True)
        self.high = arguments.number(high, "ValueClip's high", allow_infinite=True)
        if self.low > self.high:
            raise ValueError(f"ValueClip's low ({low}) is above its high ({high}): swap them.")
        self.regex = check_pattern(regex, "ValueClip")

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        def clip(xp: Math, gradient: Array, weight: Array) -> Array:
            # Whether minimum and maximum keep a NaN depends on the device.
            return xp.where(xp.isnan(gradient), gradient, xp.clip(gradient, self.low, self.high))

        return gradients.mapped(stage.hits, clip, dense=not self.low <= 0 <= self.high)


class MapGradient(GradientProcessor):
    """Replace each match by `func(grad)` or `func(grad, var)`. `None` drops the variable."""

    def __init__(
        self, func: Callable[..., Array], regex: str = ".*", name: str | None = None
    ) -> None:
        self.func = arguments.function(func, "MapGradient's func")
        self.regex = check_pattern(regex, "MapGradient")
        self.name = name


class FilterGradientVariables(GradientProcessor):
    """Keep the matches, and drop every other variable from the update."""

    def __init__(self, regex: str, verbose: bool = True) -> None:
        self.regex = check_pattern(regex, "FilterGradientVariables")
        self.verbose = verbose


class FilterNoneGrad(GradientProcessor):
    """Drop the variables whose gradient is `None`."""

    def __init__(self, verbose: bool = True) -> None:
        self.verbose = verbose

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        return gradients.without(set(stage.hits).difference(gradients.present))


class WeightDecay(GradientProcessor):
    """Add `rate * weight` to the matching gradients, as an L2 term in the loss would."""

    def __init__(self, rate: float, regex: str = ".*") -> None:
        self.rate = arguments.number(rate, "WeightDecay's rate")
        if self.rate < 0:
            raise ValueError(f"WeightDecay's rate must not be negative, but got {rate!r}.")
        self.regex = check_pattern(regex, "WeightDecay")

    def _act(self, gradients: Gradients, stage: "Stage") -> Gradients:
        hits = stage.hits if self.rate else ()
        return gradients.mapped(hits, lambda xp, g, weight: g + self.rate * weight, dense=True)


class CheckGradient(GradientProcessor):
    """Keep a non-finite gradient out of the weights and the optimizer's state.

    `"raise"` holds that update and all later ones until `NonFiniteGradientError` is raised.
    `"skip"` drops that update, and raises after `max_consecutive` in a row.
    """

    def __init__(self, action: str = "raise", *, max_consecutive: int = 20) -> None:
        self.action = arguments.one_of(action, ("raise", "skip"), "CheckGradient's action")
        self.max_consecutive = arguments.whole(max_consecutive, "CheckGradient's max_consecutive")


class SkipSpikes(GradientProcessor):
    """Skip an update whose global norm is over `factor` times that of the last `window` steps.

    After `max_consecutive` skips in a row, the new level is accepted. Put it before any clip.
    """

    def __init__(self, factor: float = 10.0, window: int = 100, max_consecutive: int = 10) -> None:
        self.factor = arguments.number(factor, "SkipSpikes's factor")
        if self.factor <= 1:
            raise ValueError(
                f"SkipSpikes's factor must be above 1, but got {factor!r}. It is how many times "
                "the usual norm a spike is, such as 10."
            )
        self.window = arguments.whole(window, "SkipSpikes's window")
        self.max_consecutive = arguments.whole(max_consecutive, "SkipSpikes's max_consecutive")


class SummaryGradient(GradientProcessor):
    """A tap at this place in the chain. Every `every` steps it also writes TensorBoard's tags."""

    def __init__(
        self,
        regex: str = ".*",
        collections: object = None,  # tensorpack's, and of no effect
        *,
        name: str | None = None,
        every: int = 100,
    ) -> None:
        self.regex = check_pattern(regex, "SummaryGradient")
        if name is not None and (not isinstance(name, str) or name in ("", "raw", "applied")):
            raise ValueError(
                f"SummaryGradient cannot be named {name!r}: 'raw' and 'applied' are always "
                "recorded. Choose other text, such as 'after_clip'."
            )
        self.name = name
        self.every = arguments.whole(every, "SummaryGradient's every")


class PrintGradient(GradientProcessor):
    """Print each step's norm and RMS of the matching gradients, from the host."""

    def __init__(self, regex: str = ".*") -> None:
        self.regex = check_pattern(regex, "PrintGradient")


def check_processors(processors: Any) -> tuple[GradientProcessor, ...]:
    """A list of processors, or a lone one, as a tuple."""
    many = isinstance(processors, Iterable) and not isinstance(processors, str)
    chain = tuple(processors) if many else (processors,)
    for item in chain:
        if isinstance(item, type) and issubclass(item, GradientProcessor):
            raise TypeError(f"{item.__name__} is a class: write {item.__name__}(...) in the chain.")
        if not isinstance(item, GradientProcessor):
            fix = " Wrap a function in MapGradient(func)." if callable(item) else ""
            raise TypeError(
                f"A chain is a list of processors such as GlobalNormClip(5), not {item!r}.{fix}"
            )
    return chain
