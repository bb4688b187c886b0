"""Clips, scales, patterns and chains that change."""

import numpy as np
import pytest

import gradwatch as gw
from gradwatch.chain.plan import Rule, Stage
from gradwatch.checks.rules.clipping import suggested_clip
from gradwatch.events.manifest import OptimizerInfo
from tests.checks.answers import alarms, flat, notes
from tests.synthetic import Attempt, steady, write_run


def test_the_suggested_clip_leaves_nine_steps_in_ten_alone():
    assert suggested_clip([*range(1, 101), np.nan, np.inf, 0]) == 90
    assert suggested_clip([np.nan, 0]) is None


def test_a_tight_clip_is_the_one_finding_and_its_suggestion_cures_it(recorded):
    scale = gw.ScaleGradient((".*", 10))
    [finding] = recorded(steady(), chain=[scale, gw.GlobalNormClip(1e-4)], loss=flat())
    assert (finding.kind, finding.severity, finding.stage) == ("always_clipped", "warning", 1)
    clip = finding.evidence["suggested_clip"]
    assert clip == pytest.approx(np.percentile(10 * np.linalg.norm(steady(), axis=1), 90), rel=0.03)
    assert recorded(steady(), chain=[scale, gw.GlobalNormClip(clip)]) == []


def test_a_clip_by_variable_names_only_those_that_it_cuts(recorded):
    norms = steady() * [1, 1, 20, 1]
    [finding] = recorded(norms, chain=[gw.NormClip(2)], after={0: np.minimum(norms, 2)})
    assert finding.variables == ["dense_1/kernel"]
    assert 20 < finding.evidence["suggested_clip"] < 25


def test_another_tools_clip_shows_in_its_two_norms(logged):
    norms = steady(100, 1)[:, 0]
    series = {"grad_norm": norms, "clipped_gradient": np.minimum(norms, 0.25)}
    assert alarms(logged(series)) == [("always_clipped", 0)]


@pytest.mark.parametrize(
    ("name", "config", "cancels"),
    [
        ("Adam", {"epsilon": 1e-7}, True),
        ("RMSPropOptimizer", {}, True),
        ("Lion", {}, True),
        ("Adam", {"epsilon": 1.0}, False),
        ("SGD", {}, False),
    ],
)
def test_a_scale_is_cancelled_where_the_optimizer_normalises(recorded, name, config, cancels):
    chain = [gw.ScaleGradient([("dense_0/.*", 0.1), (".*", 1)])]
    findings = recorded(steady(), chain=chain, optimizer=OptimizerInfo(name, config))
    assert alarms(findings) == [("scale_cancelled", 0)] * cancels
    for finding in findings:
        assert finding.variables == ["dense_0/kernel", "dense_0/bias"]
        # A v1 optimizer refuses ScaleUpdate.
        is_v1 = name.endswith("Optimizer")
        assert ("ScaleUpdate([('dense_0/.*', 0.1)])" in finding.advice) != is_v1
        assert ("an optimizer and a rate of their own" in finding.advice) == is_v1


def test_patterns_with_no_effect_are_reported_once_with_the_fix(tmp_path):
    chain = [gw.ScaleGradient([(".*/W", 2), ("dense.*", 0.5), ("dense_1/bias", 3)])]
    Attempt(tmp_path).phase(steady(), chain=chain).phase(steady(), chain=chain)
    unmatched, shadowed = gw.diagnose(gw.open_run(tmp_path))
    assert (unmatched.kind, shadowed.kind) == ("unmatched_pattern", "shadowed_pattern")
    assert "'.*/kernel'" in unmatched.advice
    assert shadowed.variables == ["dense_1/bias"]
    assert "before 'dense.*'" in shadowed.advice


@pytest.mark.parametrize(
    "patterns",
    [
        ["(a|aa)" * 30 + "[bc]"],
        ["(a|a)" * 35 + "[bc]"],
        [f"(a|aa)+[b{number}]" for number in range(1000)],
        ["(" * 12 + "a|aa" + ")+" * 12 + "[bc]"],
        ["a{99999999999999999999}"],
        ["(" * 5000 + "b" + ")" * 5000],
    ],
    ids=["branches", "equal branches", "many", "nested", "count", "deep"],
)
def test_no_pattern_in_a_file_stalls_the_search_for_its_fix(recorded, patterns):
    stage = Stage("Custom", rules=tuple(Rule(pattern, matched=False) for pattern in patterns))
    findings = recorded(steady(20, 1), names=["a" * 100], chain=[stage])
    assert {finding.kind for finding in findings} == {"unmatched_pattern"}


def test_a_pattern_may_wait_for_layers_to_be_unfrozen(tmp_path):
    chain = [gw.ScaleGradient(("dense_1/.*", 0.1))]
    Attempt(tmp_path).phase(steady(100, 2), chain=chain).phase(steady(100, 4), chain=chain)
    findings = gw.diagnose(gw.open_run(tmp_path))
    assert (alarms(findings), notes(findings)) == ([], ["unmatched_pattern"])


@pytest.mark.parametrize(("resumes_at", "severity"), [(100, "warning"), (0, "info")])
def test_a_chain_lost_on_resuming_is_reported(tmp_path, resumes_at, severity):
    write_run(tmp_path, steady(), chain=[gw.GlobalNormClip(5)])
    write_run(tmp_path, steady(), first_step=resumes_at)
    [finding] = gw.diagnose(gw.open_run(tmp_path))
    assert (finding.kind, finding.severity, finding.step) == ("chain_changed", severity, resumes_at)
    assert "GlobalNormClip(global_norm=5.0) was removed" in finding.message
    assert ("resumed" in finding.message) == (resumes_at > 0)


def test_two_chains_that_both_clip_too_much_are_two_findings(tmp_path):
    write_run(tmp_path, steady(), chain=[gw.GlobalNormClip(0.01)])
    write_run(tmp_path, steady(), chain=[gw.GlobalNormClip(0.02)], first_step=100)
    found = [f for f in gw.diagnose(gw.open_run(tmp_path)) if f.kind == "always_clipped"]
    assert [(f.step, f.last_step, f.evidence["threshold"]) for f in found] == [
        (0, 99, 0.01),
        (100, 199, 0.02),
    ]


def test_a_pattern_of_a_jax_run_is_mended_in_the_words_of_flax(recorded):
    [finding] = recorded(steady(), chain=[gw.NormClip(9, ".*/W")], libraries=["jax"])
    assert finding.advice.startswith("Flax calls these 'kernel'")
