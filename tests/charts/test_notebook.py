import subprocess
import sys

import numpy as np
import pytest

import gradwatch as gw
from gradwatch import charts
from gradwatch.events.block import ABSENT
from tests.synthetic import Attempt, steady, tf2_histogram, write_log, write_run

NORMS = steady(100, 6)


@pytest.fixture
def run(tmp_path):
    chain = [
        gw.ScaleGradient([(".*/bias", 2), ("dense_0/.*", 0)], verbose=False),
        gw.GlobalNormClip(3),
    ]
    return gw.open_run(write_run(tmp_path / "first", NORMS, chain=chain).parent)


def by_name(figure):
    return {trace.name: trace for trace in figure.data}


def test_the_global_norm_is_drawn_before_and_after_the_chain(run):
    figure = charts.global_norm(run, steps=range(10, 30))
    raw = np.linalg.norm(NORMS[10:30], axis=1)
    applied = np.minimum(3, np.linalg.norm(NORMS[10:30] * [0, 2, 1, 2, 1, 2], axis=1))
    np.testing.assert_allclose(by_name(figure)["before the chain"].y, raw)
    np.testing.assert_allclose(by_name(figure)["after the chain"].y, applied)
    assert [shape.y0 for shape in figure.layout.shapes] == [3]


def test_a_clip_that_seldom_acts_is_a_dot_for_each_time(tmp_path):
    norms = steady()
    norms[[30, 70]] *= 10
    run = gw.open_run(write_run(tmp_path, norms, chain=[gw.GlobalNormClip(5)]).parent)
    dots = by_name(charts.global_norm(run))["after the chain"]
    assert (dots.mode, list(dots.x)) == ("markers", [30, 70])


def test_a_short_run_has_a_cell_for_each_value_in_depth_order(run):
    [cells] = charts.heatmap(run, ".*/kernel").data
    assert list(cells.y) == ["dense_0/kernel", "dense_1/kernel", "dense_2/kernel"]
    np.testing.assert_array_equal(cells.z, NORMS[:, ::2].T)


def test_the_depth_profile_takes_the_nearest_measured_step(run):
    np.testing.assert_array_equal(
        by_name(charts.depth_profile(run, step=42))["bias"].y, NORMS[42, 1::2]
    )
    assert "at step 40" in charts.depth_profile(run, stat="max_abs", step=42).layout.title.text
    assert "at step 99" in charts.depth_profile(run).layout.title.text


def test_the_rule_matrix_tells_hit_shadowed_dropped_and_unmatched_apart(run):
    [cells] = charts.rule_matrix(run, "dense_[01]/.*").data
    assert [list(row[:2]) for row in cells.text] == [
        ["", "dropped"],
        ["\N{MULTIPLICATION SIGN}2, 100%", "shadowed"],
        ["", ""],
        ["\N{MULTIPLICATION SIGN}2, 100%", ""],
    ]


def test_a_distribution_puts_the_elements_where_they_were(tmp_path):
    random = np.random.default_rng(0)
    series = {"grads/w": [tf2_histogram(random.normal(mean, 0.1, 5000)) for mean in (-1, 2)]}
    figure = charts.distribution(gw.open_run(write_log(tmp_path, series).parent), "w")
    edges, shares = figure.data[0].y, np.nan_to_num(figure.data[0].z)
    np.testing.assert_allclose((edges[1:] + edges[:-1]) / 2 @ shares, [-1, 2], atol=0.05)


def test_estimates_are_labelled(tmp_path):
    series = {"grads/w": [tf2_histogram(np.arange(9.0))] * 3}
    run = gw.open_run(write_log(tmp_path, series).parent)
    for draw in (charts.global_norm, charts.heatmap, charts.variable_lines, charts.depth_profile):
        assert "(estimated)" in draw(run).layout.title.text


def test_runs_are_compared_even_if_they_share_a_name(run, tmp_path):
    other = gw.open_run(write_run(tmp_path / "again" / "first", NORMS * 4).parent)
    theirs, ours = charts.compare([run, other], "dense_1/bias").data
    np.testing.assert_array_equal(theirs.y, 4 * ours.y)
    assert len(charts.compare([run, other]).data) == 2
    with pytest.raises(TypeError, match="a list of runs"):
        charts.compare(run)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [0, np.nan, np.inf, ABSENT, 1e-38, 1e37])
@pytest.mark.parametrize("shape", [(1, 1), (700, 3)])
def test_every_chart_copes_with_degenerate_values(tmp_path, value, shape):
    write_run(tmp_path, np.full(shape, value, float), chain=[gw.GlobalNormClip(1)])
    assert_all_draw(gw.open_run(tmp_path), "dense_0/kernel")


def test_every_chart_copes_with_a_run_that_has_no_steps_or_no_gradients(tmp_path):
    Attempt(tmp_path / "empty")
    write_log(tmp_path / "plain", {"loss": [1, 2]})
    for run in gw.find_runs(tmp_path):
        assert_all_draw(run)
        assert not charts.heatmap(run).data


def assert_all_draw(run, variable=None):
    draws = [charts.global_norm, charts.heatmap, charts.variable_lines, charts.depth_profile]
    figures = [draw(run) for draw in (*draws, charts.rule_matrix)] + [charts.compare([run])]
    figures += [charts.distribution(run, variable)] if variable else []
    for figure in figures:
        assert figure.layout.title.subtitle.text
        assert figure.to_json()


@pytest.mark.parametrize(
    ("draw", "error", "words"),
    [
        (lambda run: charts.heatmap(run.path), TypeError, "open_run"),
        (lambda run: charts.heatmap(run, ".*/W"), ValueError, r"try '\.\*/kernel'"),
        (lambda run: charts.heatmap(run, stat="size"), ValueError, "no stat named"),
        (lambda run: charts.heatmap(run, at="late"), ValueError, "no tap named"),
        (lambda run: charts.heatmap(run, pool="mean"), ValueError, "'max' or 'min'"),
        (lambda run: charts.global_norm(run, steps=(1, 5)), TypeError, "must be a range"),
        (lambda run: charts.distribution(run, "dense_0"), ValueError, "nearest names"),
        (lambda run: charts.compare([run], "nothing"), ValueError, "None of these runs"),
        (lambda run: charts.compare([run], "dense_0/bias", stat="x"), ValueError, "no stat named"),
        (lambda run: charts.compare([]), ValueError, "no run to compare"),
    ],
)
def test_a_mistake_gets_a_message(run, draw, error, words):
    with pytest.raises(error, match=words):
        draw(run)


def test_charts_need_neither_streamlit_nor_tensorflow():
    code = (
        "import sys, gradwatch.charts; sys.exit(bool({'streamlit', 'tensorflow'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("library", "name"), [("jax", "Flax"), ("keras", "Keras")])
def test_a_pattern_is_mended_in_the_words_of_the_runs_framework(tmp_path, library, name):
    run = gw.open_run(write_run(tmp_path, NORMS, libraries=[library]).parent)
    with pytest.raises(ValueError, match=f"{name} calls these 'kernel'"):
        charts.heatmap(run, ".*/W")
    with pytest.warns(gw.GradWatchWarning, match=f"{name} calls these 'kernel'"):
        run.stats(".*/W")
