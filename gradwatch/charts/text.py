"""Names and numbers as they appear in charts. Names come from files, so they are never trusted."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence

# Plotly knows few named entities. It also gives `$` to MathJax, and `%{` to its templates.
_ENTITIES = {ord(character): f"&#{ord(character)};" for character in "<>&\"'$%"}
_UP_TO_LAST_SEPARATOR = re.compile(r".*[/._]")

STAT_NAMES = {
    "norm": "Gradient norm",
    "rms": "Gradient RMS",
    "mean_abs": "Mean absolute gradient",
    "max_abs": "Largest absolute gradient",
    "zero_fraction": "Share of zeros",
    "nan_count": "NaN elements",
    "inf_count": "Inf elements",
    "weight_norm": "Weight norm",
    "weight_mean_abs": "Mean absolute weight",
    "update_norm": "Update norm",
    "update_ratio": "Update-to-weight ratio",
}


def printable(text: str) -> str:
    """Control characters, such as a terminal's escapes, are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escape(text: str) -> str:
    """Text that stays text, in HTML and in Plotly."""
    return printable(text).translate(_ENTITIES)


def number(value: float) -> str:
    """Three significant digits, or `NaN` or `Inf`."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def labels(names: Sequence[str], width: int = 36) -> list[str]:
    """A distinct, escaped label of about `width` characters for each name.

    Long names first lose the start that they all share, and then their middle.
    """
    long = [name for name in names if len(name) > width]
    start = os.path.commonprefix(long) if len(long) > 1 else ""  # noqa: RUF071
    shared = _UP_TO_LAST_SEPARATOR.match(start)
    cut = shared.end() if shared else 0
    short = [f"…{name[cut:]}" if cut and len(name) > width else name for name in names]
    short = [printable(shorten(name, width)) for name in short]
    repeats = Counter(short)
    return [
        escape(label if repeats[label] == 1 else f"{label} [{index}]")
        for index, label in enumerate(short, 1)
    ]


def shorten(name: str, width: int) -> str:
    head = width // 2 - 1
    return name if len(name) <= width else f"{name[:head]}…{name[head + 1 - width :]}"
