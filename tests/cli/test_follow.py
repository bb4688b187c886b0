import json
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.test_check import run
from tests.synthetic import record, steady, write_log, write_run


def test_it_waits_for_another_tools_log_and_exits_with_1_when_that_fails(tmp_path):
    command = [sys.executable, "-m", "gradwatch", "check", tmp_path / "job", "--follow", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--idle-timeout", "60"], **pipes) as process:
        assert "Waiting for a run" in process.stderr.readline()
        spiked = np.where(np.arange(100) == 50, 500, steady()[:, 0])
        path = write_log(tmp_path / "job", {"grad_norm": spiked, "loss": np.linspace(2, 1, 100)})
        first = json.loads(process.stdout.readline())
        assert (first["kind"], first["severity"], first["step"]) == ("spike", "warning", 50)
        assert process.poll() is None
        with path.open("ab") as file:
            file.write(record(100, {"grad_norm": np.nan, "loss": np.nan}, pace=1e-6))
        [second] = map(json.loads, process.stdout)
    assert (second["kind"], second["step"], process.returncode) == ("non_finite", 100, 1)


@pytest.mark.parametrize(
    ("options", "code", "says"),
    [
        ([], 0, "warning update_ratio"),
        (["--fail-on", "warning"], 1, "warning update_ratio"),
        (["--fail-on", "warning", "--from-now"], 0, "no findings"),
    ],
)
def test_a_run_that_goes_quiet_is_judged_as_one_that_has_ended(tmp_path, options, code, says):
    write_run(tmp_path, steady(), loss=2.0, details={"update_norm": 1e-8, "weight_norm": 1.0})
    result = run(tmp_path, "--follow", "--idle-timeout", 0.1, *options)
    assert (result.exit_code, result.stdout.count(says)) == (code, 1)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--follow", "--idle-timeout", 0.1], "No steps came"),
        (["--follow", "--idle-timeout", "nan"], "above 0"),
        (["--follow", "--tag", "("], "Error"),
        (["--idle-timeout", 5], "need --follow"),
    ],
)
def test_it_exits_with_2_if_it_cannot_tell(tmp_path, options, says):
    result = run(tmp_path / "never", *options)
    assert result.exit_code == 2
    assert says in result.stderr
