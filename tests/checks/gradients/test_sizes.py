"""Spikes, and gradients and updates that are too large or too small."""

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.events.block import ABSENT, Outcome
from tests.checks.answers import alarms, falling, flat, notes
from tests.synthetic import Attempt, steady

FADING = np.repeat([1e-7, 1e-5, 1e-2, 1.0], 2)


def test_spikes_are_one_finding_with_a_clip_that_would_hold_them(recorded):
    norms = steady(600)
    norms[[200, 450], 2] = 300
    [finding] = recorded(norms, batch=np.arange(600) % 250, epoch=np.arange(600) // 250)
    assert (finding.kind, finding.severity, finding.step) == ("spike", "warning", 200)
    assert (finding.variables, finding.evidence["spikes"]) == (["dense_1/kernel"], 2)
    assert "all at batch 200" in finding.message
    ordinary = np.linalg.norm(norms[:200], axis=1)
    assert np.median(ordinary) < finding.evidence["suggested_clip"] < ordinary.max()


def test_a_spike_that_the_clip_held_is_info(recorded):
    norms = steady(300)
    norms[200] *= 100
    findings = recorded(norms, chain=[gw.GlobalNormClip(3)], loss=falling(300))
    assert (alarms(findings), notes(findings)) == ([], ["spike"])


@pytest.mark.parametrize("seed", range(5))
def test_long_tailed_noise_has_no_spike(recorded, seed):
    noise = np.random.default_rng(seed).lognormal(0, 1.5, (5000, 1))
    assert alarms(recorded(steady(5000) * noise)) == []


def test_a_small_last_batch_is_no_alarm(recorded):
    norms = steady(300)
    norms[49::50] *= 15
    assert alarms(recorded(norms, batch=np.arange(300) % 50, epoch=np.arange(300) // 50)) == []


def test_a_new_phase_has_new_baselines(tmp_path):
    Attempt(tmp_path).phase(steady(200, 2) / 100).phase(steady(200, 6) * 20)
    assert gw.diagnose(gw.open_run(tmp_path)) == []


def test_each_of_another_tools_networks_is_checked(logged):
    critic = steady(200, 1)[:, 0]
    critic[150] = 500
    [finding] = logged({"grad_norm_g": steady(200, 1)[:, 0], "grad_norm_d": critic})
    assert (finding.kind, finding.step, finding.tag) == ("spike", 150, "grad_norm_d")


@pytest.mark.parametrize("rate", [1.1, 2.0, 1e3])
def test_growth_comes_before_the_nan_that_it_causes(recorded, rate):
    with np.errstate(over="ignore"):
        norms = steady(400) * rate ** np.maximum(0, np.arange(400) - 50)[:, None]
    norms[(norms > 1e12).any(axis=1)] = np.nan
    cause, effect = recorded(norms)
    assert (cause.kind, effect.kind, effect.follows) == ("exploding", "non_finite", "exploding")
    assert cause.severity == "error"
    assert 50 <= cause.step <= 60


def test_a_burst_of_a_few_steps_is_a_spike(recorded):
    norms = steady(300)
    norms[200:207] *= 1e4
    assert alarms(recorded(norms)) == [("spike", 200)]


def test_a_layer_behind_one_that_starts_at_zero_is_given_time(recorded):
    norms = steady(40)
    norms[:, :2] *= 1e-5 * np.arange(40)[:, None]
    assert recorded(norms, loss=flat(40)) == []


def test_leaving_a_plateau_is_no_explosion(recorded):
    norms = steady(200) * np.geomspace(1e-3, 3, 200)[:, None]
    assert alarms(recorded(norms, loss=falling(200))) == []


def test_a_huge_norm_is_an_alarm_unless_large_targets_explain_it(recorded):
    assert recorded(steady() * 1e6, loss=falling() * 1e10, details={"update_norm": 0.01}) == []
    amplified = steady() * [1e7, 1e5, 1e3, 1]
    [finding] = recorded(amplified, loss=flat() * 1e6, details={"update_norm": 0.01})
    assert (finding.kind, finding.variables) == ("exploding", ["dense_0/kernel"])


def test_the_most_starved_layer_comes_first(recorded):
    [finding] = recorded(steady(100, 8) * FADING, loss=flat())
    assert (finding.kind, finding.severity, finding.step) == ("vanishing", "warning", 0)
    assert finding.variables == ["dense_0/kernel", "dense_0/bias", "dense_1/kernel", "dense_1/bias"]
    assert finding.evidence["share_of_strongest"] == pytest.approx(1e-7, rel=0.2)


def test_vanishing_shows_in_another_tools_sparse_log(logged):
    series = {
        f"grad_norm/fc{i}.weight": dict.fromkeys([0, 50, 100], FADING[2 * i]) for i in range(4)
    }
    assert alarms(findings := logged(series)) == [("vanishing", 0)]
    assert findings[0].variables[0] == "fc0.weight"


@pytest.mark.parametrize(
    "sizes",
    [
        {"conv/kernel": 1, "conv/bias": 1e-8, "norm/gamma": 1, "head/kernel": 1},
        {"a/query/kernel": 1e-5, "a/key/kernel": 1e-5, "a/key/bias": 1e-11, "a/value/kernel": 1},
        {"stem/kernel": 1, "up/kernel": 1e-6, "down/kernel": 1e-6, "head/kernel": 1},
    ],
)
def test_what_is_small_by_construction_does_not_vanish(recorded, sizes):
    assert recorded(steady() * list(sizes.values()), names=list(sizes), loss=flat()) == []


def test_a_tiny_gradient_is_a_fault_unless_the_model_converged(recorded):
    assert alarms(recorded(steady() * 1e-9, loss=flat())) == [("vanishing", 0)]
    fading = steady() * np.geomspace(1, 1e-16, 100)[:, None]
    assert alarms(recorded(fading, loss=falling(end=1e-9))) == []


def test_dead_layers_are_listed_from_the_output_side(recorded):
    norms = steady(300, 6)
    norms[123:, :4] = 0
    [finding] = recorded(norms, loss=flat(300), block_steps=7)
    assert (finding.kind, finding.severity, finding.step) == ("dead", "warning", 123)
    assert finding.variables == ["dense_1/kernel", "dense_1/bias", "dense_0/kernel", "dense_0/bias"]
    assert "'dense_1'" in finding.advice


def test_zeros_at_the_start_or_between_turns_are_not_death(recorded):
    norms = steady(300, 6)
    norms[:20, :2] = 0
    norms[np.arange(300) % 30 > 0, 2:4] = 0
    assert alarms(recorded(norms)) == []


def test_a_loss_of_zero_explains_a_gradient_of_zero(recorded):
    fitted = np.arange(100) >= 60
    findings = recorded(steady() * ~fitted[:, None], loss=falling() * ~fitted)
    assert (alarms(findings), notes(findings)) == ([], ["dead"])


def test_only_a_variable_that_never_has_a_gradient_is_reported(recorded):
    norms = steady()
    norms[:, 0] = norms[::2, 2] = ABSENT
    [finding] = recorded(norms)
    assert (finding.kind, finding.variables) == ("no_gradient", ["dense_0/kernel"])


@pytest.mark.parametrize(("update", "words"), [(3.0, "too large"), (1e-7, "too small")])
def test_updates_out_of_proportion_matter_if_the_loss_does_not_fall(recorded, update, words):
    [finding] = recorded(steady(), loss=flat(), details={"update_norm": update, "weight_norm": 4})
    assert (finding.kind, finding.severity) == ("update_ratio", "warning")
    assert words in finding.message
    assert finding.evidence["update_ratio"] == pytest.approx(update / 4)
    assert alarms(recorded(steady(), loss=falling(), details={"update_norm": update})) == []


def test_steps_that_only_accumulate_have_no_update_to_judge(recorded):
    outcome = np.where(np.arange(100) % 2, Outcome.APPLIED, Outcome.ACCUMULATED)
    assert recorded(steady(), loss=flat(), outcome=outcome, details={"update_norm": 0}) == []


def test_a_run_that_is_still_warming_up_is_left_alone(recorded):
    rates = np.linspace(0, 1e-7, 100)
    assert recorded(steady(), loss=flat(), learning_rate=rates, details={"update_norm": 1e-7}) == []


def test_too_large_in_one_phase_does_not_hide_too_small_in_the_next(tmp_path):
    attempt = Attempt(tmp_path)
    for update in (2.0, 1e-7):
        attempt.phase(steady(), loss=flat(), details={"update_norm": update})
    findings = gw.diagnose(gw.open_run(tmp_path))
    assert alarms(findings) == [("update_ratio", 0), ("update_ratio", 100)]


@pytest.mark.parametrize("kind", ["spike", "exploding"])
def test_advice_names_our_clip_only_for_our_own_runs(recorded, logged, kind):
    norms = steady(300, 1)
    if kind == "spike":
        norms[200] *= 500
    else:
        norms[200:, 0] *= np.geomspace(1, 1e6, 100)
    [own], [other] = recorded(norms), logged({"grad_norm": norms[:, 0]})
    clip = own.evidence["suggested_clip"]
    assert own.kind == other.kind == kind
    assert f"try GlobalNormClip({clip:g})" in own.advice
    assert f"try clipping the global norm at {clip:g}" in other.advice


def test_advice_on_another_tools_updates_names_no_processor(logged):
    updates = {"a.weight": 0.5, "b.weight": 1e-3, "c.weight": 1e-3}
    series = {f"step/{name}": [size] * 30 for name, size in updates.items()}
    norms = steady(30, 1)[:, 0]
    series |= {f"{what}/{name}": norms for what in ("grad_norm", "size") for name in updates}
    [finding] = logged(series, tags=["step/<var>=update_norm", "size/<var>=weight_norm"])
    assert (finding.kind, finding.variables) == ("update_ratio", ["a.weight"])
    assert "ScaleUpdate" not in finding.advice


def test_the_step_before_a_nan_in_the_first_epoch_is_not_taken_for_its_last(recorded):
    norms = steady()
    norms[59] *= 20
    norms[60:] = np.nan
    findings = recorded(norms, epoch=0, batch=np.arange(100))
    assert alarms(findings) == [("spike", 59), ("non_finite", 60)]
    assert "last batch" not in findings[0].advice
