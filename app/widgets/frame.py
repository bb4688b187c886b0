"""What surrounds every page: navigation, the sidebar, the run's title, and following it live."""

import argparse
import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from gradwatch.charts import markup
from gradwatch.cli.library import Library
from gradwatch.cli.server import sample_runs
from gradwatch.runs.overview import outline
from widgets import live, look, show, sidebar, url
from widgets.scene import Scene


class Screen(NamedTuple):
    title: str
    icon: str
    draw: Callable[[Scene], None]


def run_app(screens: Mapping[str, Screen]) -> None:
    """`screens` is keyed by the path in the URL. The first is at the root."""
    look.apply()
    pages: dict[str, st.Page] = {}
    for path, screen in screens.items():
        pages[path] = st.Page(
            functools.partial(_draw, screen, pages),
            title=screen.title,
            icon=screen.icon,
            url_path=path,
            default=not pages,
        )
    # Streamlit's own menu would drop the view from the URL.
    st.navigation(list(pages.values()), position="hidden").run()


@st.cache_resource(show_spinner=False)
def _library() -> Library:
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--logdir", action="append", nargs="?", default=[])
    parser.add_argument("--tag", action="append", nargs="?", default=[])
    options, _ = parser.parse_known_args()
    folders, tags = ([*filter(None, given)] for given in (options.logdir, options.tag))
    return Library(folders or [sample_runs()], tags)


def _draw(screen: Screen, pages: Mapping[str, st.Page]) -> None:
    started, library = time.monotonic(), _library()
    live.begin(library)
    st.set_page_config(page_title=f"{screen.title} · gradwatch")
    with st.sidebar:
        menu, picker, filters = st.container(gap="xxsmall"), st.container(), st.container()
        following = st.toggle("Follow training", value=True, key="follow")
        sidebar.other_logs()
    with show.problems():
        name = sidebar.pick_run(library, picker)
        with menu:
            for page in pages.values():
                st.page_link(page, query_params=url.parameters(url.SHARED, {}), width="stretch")
        if name is not None:
            screen.draw(_scene(library, pages, name, filters))
    if following:
        with st.sidebar:
            live.follow(library, time.monotonic() - started)


def _scene(
    library: Library, pages: Mapping[str, st.Page], name: str, filters: DeltaGenerator
) -> Scene:
    title = st.empty()
    with title, st.spinner("Reading the run", show_time=True):
        run = live.open_run(library, name)
        shape = outline(run)
    title.html(markup.title(name, shape))
    with st.container():
        variables = sidebar.filter_variables(shape, filters)
    with filters:
        steps = sidebar.pick_steps(shape)
    return Scene(library, pages, name, run, shape, variables, steps)
