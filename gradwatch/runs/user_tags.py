"""A user's own tag patterns, as conventions."""

import re
from collections.abc import Iterable, Iterator, Mapping

from gradwatch.chain.problems import listing
from gradwatch.runs.conventions import GLOBAL_NORM, HISTOGRAM, MAX, MEAN, MIN, STD, Convention
from gradwatch.runs.matching import compile_pattern
from gradwatch.runs.outline import APPLIED, DETAIL_STATS, NORM_STATS

Pattern = str | re.Pattern[str]
TagPatterns = Pattern | Iterable[Pattern] | Mapping[str, str]

LOSS, LEARNING_RATE = "loss", "learning_rate"
_OF_THE_MODEL = (GLOBAL_NORM, "applied_norm", LOSS, LEARNING_RATE)
_OF_A_VARIABLE = (*NORM_STATS, HISTOGRAM, MEAN, STD, MIN, MAX, *DETAIL_STATS)
_PLACEHOLDER = re.compile(r"(?<!\?P)(?<!\(\?)<(?:var|variable|name)>|\{(?:var|variable|name)\}")
_NAMED_GROUP = re.compile(r"\(\?P?<(?:var|variable|name)>")


def user_conventions(tags: TagPatterns | None) -> tuple[Convention, ...]:
    """`tags` is a pattern, several, or a mapping from each pattern to what its tags hold.

    A pattern is a template with `<var>`, or a regular expression with a group for the variable.
    It may end in `=rms` or the like, which is how a command line or a text box gives a mapping.
    """
    if tags is None:
        return ()
    if isinstance(tags, Mapping):
        return tuple(row for text, holds in tags.items() for row in _rows(_text(text), holds))
    several = isinstance(tags, Iterable) and not isinstance(tags, str | bytes)
    texts = [_text(pattern) for pattern in (tags if several else [tags])]  # type: ignore[union-attr]
    return tuple(row for text in texts for row in _rows(*_split(text)))


def _text(pattern: object) -> str:
    text = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
    if not isinstance(text, str):
        raise TypeError(f"tags needs patterns such as 'my_norms/<var>', but got {pattern!r}.")
    return text


def _split(text: str) -> tuple[str, str | None]:
    pattern, _, holds = text.rpartition("=")
    return (pattern, holds) if pattern and holds in _OF_THE_MODEL + _OF_A_VARIABLE else (text, None)


def _rows(text: str, holds: str | None) -> Iterator[Convention]:
    if holds is not None and holds not in _OF_THE_MODEL + _OF_A_VARIABLE:
        known = listing(_OF_A_VARIABLE + _OF_THE_MODEL, 30)
        raise ValueError(f"The tags {text!r} cannot hold {holds!r}. Choose from {known}.")
    pattern = _regular_expression(text)
    has_variable = compile_pattern(pattern).groups > 0
    if holds in _OF_A_VARIABLE and not has_variable:
        raise ValueError(
            f"The tag pattern {text!r} does not say where the variable's name is. "
            "Put <var> there, as in 'my_norms/<var>'."
        )
    if holds == "applied_norm":
        yield Convention(pattern, GLOBAL_NORM, APPLIED)
    elif holds:
        yield Convention(pattern, holds)
    elif has_variable:
        yield from (Convention(pattern, "norm"), Convention(pattern, HISTOGRAM))
    else:
        yield Convention(pattern, GLOBAL_NORM)


def _regular_expression(text: str) -> str:
    """In a template, the text around `<var>` may be literal or a regular expression."""
    if not _PLACEHOLDER.search(text):
        return _NAMED_GROUP.sub("(?P<var>", text, count=1)
    return "(?P<var>.+)".join(map(_either_way, _PLACEHOLDER.split(text, maxsplit=1)))


def _either_way(part: str) -> str:
    try:
        compile_pattern(f"(?:{part})")
    except ValueError:
        return re.escape(part)
    return f"(?:{re.escape(part)}|{part})" if re.escape(part) != part else part
