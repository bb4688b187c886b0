"""The view lives in the URL, and nowhere else. Widgets show it and write to it.

Anyone can type a URL, so a value that makes no sense counts as absent.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import streamlit as st

from gradwatch.events.untrusted import printable
from gradwatch.runs.foreign.user_tags import user_conventions
from widgets import choices

Value = str | int | float | range | Sequence[str] | None
# An option's label, and the changes that it makes to the URL.
Target = tuple[str, Mapping[str, Value]]

# These mean the same on every page, so links between pages keep them.
SHARED = ("run", "tag", "match", "steps", "var", "layer", "with")
_SPAN = re.compile(r"(-?\d{1,18})-(-?\d{1,18})?")


def text(name: str) -> str:
    return st.query_params.get(name, "")


def texts(name: str) -> list[str]:
    return [value for value in dict.fromkeys(st.query_params.get_all(name)) if value]


def typed(pattern: str) -> str:
    """A pattern without the spaces and the quotes that come along when it is pasted."""
    bare = pattern if pattern.endswith("\\ ") else pattern.strip()
    quoted = re.fullmatch(r"r?(['\"])(.+)\1", bare)
    return quoted[2] if quoted else bare


def tags() -> tuple[str, ...]:
    """The tag patterns that can be used. One that cannot must not hide every run."""
    return tuple(pattern for pattern in texts("tag") if not tag_problem(pattern))


def tag_problem(pattern: str) -> str:
    try:
        user_conventions(pattern)
    except ValueError as error:
        return str(error)
    return ""


def imply_run(name: str | None) -> None:
    """The run goes into the URL with the next choice. To put it there now would trap Back."""
    st.session_state["implied-run"] = name


def integer(name: str) -> int | None:
    return int(text(name)) if re.fullmatch(r"-?\d{1,18}", text(name)) else None


def span(name: str, within: range) -> range | None:
    """`100-200` includes both ends, and `100-` is open. None stands for all of `within`."""
    found = _SPAN.fullmatch(text(name))
    if not found:
        return None
    stop = min(within.stop, int(found[2]) + 1) if found[2] else within.stop
    return range(max(within.start, int(found[1])), stop) or None


def parameters(keep: Sequence[str], changes: Mapping[str, Value]) -> dict[str, list[str]]:
    """The present values of `keep` and `folder`, with `changes` made. None removes one."""
    kept = {name: st.query_params.get_all(name) for name in ("folder", *keep)}
    if "run" in keep and (run := st.session_state.get("implied-run")):
        kept["run"] = [run]
    merged = kept | {name: _encode(value) for name, value in changes.items()}
    return {name: values for name, values in merged.items() if values}


def update(**changes: Value) -> None:
    """All at once, so that the browser's history gets one entry."""
    st.query_params.from_dict(parameters(["run", *st.query_params], changes))


def bound(
    name: str,
    value: object,
    write: choices.Action | None = None,
    options: Sequence[object] | None = None,
) -> dict[str, Any]:
    """The arguments that make a widget show `value`, and put what is chosen into the URL."""
    key = f"url-{name}"
    # To set it every time would wipe half-typed text whenever a live run redraws the page.
    if not choices.holds(key, value):
        st.session_state[key] = value
    choices.watch(key, write or (lambda chosen: update(**{name: chosen})), options)
    return {"key": key} if options is None else {"key": key, "options": options}


def choice(
    label: str,
    name: str,
    options: Sequence[str],
    shown_as: Callable[[str], str] = printable,
    help: str | None = None,
) -> str:
    """A select box for one parameter. Its options are never read as Markdown."""
    value = text(name) if text(name) in options else options[0]
    select(label, bound(name, value, options=options), format_func=shown_as, help=help)
    return value


def select(label: str, state: Mapping[str, Any], **options: Any) -> None:
    """A select box, from what `bound` gives.

    A slow browser may first draw it from a later redraw, which sends only its default. So that
    must be its value too, or the default would come back as a choice.
    """
    value, offered = st.session_state[state["key"]], list(state["options"])
    st.selectbox(
        label, index=offered.index(value) if value in offered else None, **state, **options
    )


def jump(
    label: str, name: str, targets: Sequence[Target], chosen: int | None, **options: Any
) -> None:
    """A select box whose options each set several parameters."""
    state = bound(name, chosen, lambda index: update(**targets[index][1]), range(len(targets)))
    select(label, state, format_func=lambda index: targets[index][0], **options)


def at_step(step: int, attempt: int) -> dict[str, Value]:
    """The changes that lead to a step, and away from the finding whose link was followed."""
    return {"step": step, "attempt": attempt, "finding": None}


def zoom_out(label: str, name: str, **options: Any) -> None:
    """A button that removes one parameter."""
    key = f"without-{name}"
    st.button(label, key, icon=":material/zoom_out:", **options)
    choices.watch(key, lambda _: update(**{name: None}))


@contextlib.contextmanager
def tabs(name: str, titles: Mapping[str, str]) -> Iterator[str]:
    """Tabs for one parameter, by its values. Enters the open one, and yields its value."""
    values = {title: value for value, title in titles.items()}
    value = text(name) if text(name) in titles else next(iter(titles))
    state = bound(name, titles[value], lambda title: update(**{name: values[title]}))
    with st.tabs(list(values), on_change="rerun", **state)[list(titles).index(value)]:
        yield value


def fits_slider(steps: range) -> bool:
    """A slider needs two values, and a browser counts exactly only up to 2 ** 53."""
    return steps.stop - steps.start > 1 and max(-steps.start, steps.stop) < 2**53


def _encode(value: Value) -> list[str]:
    if value is None or value == "":
        return []
    if isinstance(value, range):
        return [f"{value.start}-{value.stop - 1}"]
    return [str(value)] if isinstance(value, str | int | float) else list(value)
