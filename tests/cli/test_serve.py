import http.client
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

import gradwatch as gw
from gradwatch.cli import app, server
from gradwatch.cli.library import Library, OutsideError
from tests.app.visitor import started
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


def test_a_running_dashboard_avoids_a_taken_port_and_ends_with_its_block(tmp_path, monkeypatch):
    with socket.create_server((server.LOOPBACK, 0)) as taken:
        monkeypatch.setattr(server, "DEFAULT_PORT", taken.getsockname()[1])
        with server.running_dashboard([str(tmp_path / "not yet")]) as address:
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
