"""Whether two chains are the same, as when a notebook cell runs twice."""

import functools
from collections.abc import Sequence
from types import CodeType, FunctionType, MethodType

from gradwatch.chain.processors import GradientProcessor, attributes


def same_chain(one: Sequence[GradientProcessor], other: Sequence[GradientProcessor]) -> bool:
    return _same(tuple(one), tuple(other), depth=16)


def _same(a: object, b: object, depth: int) -> bool:
    """Objects that cannot be compared count as different, and so do structures that loop."""
    if a is b:
        return True
    if not depth or type(a).__qualname__ != type(b).__qualname__:
        return False
    parts, other_parts = _parts(a), _parts(b)
    if parts is None or other_parts is None:
        return isinstance(a, str | bytes | int | float | frozenset) and a == b
    return len(parts) == len(other_parts) and all(
        _same(x, y, depth - 1) for x, y in zip(parts, other_parts, strict=True)
    )


def _parts(value: object) -> Sequence[object] | None:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, GradientProcessor):
        return [part for item in attributes(value).items() for part in item]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # it closes over a name that has no value yet
            return None
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells]
    return None
