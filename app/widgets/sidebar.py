"""The choices that hold on every page: the run, the variables and the steps."""

from collections.abc import Sequence

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from gradwatch.dashboard.library import Library, OutsideError
from gradwatch.events.untrusted import printable
from gradwatch.runs.fixes import Fixes
from gradwatch.runs.matching import matching
from gradwatch.runs.outline import Outline
from widgets import show, url
from widgets.slider import slider

_TAG_HELP = (
    "For a log whose gradient tags gradwatch does not know. Write `<var>` where the variable's "
    "name is, as in `my_norms/<var>`, and press Enter."
)


def pick_run(library: Library, place: DeltaGenerator) -> str | None:
    """The chosen run. If there is none, the page says why."""
    listing, name = library.listing(), None
    for problem in listing.problems:
        show.note(problem, "warning")
    for pattern in url.texts("tag"):
        if problem := url.tag_problem(pattern):
            show.note(f"{problem} It is left out.", "warning")
    if wanted := url.text("run") or st.session_state.get("first-run"):
        try:
            name = library.resolve(wanted)
        except OutsideError as error:
            refuse(error)
        except LookupError as error:
            show.note(str(error), "warning")
    elif listing.names:
        # It stays in view if the folder gains a run that comes before it.
        name = st.session_state["first-run"] = listing.names[0]
    url.imply_run(name)
    if listing.names:
        with place:
            state = url.bound("run", name, _switch_run, listing.names)
            url.select("Run", state, format_func=printable)
    return name


def refuse(error: OutsideError) -> None:
    show.note(str(error), "warning")
    st.code(error.command, language=None, wrap_lines=True)


def other_logs() -> None:
    tags = url.texts("tag")
    with st.expander("Other logs", expanded=bool(tags)):
        st.text_input(
            "Open a path", placeholder="a folder or a URL", **url.bound("path", "", _switch_run)
        )
        st.text_input(
            "Add a tag pattern",
            placeholder="my_norms/<var>",
            help=_TAG_HELP,
            **url.bound("new-tag", "", lambda tag: url.update(tag=[*tags, url.typed(tag)])),
        )
        if tags:
            st.multiselect(
                "Tag patterns", format_func=printable, **url.bound("tag", tags, options=tags)
            )


def filter_variables(
    outline: Outline, place: DeltaGenerator, layers: Sequence[str]
) -> tuple[str, ...]:
    """A pattern that fits no variable and none of `layers` gets a message, and hides nothing."""
    pattern = url.typed(url.text("match"))
    place.text_input(
        "Variables",
        placeholder=outline.dialect.weights_pattern,
        help="A regular expression that matches whole names, as in a chain.",
        disabled=not outline.names,
        **url.bound(
            "match",
            pattern,
            lambda text: url.update(match=url.typed(text), depth=None, layers=None),
        ),
    )
    if not (pattern and outline.names):
        return outline.names
    try:
        if (names := matching(pattern, outline.names)) or matching(pattern, layers):
            return tuple(names)
        problem = Fixes(outline.dialect.framework).no_match(pattern, outline.names)
    except ValueError as error:
        problem = str(error)
    show.note(f"{problem} All variables are shown.", "warning")
    return outline.names


def pick_steps(outline: Outline) -> range | None:
    whole, steps = outline.steps, url.span("steps", outline.steps)
    if not url.fits_slider(whole):
        return steps

    def write(ends: list[int], last: int) -> None:
        # A range that reaches the last step stays open, and so keeps up with a live run.
        text = f"{ends[0]}-{ends[1] if ends[1] < last else ''}"
        url.update(steps=None if ends == [whole[0], last] else text)

    shown = steps or whole
    slider(f"{outline.step_unit.capitalize()}s", "url-steps", whole, [shown[0], shown[-1]], write)
    if steps:
        url.zoom_out("Show all steps", "steps", width="stretch")
    return steps


def _switch_run(name: str) -> None:
    """Steps and variables of one run mean nothing in another."""
    if name:
        st.query_params.from_dict(url.parameters(("tag", "with"), {"run": name}))
