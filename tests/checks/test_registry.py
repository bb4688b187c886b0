"""What the checks declare must fit together, since a misspelt kind would silently do nothing."""

import graphlib
import inspect

import pytest

from gradwatch.checks.inputs import SoundPhase, WholePhase, WholeRun
from gradwatch.checks.registry import CHECKS, KINDS, causes_of


@pytest.mark.parametrize(("check", "find"), CHECKS, ids=[find.__name__ for _, find in CHECKS])
def test_a_check_names_only_an_input_and_kinds_that_it_can_get(check, find):
    [parameter] = inspect.signature(find).parameters.values()
    assert check.given in (WholeRun, WholePhase, SoundPhase)
    assert issubclass(check.given, parameter.annotation)
    assert {*check.leads_to, *check.follows} <= set(KINDS)
    before = [other for other, _ in CHECKS[: CHECKS.index((check, find))]]
    assert set(check.stands_back_for) <= {c.kind for c in before if c.given is check.given}


def test_no_kind_leads_back_to_itself():
    causes = {kind: causes_of(kind) for kind in KINDS}
    order = list(graphlib.TopologicalSorter(causes).static_order())
    assert order.index("update_ratio") < order.index("exploding") < order.index("non_finite")
