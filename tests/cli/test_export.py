import csv

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import typer
from typer.testing import CliRunner

import gradwatch as gw
from gradwatch.cli.export import export
from gradwatch.events.block import ABSENT
from gradwatch.events.stats import DETAIL_STATS
from tests.charts.test_layers import write_probes
from tests.synthetic import Attempt, steady, write_log, write_run


def run_export(*arguments):
    app = typer.Typer()
    app.command()(export)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.mark.parametrize(("name", "read"), [("a.parquet", pd.read_parquet), ("a.csv", pd.read_csv)])
def test_pandas_reads_back_the_stats(tmp_path, name, read):
    norms = steady(30)
    norms[10, 1], norms[11, 2] = np.nan, np.inf
    write_run(tmp_path / "run", norms)
    result = run_export(tmp_path / "run", "-o", tmp_path / name)

    expected = gw.open_run(tmp_path / "run").stats().astype({"variable": str})
    assert "120 rows from 1 run" in result.stdout
    pd.testing.assert_frame_equal(
        read(tmp_path / name).drop(columns="run"), expected, check_dtype=False
    )


@pytest.mark.parametrize("name", ["all.parquet", "all.csv"])
def test_duckdb_tells_a_nan_from_what_was_not_measured_across_runs(tmp_path, name):
    write_run(tmp_path / "runs/own", [[1.0], [np.nan]])
    write_log(tmp_path / "runs/other", {"mine/w": [2.0]})
    write_log(tmp_path / "runs/plain", {"loss": [2.0]})
    result = run_export(
        tmp_path / "runs", "-o", tmp_path / name, "--tag", "mine/<var>", "--tag", "x"
    )

    query = f"select run, step, isnan(norm), max_abs is null from '{tmp_path / name}'"
    assert duckdb.sql(query).fetchall() == [
        ("other", 0, False, True),
        ("own", 0, False, False),
        ("own", 1, True, True),
    ]
    assert "plain has no stats by variable" in result.stderr


def test_a_stat_of_a_failed_gradient_is_nan_and_one_that_was_not_measured_is_null(tmp_path):
    write_run(tmp_path, [[np.nan], [np.nan]])
    run_export(tmp_path, "-o", tmp_path / "a.parquet")
    detail_step, other = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert np.isnan([detail_step["mean_abs"], detail_step["max_abs"], other["rms"]]).all()
    assert {other[name] for name in DETAIL_STATS} == {None}


@pytest.mark.parametrize("name", ["all.parquet", "all.csv"])
def test_the_steps_of_several_tools_go_into_one_table(tmp_path, name):
    write_run(tmp_path / "runs/own", [[3.0, 4.0], [np.nan, 1]], loss=np.array([2, np.nan]))
    write_log(tmp_path / "runs/other", {"loss": [5.0]})
    run_export(tmp_path / "runs", "-o", tmp_path / name, "--table", "steps")

    table = duckdb.sql(f"select * from '{tmp_path / name}'")
    assert table.columns == ["run", *gw.open_run(tmp_path / "runs/own").steps()]
    rows = table.select("run, step, outcome, global_norm::text, loss::text, loss_scale").fetchall()
    assert rows == [
        ("other", 0, None, None, "5.0", None),
        ("own", 0, "applied", "5.0", "2.0", None),
        ("own", 1, "applied", "nan", "nan", None),
    ]


def test_activations_are_chosen_by_layer_and_a_run_without_them_is_named(tmp_path):
    attempt = Attempt(tmp_path / "runs/probed").phase(steady(10))
    write_probes(attempt, [0, 5], np.array([[1, 2], [3, np.nan]]), ["stem", "head"])
    write_run(tmp_path / "runs/bare", steady(10))
    options = tmp_path / "runs", "-o", tmp_path / "a.parquet", "--table", "activations", "--match"

    assert "bare has no probes" in run_export(*options, "head").stderr
    query = f"select run, step, layer, rms::text, max_logit, finite from '{tmp_path}/a.parquet'"
    assert duckdb.sql(query).fetchall() == [
        ("probed", 0, "head", "2.0", None, True),
        ("probed", 5, "head", "nan", None, False),
    ]
    assert "none of 2 layers" in run_export(*options, "tail").stderr


def test_a_long_run_is_written_in_parts(tmp_path):
    write_run(tmp_path, steady(1500, 300))
    run_export(tmp_path, "-o", tmp_path / "a.parquet")
    metadata = pyarrow.parquet.read_metadata(tmp_path / "a.parquet")
    assert (metadata.num_rows, metadata.num_row_groups > 2) == (450_000, True)


def test_options_choose_the_variables_the_tap_and_superseded_steps(tmp_path):
    for _ in range(2):
        write_run(tmp_path, np.ones((1, 2)), chain=[gw.ScaleGradient((".*", 3))])
    run_export(
        tmp_path, "-o", tmp_path / "a.csv", "--match", ".*bias", "--at", "applied", "--superseded"
    )
    assert pd.read_csv(tmp_path / "a.csv")[["norm", "attempt"]].values.tolist() == [[3, 0], [3, 1]]


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=SUM(A1)", "+1", "-1", "@a", 'a,"b"\n=c']
    write_run(tmp_path / "=run", steady(1, 5), names=names)
    run_export(tmp_path, "-o", tmp_path / "a.csv")
    run_export(tmp_path, "-o", tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["variable"] for row in rows] == [f"'{name}" for name in names[:4]] + names[4:]
    assert rows[0]["run"] == "'=run"
    assert pd.read_parquet(tmp_path / "a.parquet")["variable"].tolist() == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing\x1b[2J", "-o", "old.csv"], r"missing\x1b[2J does not exist"),
        (["empty", "-o", "old.csv"], "no event files"),
        (["run", "-o", "a.xlsx"], ".parquet or .csv"),
        (["run", "-o", "missing/a.csv"], "folder that exists"),
        (["run", "-o", "~no-such-user/a.csv"], "folder that exists"),
        (["run", "-o", "old.csv", "--at", "nowhere"], "no tap named"),
        (["run", "-o", "old.csv", "--match", "("], "not a valid regular expression"),
        (["run", "-o", "old.csv", "--match", "kernel"], "none of 4 variables"),
        (["run", "-o", "new.parquet", "--match", ".*/W"], "try '.*/kernel'"),
        ([".", "-o", "old.csv", "--match", ".*/W"], "try '.*/kernel'"),
        (["run", "-o", "old.csv", "--match", "dense_0/bias"], "have no gradient"),
        (["run", "-o", "old.csv", "--table", "steps", "--at", "raw"], "Leave out --at"),
        (["run", "-o", "old.csv", "--table", "steps", "--match", "a"], "Leave out --match"),
        (["run", "-o", "old.csv", "--table", "activations"], "No layers were probed"),
        (["plain", "-o", "old.csv"], "--tag 'norms/<var>'"),
    ],
)
def test_bad_input_gets_one_line_and_harms_no_file(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    norms = steady()
    norms[:, 1] = ABSENT
    write_run(tmp_path / "run", norms)
    write_log(tmp_path / "plain", {"loss": [2.0]})
    (tmp_path / "empty").mkdir()
    (tmp_path / "old.csv").write_text("kept")
    result = run_export(*arguments)

    [line] = result.stderr.splitlines()
    assert (result.exit_code, message in line) == (2, True)
    assert {path.name for path in tmp_path.iterdir()} == {"empty", "old.csv", "plain", "run"}
    assert (tmp_path / "old.csv").read_text() == "kept"


def test_a_pattern_is_mended_in_the_words_of_the_runs_framework(tmp_path):
    write_run(tmp_path / "run", steady(), libraries=["jax"])
    result = run_export(tmp_path / "run", "-o", tmp_path / "a.csv", "--match", ".*/W")
    assert "Flax calls these 'kernel'" in result.stderr
