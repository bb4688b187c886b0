import asyncio
import http.client
import importlib.util
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
from typer.testing import CliRunner

import gradwatch as gw
from gradwatch.cli import app
from gradwatch.dashboard import prefetch, server
from gradwatch.dashboard.child import running_dashboard
from gradwatch.dashboard.front import Front
from gradwatch.dashboard.library import Library, OutsideError
from gradwatch.dashboard.plotly_js import trimmed
from tests.app.browser import browser_for_tests
from tests.app.visitor import Visitor, started
from tests.synthetic import steady, write_run


def opens_a_session(port, host):
    connection = http.client.HTTPConnection(server.LOOPBACK, port)
    headers = {
        "Host": f"{host}:{port}",
        "Origin": f"http://{host}:{port}",
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    connection.request("GET", "/_stcore/stream", headers=headers)
    status = connection.getresponse().status
    connection.close()
    return status == http.client.SWITCHING_PROTOCOLS


def test_serve_prints_its_address_and_answers_only_under_local_names(tmp_path):
    with started("gradwatch", "serve", "--port", 0, cwd=tmp_path) as address:
        port = urlsplit(address).port
        assert opens_a_session(port, "127.0.0.1")
        assert opens_a_session(port, "localhost")
        assert not opens_a_session(port, "elsewhere.invalid")


def test_a_visit_while_the_server_is_still_importing_gets_its_page(tmp_path):
    (tmp_path / "slowly.py").write_text(
        "import sys, time\n"
        "slow = 'import', 'gradwatch.runs.opening'\n"
        "sys.addaudithook(lambda event, args: (event, *args[:1]) == slow and time.sleep(8))\n"
        "from gradwatch.cli import app; app()"
    )
    with (
        browser_for_tests() as browser,
        started("slowly", "serve", "--port", 0, cwd=tmp_path) as at,
    ):
        visitor = Visitor(browser.new_page(), at)
        visitor.open(run="nan-spread")
        visitor.reads("gate/gain")


def test_the_page_and_its_scripts_are_served_before_streamlit_has_loaded():
    front, replies = Front(), []

    async def keep(message):
        replies.append(message.get("body"))

    async def get(path):
        request = front({"method": "GET", "path": path, "headers": []}, None, keep)
        await asyncio.wait_for(request, 0.1)
        return replies[-1]

    page = asyncio.run(get("/variables")).decode()
    script = re.search(r'"\.(/static/js/Selectbox.*?)"', page)[1]
    folder = Path(importlib.util.find_spec("streamlit").origin).with_name("static")
    assert asyncio.run(get(script)) == (folder / script[1:]).read_bytes()
    # All else is for Streamlit to answer, and one who gives up waiting harms no other.
    with pytest.raises(TimeoutError):
        asyncio.run(get("/static/js/../../../config.py"))
    front.streamlit.set_result(lambda scope, receive, send: send({"body": scope["path"]}))
    assert asyncio.run(get("/_stcore/health")) == "/_stcore/health"


@pytest.mark.parametrize("renamed", [b"lib/heatmap.js", b"lib/index.js", b".register("])
def test_a_plotly_that_is_laid_out_otherwise_is_left_whole(renamed):
    folder = Path(importlib.util.find_spec("streamlit").origin).with_name("static")
    script = next(folder.rglob("PlotlyChart.*.js")).read_bytes().replace(renamed, b"other")
    assert trimmed(script) == script


def stall_a_download(port, browser):
    """Ask for more of the page's script than the sockets hold, and then stop reading."""
    connection = http.client.HTTPConnection(server.LOOPBACK, port)
    connection.request("GET", "/")
    script = re.search(r'src="\.(/[^"]+\.js)"', connection.getresponse().read().decode())[1]
    connection.close()
    browser.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    browser.connect((server.LOOPBACK, port))
    browser.sendall(f"GET {script} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 8)
    assert browser.recv(12) == b"HTTP/1.1 200"
    # Nothing tells when the server's buffers have filled.
    time.sleep(1.5)


@pytest.mark.parametrize(
    ("trouble", "sign"), [("stalled browser", signal.SIGTERM), ("closed stdout", signal.SIGINT)]
)
def test_serve_stops_when_it_is_told_to(tmp_path, trouble, sign):
    command = [sys.executable, "-u", "-m", "gradwatch", "serve", "--port", "0", str(tmp_path)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve,
        socket.socket() as browser,
    ):
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)", serve.stdout.readline())[1])
            if trouble == "stalled browser":
                stall_a_download(port, browser)
            else:
                serve.stdout.close()
            serve.send_signal(sign)
            assert serve.wait(60) == 0
        finally:
            serve.kill()


def test_a_running_dashboard_avoids_a_taken_port_and_ends_with_its_block(tmp_path, monkeypatch):
    with socket.create_server((server.LOOPBACK, 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_PORT", taken.getsockname()[1])
        with running_dashboard([str(tmp_path / "not yet")]) as address:
            port = urlsplit(address).port
            assert port != server.DEFAULT_PORT
            assert server.answers(server.LOOPBACK, port)
    assert not server.answers(server.LOOPBACK, port)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "does not exist"),
        (["notes.txt"], "not an event file"),
        (["nosuchscheme://runs"], "Cannot read"),
        ([".", "--tag", "("], "not a valid regular expression"),
        ([".", "--port", "TAKEN"], "Choose another --port"),
    ],
)
def test_bad_input_gives_one_message_and_exit_2(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Not a run.")
    with socket.create_server((server.LOOPBACK, 0)) as taken:
        port = str(taken.getsockname()[1])
        given = [port if word == "TAKEN" else word for word in arguments]
        result = CliRunner().invoke(app, ["serve", "--port", "0", *given])
    [message] = result.output.splitlines()
    assert (result.exit_code, words in message) == (2, True)


def test_the_version_is_printed_without_loading_anything_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gradwatch", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"gradwatch {gw.__version__}\n"
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pandas", "streamlit", "plotly", "tensorflow"}


def test_a_library_finds_its_runs_by_name_or_path_and_nothing_else(tmp_path):
    file = write_run(tmp_path / "runs" / "sweep" / "a", steady())
    write_run(tmp_path / "runs-private", steady())
    library = Library([str(tmp_path / "runs")])
    for typed in ("sweep/a", "sweep/a/", file, f" '{file.parent}/' ", file.parent.parent):
        assert library.resolve(str(typed)) == "sweep/a"
    for typed in (tmp_path, tmp_path / "runs-private", f"{tmp_path}/runs/../runs-private"):
        with pytest.raises(OutsideError):
            library.resolve(str(typed))
    with pytest.raises(OutsideError) as refusal:
        library.resolve("memory://runs; echo")
    assert refusal.value.command == "gradwatch serve 'memory://runs; echo'"
    with pytest.raises(LookupError, match="no run at"):
        library.resolve(f"{tmp_path}/runs/b")
    with pytest.raises(FileNotFoundError):
        library.open(str(tmp_path / "runs-private"))


def test_a_link_serves_the_run_that_it_leads_to_and_nothing_beside_that(tmp_path):
    for path in ("elsewhere/linked", "elsewhere/private", "runs/own"):
        write_run(tmp_path / path, steady())
    (tmp_path / "runs" / "link").symlink_to(tmp_path / "elsewhere" / "linked")
    library = Library([str(tmp_path / "runs")])
    assert library.listing().names == ["link", "own"]
    assert len(library.open("link").steps()) == 100
    for typed in ("runs/link/../private", "elsewhere/private"):
        with pytest.raises(LookupError):
            library.resolve(f"{tmp_path}/{typed}")


def test_runs_of_several_folders_get_distinct_names(tmp_path):
    for path in ("old/first", "new/first", "other/new/first"):
        write_run(tmp_path / path, steady())
    library = Library([str(tmp_path / path) for path in ("old", "new", "other/new")])
    assert library.listing().names == ["old/first", "new/first", str(tmp_path / "other/new/first")]


def test_threads_that_open_a_run_at_once_share_it(tmp_path):
    write_run(tmp_path / "a", steady(2000, 50))
    library = Library([str(tmp_path)])
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(library.open, ["a"] * 4))) == 1


def test_the_run_that_compare_opens_with_is_read_ahead_unless_it_is_remote(tmp_path, monkeypatch):
    for name in "abc":
        file = write_run(tmp_path / name, steady())
    memory = fsspec.filesystem("memory")
    memory.put_file(file, f"/{tmp_path.name}/{file.name}")
    library = Library([f"memory://{tmp_path.name}", *(str(tmp_path / name) for name in "abc")])
    opened, really_open = [], library.open
    monkeypatch.setattr(library, "open", lambda name, _: opened.append(name) or really_open(name))
    for name, expected in [("c", ["c", "b"]), ("a", ["a"]), (tmp_path.name, ["a"]), ("gone", [])]:
        opened.clear()
        prefetch.prepare_other_pages(library, name)
        assert opened == expected
    memory.rm(f"/{tmp_path.name}", recursive=True)


def test_serve_says_so_if_the_dashboard_never_answers(tmp_path):
    code = """if True:
        from gradwatch.cli import main
        from gradwatch.dashboard import server
        server.START_SECONDS, server.answers = 1, lambda host, port: False
        main()
    """
    command = [sys.executable, "-u", "-c", code, "serve", "--port", "0", str(tmp_path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as serve:
        patience = threading.Timer(60, serve.kill)
        patience.start()
        try:
            assert any("has not answered at http://127.0.0.1" in line for line in serve.stderr)
        finally:
            patience.cancel()
            serve.kill()
