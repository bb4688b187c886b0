"""One step among thousands, in one variable among hundreds, still gets pixels of its own."""

import numpy as np
import pytest

import gradwatch as gw
from gradwatch import charts
from gradwatch.events.block import ABSENT
from tests.synthetic import steady, write_log, write_run

PLOT_WIDTH = 600


def trace(figure, name):
    return next(trace for trace in figure.data if trace.name == name)


def covers(figure, cells, step):
    """Whether one of the marked columns holds `step`, and is at least a pixel wide."""
    edges = np.asarray(figure.data[0].x)
    column = np.searchsorted(edges, step) - 1
    pixels = np.diff(edges)[column] / np.ptp(edges) * PLOT_WIDTH
    return cells[:, column].any() and pixels >= 1


@pytest.mark.parametrize("step", [0, 1, 7777, 19_998, 19_999])
def test_a_spike_and_a_nan_survive_in_every_chart(tmp_path, step):
    norms = steady(20_000, 120)
    norms[step, 57], norms[19_999 - step, 3] = 4096, np.nan
    run = gw.open_run(write_run(tmp_path, norms, block_steps=2000, detail_every=5000).parent)

    heatmap = charts.heatmap(run)
    assert covers(heatmap, heatmap.data[0].customdata == 4096, step)
    assert covers(heatmap, trace(heatmap, "NaN or Inf").z == 1, 19_999 - step)
    whole = charts.global_norm(run)
    assert max(np.nanmax(line.y) for line in whole.data) == pytest.approx(4096, rel=1e-4)
    assert list(trace(whole, "NaN or Inf").x) == [19_999 - step]
    assert max(len(line.x) for line in whole.data) < 1000
    lines = charts.variable_lines(run, "dense_(28|1)/bias")
    assert np.nanmax(trace(lines, "dense_28/bias").y) == 4096
    assert abs(trace(lines, "NaN or Inf in dense_1/bias").x[0] - (19_999 - step)) < 100


def test_unevenly_logged_steps_leave_no_column_too_thin_to_see(tmp_path):
    values = dict.fromkeys([*range(100), 50_000, 100_000], 1.0) | {40: 1000.0}
    heatmap = charts.heatmap(gw.open_run(write_log(tmp_path, {"grad_norm/w": values}).parent))
    assert covers(heatmap, heatmap.data[0].customdata == 1000, 40)


def test_a_lone_nan_is_marked_beside_a_long_stretch_of_them(tmp_path):
    norms = steady(10_000)
    norms[1234, 0] = norms[5000:] = np.nan
    marks = trace(charts.global_norm(gw.open_run(write_run(tmp_path, norms).parent)), "NaN or Inf")
    assert list(marks.x[:2]) == [1234, 5000]
    assert len(marks.x) < 50


def test_a_finite_step_between_two_nans_is_a_dot(tmp_path):
    norms = steady(200)
    norms[[99, 101]] = np.nan
    line = charts.variable_lines(gw.open_run(write_run(tmp_path, norms).parent), "dense_0/bias")
    assert list(line.data[0].x[line.data[0].marker.size > 0]) == [100]


def test_zero_absent_and_nan_never_look_alike(tmp_path):
    norms = steady(20) * [1e-4, 1, 1, 1]
    norms[5, 1:] = 0, ABSENT, np.nan
    heatmap = charts.heatmap(gw.open_run(write_run(tmp_path, norms).parent))
    painted = np.array([~np.isnan(layer.z[:, 5]) for layer in heatmap.data])
    assert [layer.name for layer in heatmap.data] == [None, "exactly zero", "NaN or Inf"]
    assert painted.astype(int).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]


def test_pooling_by_minimum_keeps_a_brief_collapse(tmp_path):
    norms = steady(5000)
    norms[3210, 2] = 2.0**-30
    run = gw.open_run(write_run(tmp_path, norms).parent)
    assert np.nanmin(charts.heatmap(run, pool="min").data[0].customdata) == 2.0**-30
    assert np.nanmin(charts.heatmap(run).data[0].z) > 0.5
