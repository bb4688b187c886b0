"""Two ways for a test to decide when a finding arrives."""

import contextlib
import threading
from unittest import mock

from gradwatch.causes.finding import Finding
from gradwatch.recording.reacting import reactions

SPIKE = Finding("spike", "warning", ["a/bias"], 1, "The norm leapt.", "Clip it.")
NAN = Finding("non_finite", "error", ["a/bias"], 2, "It is NaN.", "Look.")


class Listener(list):
    """An `on_finding`. Training can stall in `wait` until the real checks have found something."""

    def __init__(self):
        self._heard = threading.Event()

    def __call__(self, finding):
        self.append(finding)
        self._heard.set()

    def wait(self):
        assert self._heard.wait(120)


class _Script:
    """In place of the checks' process, which takes a second to start."""

    def __init__(self):
        self.started, self.followed, self.at_the_end, self.ends = 0, {}, [], []

    def __call__(self, tell, warn):
        self.started, self.tell = self.started + 1, tell
        return self

    def follow(self, folder, first_step):
        self.followed.setdefault(folder, first_step)

    def finish(self):
        self.ends.append("finish")
        for finding in self.at_the_end:
            self.tell(finding)

    def close(self):
        self.ends.append("close")


@contextlib.contextmanager
def scripted():
    """Gives the checks, whose findings are what the test passes to their `tell`."""
    with mock.patch.object(reactions, "Checker", _Script()) as checks:
        yield checks
