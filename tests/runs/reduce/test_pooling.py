import numpy as np
import pytest

import gradwatch as gw
from gradwatch.events.block import ABSENT
from gradwatch.runs import cache
from gradwatch.runs.reduce import pooling
from gradwatch.runs.storage.places import Place
from tests.synthetic import Attempt, layer_names, steady, write_log, write_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A restarted run, in large blocks and then small ones, with NaN, Inf and gaps."""
    folder, random = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    for first_step in (0, 2777):
        norms = steady(4000, 80, seed=first_step)
        odd = random.random(norms.shape) < 0.002
        norms[odd] = random.choice([np.nan, np.inf, ABSENT, 0, 1e6], odd.sum())
        norms[500:900, 3] = ABSENT
        write_run(folder, norms, first_step=first_step, block_steps=7 if first_step else None)
    return gw.open_run(folder)


@pytest.mark.parametrize("stat", ["norm", "max_abs"])
@pytest.mark.parametrize("superseded", [False, True])
@pytest.mark.parametrize(
    ("steps", "buckets"),
    [(None, 600), (None, 20), (range(333, 5001), 100), (range(2700, 2800), 600)],
)
def test_buckets_hold_the_extremes_of_the_full_table(run, stat, superseded, steps, buckets):
    names = layer_names(80)[5:1:-1]
    found = pooling.envelope(
        run, stat, variables=names, steps=steps, buckets=buckets, superseded=superseded
    )

    table = run.stats("|".join(names), steps=steps, superseded=superseded)
    table = table[table["detail"] | (stat == "norm")]
    bucket = np.searchsorted(found.last_steps, table["step"])
    assert len(found.first_steps) <= buckets
    assert (found.first_steps[bucket] <= table["step"]).all()

    def pooled(values, how):
        groups = values.groupby([table["variable"].astype(str), bucket])
        return groups.agg(how).unstack().reindex(names).to_numpy(float)

    finite = table[stat].where(table["finite"])
    np.testing.assert_array_equal(found.high, pooled(finite, "max"))
    np.testing.assert_array_equal(found.low, pooled(finite, "min"))
    np.testing.assert_array_equal(found.non_finite, pooled(~table["finite"], "max") == 1)


def test_part_of_an_envelope_is_the_envelope_of_that_part(run):
    names = ["dense_9/bias", "dense_1/bias"]
    part, alone = pooling.envelope(run).only(names), pooling.envelope(run, variables=names)
    np.testing.assert_equal(vars(part), vars(alone))


def test_a_heatmap_keeps_spikes_dips_nans_and_gaps_apart(tmp_path):
    norms = np.ones((1000, 6))
    norms[10, 0], norms[20, 1], norms[990, 3], norms[:, 4:] = 50, 1e-3, np.inf, ABSENT
    write_run(tmp_path, norms)
    pooled = pooling.envelope(gw.open_run(tmp_path), buckets=3)
    pairs = [pooled.variables[start : start + 2] for start in (0, 2, 4)]
    most, least = (pooling.heatmap(pooled, pairs, pool) for pool in ("max", "min"))

    np.testing.assert_array_equal(most.values, [[50, 1], [1, np.nan], [np.nan, np.nan]])
    assert least.values[0, 0] == pytest.approx(1e-3)
    assert most.non_finite.tolist() == [[False, False], [False, True], [False, False]]
    assert most.measured.tolist() == [[True, True], [True, True], [False, False]]
    assert (most.steps[0, 0], least.steps[0, 0], most.steps[1, 1]) == (10, 20, 990)
    steps, values = pooled.line("dense_0/kernel")
    assert (steps[:2].tolist(), values.tolist()) == ([0, 10], [1, 50, 1])


def test_few_steps_are_drawn_as_they_are_however_far_apart(tmp_path):
    write_log(tmp_path, {"grad_norm/w": {1: 1.0, 2: 2.0, 10**12: 3.0}})
    steps, values = pooling.envelope(gw.open_run(tmp_path)).line("w")
    assert (steps.tolist(), values.tolist()) == ([1, 2, 10**12], [1, 2, 3])


def test_another_filter_reads_nothing_and_new_steps_are_not_hidden_by_the_cache(
    tmp_path, monkeypatch
):
    attempt = Attempt(tmp_path).phase(np.ones((1000, 4)))
    run = gw.open_run(tmp_path)
    pooling.envelope(run, buckets=20)
    with monkeypatch.context() as patch:
        patch.delattr(Place, "read")
        assert pooling.envelope(run, variables=["dense_1/bias"], buckets=30).high.max() == 1
    attempt.steps(np.full((1, 4), 9))
    run.refresh()
    assert pooling.envelope(run, buckets=20).high.max() == 9


def test_the_cache_forgets_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY_BYTES", 25_000)
    computed = []
    for key in "abacab":
        cache.remember(key, lambda key=key: computed.append(key) or bytes(10_000))
    assert computed == list("abcb")


def test_a_thinned_line_keeps_every_lone_spike_dip_and_nan():
    values = np.ones(100_003)
    values[250::1000], values[500::1000], values[750::1000] = 9, 0, np.nan
    kept = pooling.extremes(values)
    assert set(np.flatnonzero(values != 1)) | {0, 100_002} <= set(kept)
    assert len(kept) <= 3 * 600 + 2
