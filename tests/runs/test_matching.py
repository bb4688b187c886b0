import pytest

from gradwatch.runs.matching import matching


def test_a_pattern_must_match_the_whole_name():
    assert matching(".*/kernel", ["a/kernel", "a/kernel_2", "kernel"]) == ["a/kernel"]


@pytest.mark.parametrize(
    "pattern", ["(a|aa)+b", "((a{1000}){1000}){1000}", "(" * 17 + "a" + ")+" * 17]
)
def test_a_catastrophic_pattern_gets_a_message(pattern):
    with pytest.raises(ValueError, match="takes too long"):
        matching(pattern, ["a" * 100])


def test_spaces_cannot_hide_a_repeat():
    with pytest.raises(ValueError, match="flag 'x'"):
        matching("(?x)(a{1 00}){1 00}", ["a"])


def test_a_glob_gets_the_fix():
    with pytest.raises(ValueError, match=r"try '\.\*/kernel'"):
        matching("*/kernel", [])
