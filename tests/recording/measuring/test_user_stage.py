import numpy as np
import pytest

from gradwatch.chain.plan import make_plan
from gradwatch.recording.measuring.user_stage import UserStage

RAW = np.random.default_rng(0).lognormal(0, 0.5, (40, 5))
TOTALS = np.linalg.norm(RAW, axis=1, keepdims=True)
NOISE = np.random.default_rng(1).uniform(0.994, 1.006, (40, 1))


def clipped(threshold):
    return RAW * np.minimum(1, threshold / (TOTALS + 1e-6))


@pytest.mark.parametrize(
    ("after", "half", "stage"),
    [
        (RAW, False, None),
        (clipped(2.5), False, "clip_grad_norm_(threshold=2.5)"),
        (clipped(0.123), False, "clip_grad_norm_(threshold=0.123)"),
        (clipped(1) * NOISE, True, "clip_grad_norm_(threshold=1.0)"),
        (RAW / 4, False, "user code()"),
        (RAW / TOTALS * 2.5, False, "user code()"),
        (clipped(np.linspace(1, 2, 40)[:, None]), False, "user code()"),
        (np.hstack([clipped(1)[:, :2], RAW[:, 2:]]), False, "user code()"),
        (np.minimum(RAW, 1), False, "user code()"),
    ],
)
@pytest.mark.parametrize("drains", [1, 40])
def test_only_a_clip_of_the_global_norm_is_called_one(after, half, stage, drains):
    found = UserStage()
    for rows in np.split(np.arange(40), drains):
        found.note(RAW[rows], after[rows], touched=False, half=half)
    assert (found.processor and str(make_plan([found.processor], ["a"])[0])) == stage
