import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def page(monkeypatch):
    """The app's `progress`, with a clock that the test sets and a list of what it drew."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "app")
    show = importlib.import_module("widgets.show")
    page = SimpleNamespace(progress=show.progress, seconds=0.0, drawn=[])
    slot = SimpleNamespace(
        progress=lambda share, text: page.drawn.append((share, text)),
        empty=lambda: page.drawn.append("cleared"),
    )
    monkeypatch.setattr(show, "st", SimpleNamespace(empty=lambda: slot))
    monkeypatch.setattr(show, "time", SimpleNamespace(monotonic=lambda: page.seconds))
    return page


def test_a_bar_shows_once_the_work_is_slow_and_is_not_drawn_for_every_block(page):
    with page.progress("Reading") as report:
        for seconds, share in [(0.1, 0.1), (1, 0.5), (1.01, 0.6), (2, 0.9)]:
            page.seconds = seconds
            report(share)
    assert page.drawn == [(0.5, "Reading"), (0.9, "Reading"), "cleared"]


def test_the_bar_goes_when_the_work_fails(page):
    with pytest.raises(OSError, match="gone"), page.progress("Reading"):
        raise OSError("The file is gone.")
    assert page.drawn == ["cleared"]
