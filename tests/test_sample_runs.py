from pathlib import Path

import pytest

import gradwatch as gw

SAMPLES = Path(__file__).parents[1] / "sample_runs"
STORIES = {
    "healthy": [],
    "fine-tuning": [("unmatched_pattern", None)],
    "nan-spread": [("non_finite", "gate/gain")],
    "vanishing": [("vanishing", "dense01/kernel")],
}


@pytest.mark.parametrize("name", STORIES)
def test_each_tells_its_story(name):
    findings = [f for f in gw.diagnose(gw.open_run(SAMPLES / name)) if f.severity != "info"]
    assert [(f.kind, f.variables[0] if f.variables else None) for f in findings] == STORIES[name]


def test_they_are_small_and_name_no_machine():
    files = list(SAMPLES.glob("*/events.out.tfevents.*"))
    assert sorted(path.parent.name for path in files) == sorted(STORIES)
    assert sum(path.stat().st_size for path in files) < 5e6
    for path in files:
        assert path.name.split(".")[4:] == ["gradwatch", "0"]
        assert str(SAMPLES.parent).encode() not in path.read_bytes()
