"""Summaries of a batch, against scikit-learn's losses and plain NumPy."""

import numpy as np
import pytest
from sklearn import metrics

from gradwatch.recording.measuring.summaries import constant_guess, summarise

RANDOM = np.random.default_rng(0)


def test_a_summary_is_of_the_finite_elements():
    values = summarise(np.array([[1, 10], [np.nan, 0], [3, -30], [np.inf, 4]], "float32"))
    assert (values.shape, values.dtype, values.non_finite) == ((4, 2), "float32", 2)
    assert (values.low, values.high, values.mean, values.distinct) == (-30, 10, -2, 6)
    assert (values.least_sum, values.greatest_sum, values.largest_feature) == (-27, 11, 1)
    assert values.is_whole


@pytest.mark.parametrize("array", [np.array(["a", "b"]), np.empty((0, 3)), np.full(3, np.nan)])
def test_text_and_nothing_have_no_range(array):
    assert summarise(array).low is None


def test_a_constant_guess_has_the_loss_of_the_best_constant():
    amounts, labels = RANDOM.lognormal(size=64), RANDOM.choice(3, 64, p=[0.6, 0.3, 0.1])
    shares, bits = np.tile(np.bincount(labels) / 64, (64, 1)), labels == 1
    answers = [
        ("mean_squared_error", amounts, amounts.var()),
        ("mean_absolute_error", amounts, np.abs(amounts - np.median(amounts)).mean()),
        ("binary_crossentropy", bits, metrics.log_loss(bits, shares[:, 1])),
        ("sparse_categorical_crossentropy", labels, metrics.log_loss(labels, shares)),
        ("categorical_crossentropy", np.eye(3)[labels], metrics.log_loss(labels, shares)),
    ]
    for loss, targets, expected in answers:
        assert constant_guess(loss, targets) == pytest.approx(expected, rel=1e-5)


def test_one_batch_of_many_classes_gives_no_guess():
    assert constant_guess("sparse_categorical_crossentropy", np.arange(32)) is None
