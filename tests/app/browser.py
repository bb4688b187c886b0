"""The Chromium on PATH, kept off the network."""

import contextlib
import os
import shutil
from collections.abc import Iterator

import pytest
from playwright.sync_api import (
    Browser,
    BrowserContext,
    Playwright,
    ViewportSize,
    expect,
    sync_playwright,
)

WINDOW = ViewportSize(width=1280, height=900)
# In milliseconds. Only a failing test waits this long.
PATIENCE = 60_000
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# To emulate a GPU costs more than to draw without one.
_NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]
# Benchmarks prefer the browser that people have. Tests prefer its shell, which draws no window.
_WHOLE = ("chromium", "chromium-browser")
_SHELL = "chromium-headless-shell"
# To draw a spinner 60 times a second costs as much as to load the page.
_NO_ANIMATIONS = """{
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(`*, ::before, ::after {
    animation-duration: 0s !important; transition-duration: 0s !important }`);
  document.adoptedStyleSheets.push(sheet);
}"""


def _on_path(*names: str) -> str | None:
    return next(filter(None, map(shutil.which, names)), None)


def launch(playwright: Playwright, path: str | None = None) -> Browser:
    if not (path := path or _on_path(*_WHOLE, _SHELL)):
        raise FileNotFoundError("This needs Chromium, and there is none on PATH.")
    return playwright.chromium.launch(executable_path=path, args=_OFFLINE + _NO_GPU)


@contextlib.contextmanager
def browser_for_tests() -> Iterator[BrowserContext]:
    """One context, so that scripts are fetched and compiled once."""
    if not (path := _on_path(_SHELL, *_WHOLE)):
        # In CI a skip would pass in silence.
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("Browser tests need Chromium, and there is none on PATH.")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright, launch(playwright, path) as browser:
        context = browser.new_context(viewport=WINDOW)
        context.set_default_timeout(PATIENCE)
        context.add_init_script(_NO_ANIMATIONS)
        yield context
