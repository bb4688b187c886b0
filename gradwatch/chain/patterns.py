"""Patterns select variables by name, and a pattern that selects none gets a likely fix."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from gradwatch.chain.problems import listing

# For each framework's own word, those of the others.
_WORDS = {
    "Keras": {"kernel": "W|w|weights?", "bias": "b|biases"},
    "Flax": {"kernel": "W|w|weights?", "bias": "b|biases|beta", "scale": "gamma"},
    "PyTorch": {"weight": "kernel|W|w|weights|gamma|scale|embeddings?", "bias": "b|biases|beta"},
}
# The dot of a dotted name. Unlike a backslash, it reads the same in Python and in the dashboard.
_DOT = "[.]"
_NO_GLOBS = "Patterns are regular expressions, not shell globs"
# A star that repeats no wildcard, group, class or escape was meant as in a shell.
_GLOB_STAR = re.compile(r"(\\.\*?|[.)\]]\*|\[[^]]*\]\*?)|\*+")


def check_pattern(pattern: object, owner: str) -> str:
    """Return `pattern` if it is a valid regular expression; `owner` names it in the error."""
    if isinstance(pattern, re.Pattern):
        flags = [f"(?{letter})" for letter in "ix" if pattern.flags & re.RegexFlag[letter.upper()]]
        pattern = "".join(flags) + pattern.pattern
    if not isinstance(pattern, str):
        raise TypeError(f"{owner} needs a pattern such as '.*bias', but got {pattern!r}.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        fix = (
            f"Patterns are not shell globs: try {unglobbed(pattern).strip()!r}."
            if pattern.startswith("*") or ("**" in pattern and unglobbed(pattern) != pattern)
            else "Put a backslash before a character to match it literally."
        )
        raise ValueError(
            f"{owner} pattern {pattern!r} is not a valid regular expression: {error}. {fix}"
        ) from None
    return pattern


def unglobbed(pattern: str) -> str:
    """With each star that was meant as in a shell made `.*`."""
    return _GLOB_STAR.sub(lambda found: found[1] or ".*", pattern)


def select(pattern: str, names: Sequence[str]) -> list[str]:
    """The names that `pattern` matches in full."""
    matches = re.compile(pattern).fullmatch
    return [name for name in names if matches(name)]


def suggest_fix(pattern: str, names: Sequence[str]) -> str:
    """A sentence or two for a pattern that matches none of `names`."""
    corrected = correction(pattern, names, lambda other: select(other, names))
    return corrected or nearest_names(pattern, names)


def correction(
    pattern: str, names: Sequence[str], hits_of: Callable[[str], list[str]], framework: str = ""
) -> str:
    """A sentence on the first correction that hits something, if one does.

    Keras and Flax spell names alike, so a `Dialect.framework` helps if it is known.
    """
    for reason, candidate in _candidates(
        pattern, "Flax" if framework == "jax" else _spelt_by(names)
    ):
        try:
            hits = hits_of(candidate)
        except re.error:
            continue
        if hits:
            return f"{reason}: try {candidate!r}, which matches {listing(hits)}."
    return ""


def nearest_names(pattern: str, names: Iterable[str]) -> str:
    literal = re.sub(r"\.[*+]|[\\^$]", "", pattern)
    nearest = difflib.get_close_matches(literal, names, n=3, cutoff=0)
    return f"The nearest names are {listing(nearest)}." if nearest else ""


def _spelt_by(names: Sequence[str]) -> str:
    """Flax sorts its names, and so puts a bias before its kernel."""
    if not any("/" in name for name in names):
        return "PyTorch" if any("." in name or name == "weight" for name in names) else "Keras"
    first = next((name for name in names if name.endswith(("/bias", "/kernel"))), "")
    is_sorted = first.endswith("bias") and f"{first.removesuffix('bias')}kernel" in names
    return "Flax" if is_sorted or names[0].startswith("params/") else "Keras"


def _candidates(pattern: str, framework: str) -> Iterator[tuple[str, str]]:
    """Corrections of the usual mistakes, the most specific first."""
    is_dotted = framework == "PyTorch"
    joint, other_joint = (_DOT, "/") if is_dotted else ("/", r"\\\.|\[\.\]")
    spellings = [("A pattern must match the whole name", pattern)]
    if pattern != pattern.strip():
        pattern = pattern.strip()
        spellings.append(("A space at either end counts", pattern))
    if pattern != unglobbed(pattern):
        pattern = unglobbed(pattern)
        spellings.append((_NO_GLOBS, pattern))
    mended = len(spellings) - 1
    if (joined := re.sub(other_joint, joint, pattern)) != pattern:
        spellings.append((f"{framework} joins names with {'.' if is_dotted else '/'!r}", joined))
    for word, others in _WORDS[framework].items():
        renamed = re.sub(rf"(?<![\w\\])({others})(?!\w)", word, joined)
        if renamed != joined:
            spellings.append((f"{framework} calls these {word!r}", renamed))
    if ":0" in pattern:
        spellings.append(("Names have no ':0'", pattern.replace(":0", "")))
    yield from spellings[1:]
    for reason, spelling in spellings[mended:]:
        bare = spelling.removeprefix("^").removesuffix("$")
        bare = f"({bare})" if "|" in bare else bare
        head, tail = f".*{joint}", f"{joint}.*"
        for widened in (head + bare, bare + tail, head + bare + tail, f"{bare}.*", f".*{bare}.*"):
            yield reason, widened
    if "?" in pattern:
        yield _NO_GLOBS, re.sub(r"(?<=[\w./])\?", ".", pattern)
    if is_dotted and (prefix := re.match(r"\w+(\\\.|\[\.\]|\.(?![*+]))(?=\w)", joined)):
        yield "Names have no prefix for the model itself", joined[prefix.end() :]
    _, slash, rest = pattern.partition("/")
    if slash and "/" in rest:
        yield "Names have no prefix for the model itself", rest
    yield "Case matters", f"(?i){pattern}"
