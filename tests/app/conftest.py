import re

import pytest

from gradwatch.dashboard.child import running_dashboard
from tests.app.browser import browser_for_tests
from tests.app.visitor import visiting


@pytest.fixture(scope="module")
def page():
    """A new window costs Chromium more than most tests do."""
    with browser_for_tests() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def address(root):
    """Most tests share one server, and each writes its own runs below `root`."""
    with running_dashboard([str(root)], port=0) as url:
        yield url


@pytest.fixture
def folder(root, request):
    """Its `name` is the name of the run in it."""
    return root / re.sub(r"\W", "_", request.node.name)


@pytest.fixture
def visitor(page, address):
    with visiting(page, address) as visitor:
        yield visitor
