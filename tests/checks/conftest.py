import itertools

import pytest

import gradwatch as gw
from tests.synthetic import write_log, write_run


@pytest.fixture
def folders(tmp_path):
    return (tmp_path / f"run{number}" for number in itertools.count())


@pytest.fixture
def recorded(folders):
    """The findings on a run of gradwatch's with these norms."""

    def findings(norms, **options):
        return gw.diagnose(gw.open_run(write_run(next(folders), norms, **options).parent))

    return findings


@pytest.fixture
def logged(folders):
    """The findings on another tool's log with these tags."""

    def findings(series, **options):
        return gw.diagnose(gw.open_run(write_log(next(folders), series).parent, **options))

    return findings
