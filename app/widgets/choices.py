"""Acts on what was chosen in a widget, in place of Streamlit's callbacks.

Every request from the browser holds the values of all its widgets, and Streamlit calls back for
any that differ from its own. It does so for a poll too, whose values may be out of date, or may be
a choice whose own request is still to come. Here, only a run of the whole page acts on them.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import streamlit as st

Action = Callable[[Any], None]


class _Widget(NamedTuple):
    shown: Any
    action: Action
    options: Container[Any] | None

    def is_choice(self, value: Any) -> bool:
        # The browser holds an option by its label. If that is worded anew, the old one comes back.
        picked = value if isinstance(value, list) else [value]
        offered = self.options is None or all(each in self.options for each in picked)
        return offered and value != self.shown


def watch(key: str, action: Action, options: Container[Any] | None = None) -> None:
    """When the widget holds another value than it does now, `action` gets that value."""
    _watched()[key] = _Widget(st.session_state[key], action, options)


def pending() -> list[str]:
    """The keys of the widgets whose choice has not been acted on."""
    return [
        key
        for key, widget in _watched().items()
        if key in st.session_state and widget.is_choice(st.session_state[key])
    ]


def act() -> None:
    """Call this before any widget is drawn."""
    for key in pending():
        _, action, options = _watched()[key]
        action(st.session_state[key])
        watch(key, action, options)


def _watched() -> dict[str, _Widget]:
    watched: dict[str, _Widget] = st.session_state.setdefault("watched", {})
    return watched
