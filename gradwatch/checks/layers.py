"""What the names of variables say about the model."""

import re
from collections.abc import Iterable

from gradwatch.checks.wording import layer_of
from gradwatch.runs.outline import Variable

_BIAS = re.compile(r"(^|[/._])(b|bias(es)?|beta|offset)(_\w+)?(#\d+)?$")


def layers(names: Iterable[str]) -> dict[str, list[int]]:
    """The columns of each layer, from the input side to the output side."""
    found: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        found.setdefault(layer_of(name), []).append(column)
    return found


def output_first(names: Iterable[str]) -> list[str]:
    """The layers in reverse, as the backward pass meets them. Each keeps its own order."""
    forward = list(names)
    return [forward[column] for own in reversed(layers(forward).values()) for column in own]


def is_bias(variable: Variable) -> bool:
    """This goes by the name, since a shape cannot tell a bias from a gain."""
    return bool(_BIAS.search(variable.name)) and len(variable.shape or ()) <= 2
