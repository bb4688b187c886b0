import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradwatch as gw
from gradwatch.causes.finding import SEVERITIES
from gradwatch.checks.registry import KINDS
from gradwatch.events.block import ABSENT
from gradwatch.events.manifest import OptimizerInfo
from tests.checks.answers import alarms, flat, incidents, notes
from tests.synthetic import Attempt, steady, write_log, write_run

ROOT = Path(__file__).parents[2]
PUBLIC_LOGS = ROOT.parent / "shared" / "logs"
ODD_NORMS = [0.0, 1e-30, 1e-8, 1.0, 1e6, 1e37, np.inf, np.nan, ABSENT]


def odd_column(random, steps, values):
    """A few stretches, each of one value."""
    picks = random.choice(values, 4)
    return picks[np.sort(random.integers(0, random.integers(1, 5), steps))]


def assert_well_formed(run):
    findings, names = gw.diagnose(run), set(run.variables()["variable"])
    ranks = [SEVERITIES.index(finding.severity) for finding in findings]
    assert ranks == sorted(ranks)
    for place, finding in enumerate(findings):
        assert finding.kind in KINDS
        assert type(finding.step) is int
        assert set(finding.variables) <= names
        assert finding.follows in [None, *(earlier.kind for earlier in findings[:place])]
        assert {type(value) for value in finding.evidence.values()} <= {int, float, str}
        json.dumps(vars(finding))
    assert all(incident.first_step <= incident.last_step for incident in incidents(run))


@pytest.mark.filterwarnings("error::RuntimeWarning:gradwatch.checks")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 3, 11, 60]), st.integers(1, 6))
def test_no_run_is_too_odd_to_check(tmp_path_factory, seed, steps, variables):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("odd")
    chains = [[], [gw.ScaleGradient((".*", 3)), gw.GlobalNormClip(1)]]
    for _ in range(random.integers(1, 3)):
        values = ODD_NORMS[: random.choice([6, 9])]
        write_run(
            folder,
            np.column_stack([odd_column(random, steps, values) for _ in range(variables)]),
            chain=chains[random.integers(2)],
            optimizer=OptimizerInfo("Adam"),
            first_step=random.integers(steps + 1),
            outcome=odd_column(random, steps, [0, 0, 0, 0, 1, 2, 3]),
            loss=odd_column(random, steps, ODD_NORMS),
        )
    assert_well_formed(gw.open_run(folder))


@pytest.mark.filterwarnings("error::RuntimeWarning:gradwatch.checks")
@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_no_log_is_too_patchy_to_check(tmp_path_factory, seed):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("patchy")
    tags = ["loss", "epoch_loss", "grad_norm", "grad_norm_d", "clipped_gradient", "gradient_std/a"]
    tags += ["gradient_mean/a", "grad_norm/a.weight", "grad_norm/b.weight", "grad_norm/b.bias"]
    for attempt in range(random.integers(1, 3)):
        series = {}
        for tag in random.choice(tags, random.integers(len(tags))):
            steps = range(random.integers(5), random.integers(60), random.integers(1, 9))
            values = odd_column(random, len(steps), ODD_NORMS[: random.choice([6, 9])])
            series[str(tag)] = dict(zip(steps, values, strict=True))
        write_log(folder, series, time=1_700_000_000 + attempt)
    assert_well_formed(gw.open_run(folder))


def test_memory_does_not_hold_the_whole_run(tmp_path):
    attempt, part = Attempt(tmp_path), steady(500, 500)
    attempt.phase(part, detail_every=500)
    for _ in range(39):
        attempt.steps(part)
    run = gw.open_run(tmp_path)
    tracemalloc.start()
    findings, peak = gw.diagnose(run), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert findings == []
    assert peak < 40 * part.nbytes / 2


def test_a_fault_that_outlasts_a_restart_is_one_finding(tmp_path):
    for start in (0, 100):
        write_run(tmp_path, steady() * [0, 0, 1, 1], first_step=start, loss=flat())
    [finding] = gw.diagnose(gw.open_run(tmp_path))
    assert (finding.kind, finding.step, finding.last_step) == ("dead", 0, 199)


def test_a_flipped_byte_is_a_warning_and_a_cut_is_info(tmp_path):
    path = write_run(tmp_path, steady(300), block_steps=30)
    data = bytearray(path.read_bytes())
    path.write_bytes(data[:-3])
    assert notes(gw.diagnose(gw.open_run(tmp_path))) == ["damaged_file"]
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert [kind for kind, _ in alarms(gw.diagnose(gw.open_run(tmp_path)))] == ["damaged_file"]


def test_a_path_is_refused_with_the_fix():
    with pytest.raises(TypeError, match="open_run"):
        gw.diagnose("runs/first")


def test_a_notebook_shows_names_as_text(recorded):
    findings = recorded(steady(20, 1) * np.nan, names=["<img src=x onerror=alert(1)>"])
    assert isinstance(findings, list)
    assert "&lt;img src=x" in findings._repr_html_()
    assert "<img" not in findings._repr_html_()


def test_the_manual_gives_a_rule_for_each_kind():
    manual = (ROOT / "docs" / "findings.md").read_text()
    assert [kind for kind in KINDS if f"### `{kind}`" not in manual] == []


@pytest.mark.skipif(not PUBLIC_LOGS.is_dir(), reason="the public logs are not beside the checkout")
def test_public_logs_raise_only_the_alarms_that_their_numbers_show():
    raised = {run.name: alarms(gw.diagnose(run)) for run in gw.find_runs(PUBLIC_LOGS)}
    assert {name: [kind for kind, _ in found] for name, found in raised.items() if found} == {
        "tf1-nmt": ["always_clipped"],
        "vits-nonfinite-restarted": ["non_finite"],
    }
