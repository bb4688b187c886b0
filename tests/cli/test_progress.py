"""Long commands say how far they are, and only on stderr."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.synthetic import steady, write_run

# Each read waits for a line of progress to be due, as on a slow disk.
SLOWLY = """if True:
    import time
    from gradwatch.cli import main
    from gradwatch.report import progress
    from gradwatch.runs.storage.places import Place
    progress._IN_A_LOG = progress._ON_A_TERMINAL = (0.01, 0.05)
    read = Place.read
    Place.read = lambda *arguments: time.sleep(0.1) or read(*arguments)
    main()
"""


@pytest.fixture
def runs(tmp_path):
    for name in ("a", "b"):
        write_run(tmp_path / "runs" / name, steady(20))
    return tmp_path


@pytest.mark.parametrize(
    ("command", "doing"),
    [
        ("check --json", "Checking"),
        ("report -o a.html", "Drawing"),
        ("export -o a.csv", "Exporting"),
    ],
)
def test_a_log_gets_whole_lines_and_stdout_gets_none(runs, command, doing):
    arguments = [sys.executable, "-c", SLOWLY, *command.split(), "runs"]
    done = subprocess.run(arguments, cwd=runs, capture_output=True, text=True, check=True)
    assert re.search(rf"^\[\d+ s\] {doing} run 2 of 2: b$", done.stderr, re.MULTILINE)
    assert "\x1b" not in done.stderr
    assert re.fullmatch("Wrote .*\n", done.stdout) or json.loads(done.stdout) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_is_left_with_only_the_results(runs):
    screen, terminal = os.openpty()
    command = [sys.executable, "-c", SLOWLY, "check", "runs"]
    subprocess.run(command, cwd=runs, stdout=terminal, stderr=terminal, check=True)
    os.write(terminal, b"end")
    sent = ""
    while not sent.endswith("end"):
        sent += os.read(screen, 1 << 16).decode()
    for descriptor in (screen, terminal):
        os.close(descriptor)
    left = [re.sub(r"\x1b\[\d+m", "", line.split("\r\x1b[K")[-1]) for line in sent.split("\r\n")]
    assert "Checking run 1 of 2: a" in sent
    results = ["a: no findings", "b: no findings", "", "2 runs, worst first:"]
    assert [line.strip() for line in left[:4]] == results
    assert [line.split()[0] for line in left[4:]] == ["#", "1", "2", "end"]
