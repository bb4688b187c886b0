import math

import numpy as np
import pytest

from gradwatch.events.block import histogram_edges
from gradwatch.events.stats import STATS
from gradwatch.recording.measuring.samples import Joined


@pytest.mark.parametrize("scale", [1, 1e-160, 1e160])
@pytest.mark.parametrize("odd", [0.0, np.inf, np.nan])
def test_each_tensor_has_its_own_totals_and_histogram(scale, odd):
    random = np.random.default_rng(0)
    tensors = [random.normal(size=size) ** 9 for size in (300, 1, 20)]
    tensors[0][7], tensors[2] = odd, tensors[2] * scale
    joined = Joined(np.concatenate(tensors), [len(tensor) for tensor in tensors])
    norms = [math.hypot(*tensor) for tensor in tensors]
    np.testing.assert_allclose(joined.totals(STATS["weight_norm"]), norms, rtol=1e-12)
    assert joined.totals(STATS["nan_count"]).tolist() == [np.isnan(odd), 0, 0]
    assert joined.totals(STATS["inf_count"]).tolist() == [np.isinf(odd), 0, 0]
    for tensor, row in zip(tensors, joined.histograms(), strict=True):
        sizes = np.abs(tensor[np.isfinite(tensor)])
        counts = np.histogram(sizes[sizes > 0], histogram_edges(row[0])[1:])[0]
        assert row[1:].tolist() == [(sizes == 0).sum(), *counts]
        assert counts[-1] > 0
