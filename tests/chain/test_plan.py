import ast
import math
import random
import re

import pytest

import gradwatch as gw
from gradwatch.chain.differences import chain_differences
from gradwatch.chain.equality import same_chain
from gradwatch.chain.plan import make_plan

NAMES = ["backbone/conv1/kernel", "backbone/conv1/bias", "head/kernel", "head/bias"]


def rows(chain):
    return gw.explain(chain, NAMES)[["stage", "pattern", "variable", "status"]].values.tolist()


def test_the_first_row_that_matches_wins_and_zero_drops():
    scale = gw.ScaleGradient([("backbone/.*", 0), (".*/bias", 2)])
    assert rows([scale, gw.GlobalNormClip(1)]) == [
        [0, "backbone/.*", "backbone/conv1/kernel", "dropped"],
        [0, "backbone/.*", "backbone/conv1/bias", "dropped"],
        [0, ".*/bias", "head/bias", "hit"],
        [0, ".*/bias", "backbone/conv1/bias", "shadowed"],
        [1, ".*", "head/kernel", "hit"],
        [1, ".*", "head/bias", "hit"],
    ]


def test_a_filter_drops_what_it_does_not_match():
    table = gw.explain([gw.FilterGradientVariables("head/.*")], NAMES)
    assert dict(zip(table.variable, table.status, strict=True)) == dict(
        zip(NAMES, ["dropped", "dropped", "hit", "hit"], strict=True)
    )


@pytest.mark.parametrize(
    "table", [("head/bias", 2), ["head/bias", 2], [("head/bias", 2)], {"head/bias": 2}]
)
def test_a_table_of_multipliers_has_several_forms(table):
    explained = gw.explain([gw.ScaleGradient(table)], NAMES)
    assert explained[["variable", "mean_factor"]].values.tolist() == [["head/bias", 2]]


@pytest.mark.parametrize(
    ("pattern", "fix"),
    [
        (".*/W", "'.*/kernel'"),
        ("head/b", "'head/bias'"),
        ("conv1/kernel", "'.*/conv1/kernel'"),
        ("backbone", "'backbone/.*'"),
        ("head|conv1", "'(head|conv1)/.*'"),
        ("head/kernel:0", "'head/kernel'"),
        ("model/head/kernel", "'head/kernel'"),
        ("backbone/*/bias", "'backbone/.*/bias'"),
        ("HEAD/.*", "'(?i)HEAD/.*'"),
        ("haed/bais", "nearest names are 'head/bias'"),
    ],
)
def test_a_dead_pattern_gets_the_likely_fix(pattern, fix):
    with pytest.warns(gw.GradWatchWarning, match=re.escape(fix)) as caught:
        assert rows([gw.NormClip(1, pattern)]) == [[0, pattern, None, "unmatched"]]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_shadowed_row_and_a_dead_norm_over_warn():
    with pytest.warns(gw.GradWatchWarning, match="an earlier row took"):
        rows([gw.ScaleGradient({".*": 2, "head/.*": 3})])
    with pytest.warns(gw.GradWatchWarning, match="an earlier stage dropped"):
        rows([gw.ScaleGradient({"head/.*": 0}), gw.NormClip(1, "head/.*")])
    with pytest.warns(gw.GradWatchWarning, match="'tail' matches none"):
        assert rows([gw.GlobalNormClip(1, norm_over="tail")])[-1] == [0, "tail", None, "unmatched"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gw.NormClip(1, "conv("), "not a valid regular expression"),
        (lambda: gw.NormClip(1, "*/bias"), r"not shell globs: try '\.\*/bias'"),
        (lambda: gw.GlobalNormClip(-1), "must be positive, but got -1"),
        (lambda: gw.GlobalNormClip(math.nan), "must be a finite number"),
        (lambda: gw.GlobalNormClip("5"), "must be a number"),
        (lambda: gw.ValueClip(1, -1), "swap them"),
        (lambda: gw.WeightDecay(-1), "must not be negative"),
        (lambda: gw.ScaleGradient("head/.*"), r"takes a \(regex, factor\) pair"),
        (lambda: gw.ScaleGradient((2, "head/.*")), "needs a pattern"),
        (lambda: gw.CheckGradient("ignore"), "'raise' or 'skip'"),
        (lambda: gw.SummaryGradient(name="raw"), "always recorded"),
        (lambda: gw.SummaryGradient(every=0), "at least 1"),
        (lambda: gw.MapGradient(None), "must be a function"),
        (lambda: gw.explain([gw.CheckGradient], NAMES), r"write CheckGradient\(\.\.\.\)"),
        (lambda: gw.explain([abs], NAMES), "Wrap a function in MapGradient"),
        (lambda: gw.explain([], "head/bias"), "a list of names"),
    ],
)
def test_bad_arguments_give_the_cause_and_the_fix(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_taps_are_numbered():
    chain = [gw.SummaryGradient(), gw.SummaryGradient(name="mine"), gw.SummaryGradient()]
    assert [stage.tap for stage in make_plan(chain, NAMES)] == ["summary", "mine", "summary_2"]


def test_differences_are_of_settings_and_not_of_the_variables_hit():
    before = make_plan([gw.CheckGradient(), gw.GlobalNormClip(5)], NAMES)
    assert (
        chain_differences(before, make_plan([gw.CheckGradient(), gw.GlobalNormClip(5)], ["x"]))
        == []
    )
    after = make_plan([gw.CheckGradient(), gw.GlobalNormClip(1)], NAMES)
    assert chain_differences(before, after) == [
        "GlobalNormClip(global_norm=5.0) became GlobalNormClip(global_norm=1.0)"
    ]


def test_a_function_that_reads_a_name_set_later_can_be_compared():
    one, other = ([gw.MapGradient(lambda grad: grad * factor)] for _ in range(2))
    assert not same_chain(one, other)
    factor = 2
    assert same_chain(one, other)


@pytest.mark.parametrize(
    "cell",
    [
        "lambda grad: sum(grad * k for k in (1, {}))",
        "lambda grad, var: grad if var.name in {{'a', '{}'}} else None",
        "generators[{}].shuffle",
    ],
)
def test_a_cell_that_runs_twice_makes_an_equal_chain(cell):
    names = {"generators": [random.Random() for _ in range(3)]}
    one, again, other = ([gw.MapGradient(eval(cell.format(n), names))] for n in (1, 1, 2))
    assert same_chain(one, again)
    assert not same_chain(one, other)


def test_a_compiled_pattern_keeps_its_flags():
    pattern = re.compile(r".* / KERNEL  # every layer's", re.VERBOSE | re.IGNORECASE)
    assert gw.explain([gw.NormClip(1, pattern)], ["a/kernel", "a/bias"]).variable[0] == "a/kernel"


DOTTED = ["body.0.weight", "body.0.bias", "rnn.weight_ih_l0", "fc1.weight", "fc10.weight"]
FLAX = ["params/Dense_0/bias", "params/Dense_0/kernel", "params/LayerNorm_0/scale"]


@pytest.mark.parametrize(
    ("names", "pattern", "reason", "meant"),
    [
        (DOTTED, ".*/kernel", "PyTorch calls these 'weight'", [0, 3, 4]),
        (DOTTED, ".*/bias", "PyTorch joins names with '.'", [1]),
        (DOTTED, "fc1", "the whole name", [3]),
        (DOTTED, "bias", "the whole name", [1]),
        (DOTTED, r"rnn\.weight", "the whole name", [2]),
        (DOTTED, r"module\.body\..*", "no prefix", [0, 1]),
        (DOTTED, "model.fc1.weight", "no prefix", [3]),
        (FLAX, r".*\.weight", "Flax calls these 'kernel'", [1]),
        (FLAX, ".*/gamma", "Flax calls these 'scale'", [2]),
        (FLAX, "Dense_0", "the whole name", [0, 1]),
        (NAMES, r"head\.weight", "Keras calls these 'kernel'", [2]),
    ],
)
def test_a_fix_is_spelt_as_the_framework_spells_its_names(names, pattern, reason, meant):
    with pytest.warns(gw.GradWatchWarning, match=re.escape(reason)) as caught:
        gw.explain([gw.NormClip(1, pattern)], names)
    fix = ast.literal_eval(re.search("try ('.*?'),", str(caught[0].message))[1])
    assert [index for index, name in enumerate(names) if re.fullmatch(fix, name)] == meant
