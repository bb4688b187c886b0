"""The dashboard: `streamlit run app [-- --logdir DIR]`, or `gradwatch serve [DIR]`.

This draws what surrounds every page: the menu, the sidebar and the run's title. Each page is a file
beside it, with a function `draw`. What they share is in `widgets/`.
"""

import argparse
import time
from collections.abc import Mapping

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from gradwatch.dashboard import ADDED_FOLDERS, IMPORTING

with IMPORTING:
    import compare
    import layers
    import non_finite
    import overview
    import rules
    import runs
    import variables
    from widgets import choices, live, show, sidebar, theme, url
    from widgets.view import View

    from gradwatch.charts import markup
    from gradwatch.dashboard import prefetch, summaries
    from gradwatch.dashboard.library import Library, OutsideError, shared_library
    from gradwatch.runs.overview import outline

# By their paths in the URL. The Overview is at the root.
_PAGES = {
    "overview": ("Overview", ":material/monitor_heart:", overview.draw),
    "variables": ("Variables", ":material/grid_on:", variables.draw),
    "layers": ("Layers", ":material/layers:", layers.draw),
    "non-finite": ("Non-finite", ":material/emergency_home:", non_finite.draw),
    "rules": ("Rules", ":material/rule:", rules.draw),
    "compare": ("Compare", ":material/compare_arrows:", compare.draw),
}


def _draw(library: Library) -> None:
    started = time.monotonic()
    choices.act()
    live.begin(library)

    def page(path: str) -> st.Page:
        title, icon, draw = _PAGES[path]
        is_root = path == "overview"
        return st.Page(lambda: draw(view), title=title, icon=icon, url_path=path, default=is_root)

    # This one is of all runs, and opens none of them.
    table = st.Page(
        lambda: runs.draw(library, pages), title="Runs", icon=":material/table:", url_path="runs"
    )
    pages: dict[str, st.Page] = {"runs": table} | {path: page(path) for path in _PAGES}
    # Streamlit's own menu would drop the view from the URL.
    current = st.navigation(list(pages.values()), position="hidden")
    st.set_page_config(page_title=f"{current.title} · gradwatch")
    # The browser keeps what is drawn outside `current.run()` when the page changes.
    with st.sidebar:
        menu, picker, filters = st.container(gap="xxsmall"), st.container(), st.container()
        following = st.toggle("Follow training", value=True, key="follow")
        sidebar.other_logs()
    with show.problems():
        name = sidebar.pick_run(library, picker)
        with menu:
            for target in pages.values():
                st.page_link(target, query_params=url.parameters(url.SHARED, {}), width="stretch")
        if current.url_path == table.url_path and library.listing().names:
            show.downloads_are_of(None)
            current.run()
        elif name is not None:
            show.downloads_are_of(None if current.url_path == "compare" else name)
            view = _view(library, pages, current, name, filters)
            current.run()
            prefetch.prepare_other_pages_soon(library, name, url.tags())
    if following:
        with st.sidebar:
            live.follow(library, time.monotonic() - started)


def _library() -> Library:
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--logdir", action="append", nargs="?", default=[])
    parser.add_argument("--tag", action="append", nargs="?", default=[])
    options, _ = parser.parse_known_args()
    folders, tags = (tuple(filter(None, given)) for given in (options.logdir, options.tag))
    if not (wanted := url.text("folder")):
        return shared_library(folders, tags)
    if wanted not in (*folders, *ADDED_FOLDERS):
        sidebar.refuse(OutsideError(wanted))
        st.stop()
    return shared_library((wanted,), tags)


def _view(
    library: Library,
    pages: Mapping[str, st.Page],
    current: st.Page,
    name: str,
    filters: DeltaGenerator,
) -> View:
    title = st.empty()
    with title, st.spinner("Reading the run", show_time=True):
        run = live.open_run(library, name)
        whole = outline(run)
    title.html(markup.title(name, whole))
    # A warning about the pattern goes in here, so that it does not move the page's elements.
    with st.container():
        probed = layers.names_in(run) if current.url_path == "layers" else ()
        chosen = sidebar.filter_variables(whole, filters, probed)
    with filters:
        steps = sidebar.pick_steps(whole)
    return View(library, pages, name, run, whole, chosen, steps)


theme.apply()
with summaries.drawing():
    _draw(_library())
