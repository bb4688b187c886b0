"""A quick part of the suite: really trained runs, whose losses must also bear out their labels."""

import pytest

from suite import tuning
from suite.scoring import evaluate

CASES = {case.name: case for case in tuning.FAULTY + tuning.HEALTHY}
QUICK = [
    *("sigmoid_8", "sgd_rate_tiny", "negative_bias", "rounding", "root_of_zero", "unscaled_batch"),
    *("tight_clip", "adam_and_scale", "linear_into_batch_norm", "zero_head", "five_steps"),
]


@pytest.mark.parametrize("name", QUICK)
def test_the_checks_say_what_happened(tmp_path, name):
    result = evaluate(CASES[name], tmp_path)
    assert result.confirmed
    assert result.right, result.findings


def test_batch_norm_statistics_that_a_skipped_batch_damaged_are_named(tmp_path):
    [finding] = evaluate(CASES["nan_input"], tmp_path).findings
    assert (finding.step, finding.epoch, finding.batch) == (31, 0, 31)
    assert "norm0/moving_mean" in finding.evidence["harmed_weights"]
    assert "kernel" not in finding.evidence["harmed_weights"]
