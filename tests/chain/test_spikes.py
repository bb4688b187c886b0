"""The rule of `SkipSpikes`, on series of norms."""

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.chain.spikes import fresh_memory, judge

STEPS = np.arange(600)


def skips(norms, **options):
    stage = gw.SkipSpikes(**options)
    memory, found = fresh_memory(stage), []
    for step, norm in enumerate(np.float32(norms)):
        is_spike, memory = judge(np, stage, memory, norm)
        found += [step] * bool(is_spike)
    return found


def noisy(level=1.0):
    return level * np.random.default_rng(0).lognormal(0, 0.2, len(STEPS))


def times(factor, steps):
    return noisy(np.where(np.isin(STEPS, steps), factor, 1))


HEALTHY = {
    "a warm-up": noisy(np.minimum(1e-4 * 1.3 ** np.minimum(STEPS, 50), 1)),
    "zeros at first": noisy(STEPS >= 30),
    "a hinge at zero": noisy((STEPS < 100) | (STEPS % 150 == 0)),
    "a last batch that stays as the rest converge": noisy(
        np.where(STEPS % 140 == 139, 2, 0.99**STEPS + 0.001)
    ),
    "a blip after converging": noisy(np.where(STEPS == 500, 0.05, 0.95**STEPS + 1e-7)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_training_loses_no_step(name):
    assert skips(HEALTHY[name]) == []


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize(
    "garbage", [[5], [5, 6, 7, 9, 11], [200, 203, 590], [*range(300, 310)], [*range(8, 600, 8)]]
)
def test_garbage_is_skipped_early_in_a_row_and_again(garbage, scale):
    assert skips(scale * times(30, garbage)) == garbage


@pytest.mark.parametrize("first", [0, 3, 50])
def test_a_huge_spike_does_not_hide_a_smaller_one(first):
    norms = times(30, [60])
    norms[first] = 1e9
    assert skips(norms) == [50] * (first == 50) + [60]


@pytest.mark.parametrize(("window", "most"), [(100, 10), (1, 1), (8, 50)])
def test_a_lasting_level_is_accepted_and_then_guarded(window, most):
    norms = times(1000, STEPS[200:])
    norms[400] *= 100
    assert skips(norms, window=window, max_consecutive=most) == [*range(200, 200 + most), 400]


def test_a_level_on_every_other_step_is_accepted_too():
    assert 0 < max(skips(times(1000, STEPS[200::2]))) < 400


def test_the_guard_is_back_after_a_high_level_has_passed():
    norms = times(1000, STEPS[100:115])
    norms[300] = 3000
    assert skips(norms) == [*range(100, 110), 300]


@pytest.mark.parametrize("odd", [np.nan, np.inf, 0])
def test_a_norm_that_says_nothing_is_no_spike_and_is_forgotten(odd):
    norms = times(30, [400])
    norms[100:400] = odd
    assert skips(norms) == [400]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"factor": 1}, "above 1"), ({"window": 0}, "at least 1"), ({"factor": np.inf}, "finite")],
)
def test_a_bad_setting_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        gw.SkipSpikes(**options)


def test_only_a_clip_of_every_variable_hides_spikes():
    names = ["a/kernel", "b/kernel"]
    gw.explain([gw.NormClip(1, "a/.*"), gw.SkipSpikes(), gw.GlobalNormClip(1)], names)
    with pytest.warns(gw.GradWatchWarning, match="after GlobalNormClip, which hides spikes"):
        gw.explain([gw.GlobalNormClip(1), gw.SkipSpikes()], names)
