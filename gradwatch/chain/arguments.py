"""Checks on what users pass, each failing with the cause and the fix."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradwatch.chain.patterns import check_pattern

Multipliers = tuple[str, float] | Iterable[tuple[str, float]] | Mapping[str, float]


def number(value: Any, what: str, *, allow_infinite: bool = False) -> float:
    try:
        if isinstance(value, str | bytes | bool):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{what} must be a number, but got {value!r}.") from None
    if hasattr(value, "assign"):
        raise TypeError(
            f"{what} must be a plain number: later changes to a variable would go unnoticed. "
            "For a value that changes, use MapGradient with a function that reads the variable."
        )
    if math.isnan(result) or (math.isinf(result) and not allow_infinite):
        raise ValueError(f"{what} must be a finite number, but got {value!r}.")
    return result


def positive(value: Any, what: str) -> float:
    result = number(value, what)
    if result <= 0:
        raise ValueError(
            f"{what} must be positive, but got {value!r}. For no clipping, leave the processor out."
        )
    return result


def whole(value: Any, what: str, *, minimum: int = 1) -> int:
    try:
        is_round = isinstance(value, float) and value.is_integer()
        result = int(value) if is_round else operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, but got {value!r}.") from None
    if result < minimum:
        raise ValueError(f"{what} must be at least {minimum}, but got {value!r}.")
    return result


def one_of(value: Any, choices: tuple[str, ...], what: str) -> str:
    if value not in choices:
        raise ValueError(f"{what} must be {' or '.join(map(repr, choices))}, but got {value!r}.")
    return str(value)


def function(value: Any, what: str) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{what} must be a function, but got {value!r}.")
    result: Callable[..., Any] = value
    return result


def multiplier_table(value: Any, owner: str) -> tuple[tuple[str, float], ...]:
    """One `(regex, factor)`, a list of them or a dict, as a tuple of checked rows."""
    rows = list(value.items()) if isinstance(value, Mapping) else value
    rows = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str) else [rows]
    if len(rows) == 2 and not isinstance(rows[0], tuple | list):
        rows = [rows]
    if not all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
        raise TypeError(
            f"{owner} takes a (regex, factor) pair, a list of pairs or a dict, such as "
            f"[('backbone/.*', 0.1)], but got {value!r}."
        )
    return tuple(
        (check_pattern(pattern, owner), number(factor, f"{owner}'s factor for {pattern!r}"))
        for pattern, factor in rows
    )
