import json

import numpy as np
import pytest
import typer
from rich.text import Text
from typer.testing import CliRunner

import gradwatch as gw
from gradwatch.cli.check import check
from gradwatch.events.block import Outcome
from tests.synthetic import steady, write_log, write_run

app = typer.Typer()
app.command()(check)


def run(*arguments, **environment):
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment)


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def runs(tmp_path):
    broken = steady()
    broken[60:, 2] = np.nan
    write_run(tmp_path / "broken", broken)
    write_run(tmp_path / "healthy", steady())
    write_run(tmp_path / "typo", steady(), chain=[gw.ScaleGradient((".*/W", 2))])
    return tmp_path


@pytest.mark.parametrize(
    ("name", "options", "code"),
    [
        ("healthy", ["--fail-on", "info"], 0),
        ("typo", [], 0),
        ("typo", ["--fail-on", "warning"], 1),
        ("broken", [], 1),
        ("broken", ["--json"], 1),
        ("", [], 1),
        ("missing", [], 2),
        ("healthy", ["--fail-on", "fatal"], 2),
        ("healthy", ["--tag", "(unclosed"], 2),
    ],
)
def test_the_exit_code(runs, name, options, code):
    result = run(runs / name, *options)
    assert result.exit_code == code
    assert isinstance(result.exception, SystemExit | None)


def test_each_run_of_a_folder_gets_its_verdict(runs):
    lines = run(runs).stdout.partition("\n\n")[0].splitlines()
    verdicts = [line for line in lines if not line.startswith(" ")]
    assert verdicts == ["broken: 1 error", "healthy: no findings", "typo: 1 warning"]
    assert "step 60" in lines[2]
    assert "'dense_1/kernel'" in lines[2]


def test_a_folder_ends_with_its_runs_ranked_and_one_run_does_not(runs):
    write_log(runs / "plain", {"loss": [2.0]})
    assert run(runs, COLUMNS="30").stdout.partition("\n\n")[2].splitlines() == [
        "4 runs, worst first:",
        "#  Run      Verdict    Summary",
        "1  broken   error      NaN or Inf in dense_1/kernel, at step 60 (1 error)",
        "2  typo     warning    Pattern matches nothing (1 warning)",
        "3  healthy  ok         No problems found",
        "4  plain    unchecked  No gradients to check",
    ]
    assert "worst first" not in run(runs / "broken").stdout


def test_a_narrow_terminal_folds_the_table_and_cuts_nothing(runs):
    write_run(runs / ("x" * 90), steady())
    output = run(runs, FORCE_COLOR="1", COLUMNS="44").stdout.partition("worst first")[2]
    lines = Text.from_ansi(output).plain.splitlines()
    assert max(map(len, lines)) <= 44
    assert "".join(lines).count("x") == 90


def test_json_lists_the_findings_of_all_runs(runs):
    rows = strict(run(runs, "--json").stdout)
    assert [(row["run"], row["kind"], row["step"], row["variables"]) for row in rows] == [
        ("broken", "non_finite", 60, ["dense_1/kernel"]),
        ("typo", "unmatched_pattern", 0, []),
    ]


def test_json_stays_strict_when_the_evidence_is_not_finite(tmp_path):
    write_run(tmp_path, steady() * np.inf, outcome=Outcome.OVERFLOW, loss_scale=np.inf)
    rows = strict(run(tmp_path, "--json").stdout)
    assert rows[-1]["evidence"]["last_scale"] == "inf"


@pytest.mark.parametrize("content", [None, b"", b"not records at all"])
def test_nothing_to_read_is_not_a_pass(tmp_path, content):
    if content is not None:
        (tmp_path / "events.out.tfevents.1.host").write_bytes(content)
    result = run(tmp_path)
    assert result.exit_code == 2
    assert result.stderr.startswith("Error: ")


def test_tag_patterns_add_up(tmp_path):
    write_log(tmp_path, {"G/a": [1.0, np.nan], "D/b": [1.0, np.nan]})
    [row] = strict(run(tmp_path, "--json", "--tag", "G/<var>", "--tag", "D/<var>").stdout)
    assert sorted(row["variables"]) == ["a", "b"]


@pytest.mark.parametrize("environment", [{}, {"FORCE_COLOR": "1", "COLUMNS": "400"}])
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_names_stay_text(tmp_path, options, environment):
    name = "[red]a[/nothing]:smile:\x1b[2J\x1b]0;title\x07\x9b\u202e"
    write_run(tmp_path / "[bold]run\x1b[2J", steady(20, 1) * np.nan, names=[name])
    write_run(tmp_path / "other", steady(20, 1))
    output = run(tmp_path, *options, **environment).output
    assert "[red]a[/nothing]:smile:" in output.rpartition("worst first")[2]
    assert "[bold]run" in output.rpartition("worst first")[2]
    assert not any(code in output for code in ("\x1b[2J", "\x1b]", "\x07", "\x9b", "\u202e"))
