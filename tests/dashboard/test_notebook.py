"""`gw.show`, in a real Jupyter kernel."""

import contextlib
import html
import os
import re
import signal
import time
from urllib.parse import urlsplit

import pytest
from jupyter_client.manager import start_new_kernel
from playwright.sync_api import expect

import gradwatch as gw
from gradwatch.dashboard import notebook
from gradwatch.dashboard.server import LOOPBACK, answers
from tests.app.browser import browser_for_tests
from tests.synthetic import steady, write_run


class Notebook:
    def __init__(self, folder):
        self.kernel, self.client = start_new_kernel(startup_timeout=120, cwd=str(folder))

    def run(self, code, on_print=lambda: None):
        """What the cell shows, each as a dict by its type."""
        shown = []

        def keep(message):
            if message["msg_type"] in ("display_data", "execute_result", "stream", "error"):
                shown.append(message["content"].get("data", message["content"]))
            if message["msg_type"] == "stream":
                on_print()

        self.client.execute_interactive(code, output_hook=keep, timeout=120, stop_on_error=False)
        return shown

    def frame(self, code):
        [shown] = self.run(code)
        return shown["text/html"]

    def number(self, code):
        return int(self.run(code)[0]["text/plain"])


@pytest.fixture
def cells(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    cells = Notebook(tmp_path)
    yield cells
    cells.client.stop_channels()
    cells.kernel.shutdown_kernel(now=True)


def port_in(frame):
    url = urlsplit(html.unescape(re.search(r'<iframe src="(.*?)"', frame)[1]))
    assert url.hostname == LOOPBACK
    return url.port


def wait_until_gone(port):
    deadline = time.monotonic() + 60
    while answers(LOOPBACK, port):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_cells_share_a_server_that_lives_as_long_as_the_kernel(cells, tmp_path):
    write_run(tmp_path / 'old "runs" & <b>' / "earlier", steady())
    first = cells.frame("import os, time, gradwatch as gw; gw.show('runs')")
    second = cells.frame("""board = gw.show('old "runs" & <b>', height=600)""")
    port, server = port_in(first), cells.number("gw.dashboard.notebook._child._process.pid")
    assert port_in(second) == port
    assert cells.frame("board") == second

    [_, error] = cells.run("print(); time.sleep(100)", cells.kernel.interrupt_kernel)
    assert error["ename"] == "KeyboardInterrupt"
    with browser_for_tests() as browser:
        page = browser.new_page()
        page.set_content(first + second)
        live, old = (page.frame_locator("iframe").nth(index) for index in (0, 1))
        expect(live.get_by_test_id("stMain")).to_contain_text("does not exist yet")
        write_run(tmp_path / "runs" / "begun", steady())
        expect(live.locator(".gw-title")).to_have_text("begun")
        old.get_by_role("link", name="Non-finite").click()
        expect(old.get_by_test_id("stMain")).to_contain_text("No gradient held NaN")
        expect(old.locator(".gw-title")).to_have_text("earlier")
        page.goto(f"http://{LOOPBACK}:{port}/?folder={tmp_path}")
        expect(page.get_by_test_id("stMain")).to_contain_text("not among them")

    os.kill(server, signal.SIGKILL)
    wait_until_gone(port)
    assert cells.frame("gw.show('runs')") == first
    assert answers(LOOPBACK, port)

    # As a data loader's worker does, this holds the kernel's end of every pipe.
    worker = cells.number("os.fork() or time.sleep(100) or os._exit(0)")
    try:
        os.kill(cells.number("os.getpid()"), signal.SIGKILL)
        wait_until_gone(port)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)


def test_outside_a_notebook_the_url_is_printed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(notebook, "_child", None)
    dashboard = gw.show(tmp_path, tags="mine/<var>")
    try:
        assert dashboard.url in capsys.readouterr().out
        assert answers(LOOPBACK, urlsplit(dashboard.url).port)
        assert urlsplit(dashboard.url).query.endswith("&tag=mine/%3Cvar%3E")
    finally:
        notebook._child.stop()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"logdir": None}, "a folder, an event file or a URL"),
        ({"logdir": "nosuchscheme://runs"}, "Cannot read"),
        ({"tags": "("}, "not a valid regular expression"),
        ({"tags": {"a/<var>": "rms"}}, "=rms"),
        ({"height": "80%"}, "pixels"),
        ({"port": 70_000}, "65535"),
    ],
)
def test_bad_input_is_refused_before_a_server_starts(arguments, words, monkeypatch):
    monkeypatch.setattr(notebook, "_child", None)
    with pytest.raises((TypeError, ValueError), match=words):
        gw.show(**{"logdir": "runs"} | arguments)
    assert notebook._child is None
