import numpy as np
import pytest

import gradwatch as gw
from gradwatch.events.block import ABSENT
from gradwatch.runs import overview
from gradwatch.runs.reduce.streaming import chain_norms, joint_norms, stream
from tests.synthetic import Attempt, layer_names, steady, write_log, write_run


def joined(chunks, field="values"):
    return np.concatenate([getattr(chunk, field) for chunk in chunks])


def test_a_long_run_comes_in_bounded_chunks_in_step_order(tmp_path):
    norms = steady(2000, 300)
    write_run(tmp_path, norms, chain=[gw.ScaleGradient((".*", 2))])
    chunks = list(stream(gw.open_run(tmp_path), at=1))
    assert max(chunk.values.size for chunk in chunks) < norms.size / 2
    np.testing.assert_array_equal(joined(chunks), 2 * norms)
    np.testing.assert_array_equal(joined(chunks, "steps"), np.arange(2000))


def test_chunks_have_the_same_columns_in_every_phase(tmp_path):
    Attempt(tmp_path).phase([[np.nan]], names=["head"]).phase([[1, ABSENT]], names=["base", "head"])
    run = gw.open_run(tmp_path)
    chunks = list(stream(run, variables=["head", "base"]))
    assert joined(chunks, "measured").tolist() == [[True, False], [False, True]]
    assert joined(chunks, "non_finite").tolist() == [[True, False], [False, False]]
    assert joined(stream(run, phase=1), "steps").tolist() == [1]


def test_a_detail_stat_has_rows_for_detail_steps(tmp_path):
    write_run(tmp_path, steady(35, 2), details={"update_norm": 1, "weight_norm": [4, 0]})
    [chunk] = stream(gw.open_run(tmp_path), "update_ratio", steps=range(5, 30))
    assert chunk.steps.tolist() == [10, 20]
    np.testing.assert_array_equal(chunk.values, [[0.25, np.nan]] * 2)


def test_another_tools_run_streams_too(tmp_path):
    write_log(tmp_path, {"grad_norm/a": [1.0, 2.0], "grad_norm/b": {1: np.inf}})
    run = gw.open_run(tmp_path)
    np.testing.assert_array_equal(joined(stream(run)), [[1, np.nan], [2, np.inf]])
    assert not joined(stream(run, "update_norm"), "measured").any()
    with pytest.raises(ValueError, match="no stat named 'size'"):
        next(stream(run, "size"))


def test_the_chain_shows_which_stage_spread_a_nan_even_in_an_abandoned_attempt(tmp_path):
    norms = steady(30)
    norms[20, 1] = np.nan
    Attempt(tmp_path).phase(norms, chain=[gw.ScaleGradient((".*", 2)), gw.GlobalNormClip(1)]).audit(
        20, layer_names(4)
    )
    write_run(tmp_path, steady(30))
    run = gw.open_run(tmp_path)
    outline = overview.outline(run)
    found = chain_norms(run, outline.phases[0], range(19, 21))
    assert np.isnan(found.values).sum(axis=2).tolist() == [[0, 1], [0, 1], [0, 4]]
    assert [audit.step for audit in outline.audits[0]] == [20]


def test_a_sample_of_histograms_spans_the_run(tmp_path):
    write_run(tmp_path, steady(1001))
    run = gw.open_run(tmp_path)
    sample = overview.sampled_histograms(run, "dense_0/bias", limit=3)
    assert sample.equals(run.histograms("dense_0/bias", steps=range(0, 1001, 500)))
    assert len(sample) == 3 * 32


def test_joint_norms_follow_the_variables_the_position_and_new_steps(tmp_path):
    attempt = Attempt(tmp_path).phase(
        [[3, 4, 12], [ABSENT, ABSENT, 1], [ABSENT, 2, 1]],
        names="abc",
        chain=[gw.ScaleGradient((".*", 2))],
    )
    run = gw.open_run(tmp_path)

    def norms(position, variables):
        parts = joint_norms(run, overview.outline(run).phases[0], position, tuple(variables))
        return {step: norm for part in parts for step, norm in zip(*part, strict=True)}

    assert norms(0, "ab") == {0: 5, 2: 2}
    assert norms(1, "ab") == {0: 10, 2: 4}
    assert norms(0, "c") == {0: 12, 1: 1, 2: 1}
    attempt.steps([[6, 8, 1]])
    run.refresh()
    assert norms(0, "ab") == {0: 5, 2: 2, 3: 10}
