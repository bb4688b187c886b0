"""What a chain means, with NumPy's answers. Every backend runs this one table.

A backend's test starts from `WEIGHTS`, hands plain SGD at a rate of 1 each of a case's `steps`
through `case.chain(sep)`, records that to a folder, and calls `case.check`. Names here have
slashes, and `sep` is what the backend has in their place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import gradwatch as gw

WEIGHTS = {"a/kernel": [[1.0, -2.0], [0.5, 4.0]], "a/bias": [1.0, 1.0], "b/kernel": [[2.0], [-1.0]]}
KERNEL, BIAS, HEAD = ALL = tuple(WEIGHTS)
W = {name: np.array(value) for name, value in WEIGHTS.items()}
# Their norms are 5, 12 and 0.5.
G = {
    KERNEL: np.array([[3.0, 0], [0, -4]]),
    BIAS: np.array([0, 12.0]),
    HEAD: np.array([[0.3], [0.4]]),
}
TOTAL = np.sqrt(169.25)
BROKEN = G | {BIAS: np.array([np.nan, 1.0])}


class Negate(gw.GradientProcessor):
    """It leaves out the variables that are vectors."""

    def _process(self, grads_and_vars):
        return [(-g, v) for g, v in grads_and_vars if len(v.shape) == 2]


@dataclass(frozen=True)
class Case:
    name: str
    # Gets the separator, as a pattern.
    make: Callable
    # What the optimizer gets on a step that is applied. A variable that is left out is dropped.
    applied: dict
    steps: tuple = (G,)
    outcomes: tuple = ("applied",)
    # How far each weight moves on such a step, if not by `applied`.
    moves: dict = field(default_factory=dict)

    def chain(self, sep="/"):
        return self.make(sep.replace(".", r"\."))

    def check(self, weights, folder, sep="/"):
        """`weights` are those after the last step, by the names of `WEIGHTS`."""
        updates = self.outcomes.count("applied")
        for name in ALL:
            expected = W[name] - updates * (self.applied | self.moves).get(name, 0)
            np.testing.assert_allclose(weights[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)
        run = gw.open_run(folder)
        assert run.steps().outcome.tolist() == list(self.outcomes)
        last = len(self.steps) - 1
        for tap, expected in (("raw", self.steps[-1]), ("applied", self.applied)):
            table = run.stats(at=tap).dropna(subset="norm")
            table = table[table.step == last]
            found = dict(zip(table.variable.astype(str), table.norm, strict=True))
            assert set(found) == {name.replace("/", sep) for name in expected}, tap
            for name, gradient in expected.items():
                norm = found[name.replace("/", sep)]
                np.testing.assert_allclose(norm, np.linalg.norm(gradient), rtol=1e-5, err_msg=name)


def times(factor, names=ALL, gradients=G):
    return gradients | {name: gradients[name] * factor for name in names}


def only(*names):
    return {name: G[name] for name in names}


def scale(*rows):
    return gw.ScaleGradient(list(rows), verbose=False)


CASES = [
    Case("nothing", lambda s: [], G),
    Case("first row wins", lambda s: [scale((".*bias", 2), (f"a{s}.*", 0.5))],
         G | {BIAS: G[BIAS] * 2, KERNEL: G[KERNEL] / 2}),
    Case("factor 0 drops", lambda s: [scale((".*bias", 0))], only(KERNEL, HEAD)),
    Case("global clip", lambda s: [gw.GlobalNormClip(2)], times(2 / TOTAL)),
    Case("global clip idle", lambda s: [gw.GlobalNormClip(20)], G),
    Case("global clip of some", lambda s: [gw.GlobalNormClip(1, f"a{s}.*")],
         times(1 / 13, [KERNEL, BIAS])),
    Case("global clip over others", lambda s: [gw.GlobalNormClip(6, f"b{s}.*", ".*bias")],
         times(0.5, [HEAD])),
    Case("norm clip", lambda s: [gw.NormClip(4)],
         G | {KERNEL: G[KERNEL] * 0.8, BIAS: G[BIAS] / 3}),
    Case("average norm clip", lambda s: [gw.AverageNormClip(1)],
         G | {KERNEL: G[KERNEL] * 0.8, BIAS: G[BIAS] / 6}),
    Case("value clip", lambda s: [gw.ValueClip(-1, 2)], {n: np.clip(G[n], -1, 2) for n in ALL}),
    Case("map", lambda s: [gw.MapGradient(lambda g: g * g, ".*kernel")],
         G | {n: G[n] ** 2 for n in (KERNEL, HEAD)}),
    Case("map with the variable", lambda s: [gw.MapGradient(lambda g, var: g * var)],
         {n: G[n] * W[n] for n in ALL}),
    Case("map drops", lambda s: [gw.MapGradient(lambda g: None, ".*bias")], only(KERNEL, HEAD)),
    Case("filter", lambda s: [gw.FilterGradientVariables(f"a{s}.*", verbose=False)],
         only(KERNEL, BIAS)),
    Case("weight decay", lambda s: [gw.WeightDecay(0.1, ".*kernel")],
         G | {n: G[n] + 0.1 * W[n] for n in (KERNEL, HEAD)}),
    Case("update scaled", lambda s: [gw.ScaleUpdate([(".*bias", 0.25)])], G,
         moves={BIAS: G[BIAS] / 4}),
    Case("a processor of one's own", lambda s: [Negate()], {n: -G[n] for n in (KERNEL, HEAD)}),
    Case("in order", lambda s: [gw.GlobalNormClip(1), gw.SummaryGradient(), scale((".*", 3))],
         times(3 / TOTAL)),
    Case("a check skips", lambda s: [gw.CheckGradient("skip"), gw.GlobalNormClip(2)],
         times(2 / TOTAL), (G, BROKEN, G), ("applied", "skipped", "applied")),
    Case("spikes are skipped", lambda s: [gw.SkipSpikes(), gw.GlobalNormClip(2)], times(2 / TOTAL),
         (*[G] * 5, times(1000), times(50), G),
         (*["applied"] * 5, "skipped", "skipped", "applied")),
    Case("a new level is accepted", lambda s: [gw.SkipSpikes(10, 2, 1), gw.GlobalNormClip(2)],
         times(2 / TOTAL), (G, G, times(100), times(100)),
         ("applied", "applied", "skipped", "applied")),
]  # fmt: skip
