"""Short forms of findings, and losses to go with made-up norms."""

import numpy as np

from gradwatch.checks.failures.incidents import Failures
from gradwatch.checks.timeline import timelines


def alarms(findings):
    return [(f.kind, f.step) for f in findings if f.severity != "info"]


def notes(findings):
    return [f.kind for f in findings if f.severity == "info"]


def incidents(run):
    return [incident for phase in timelines(run) for incident in Failures(phase).incidents()]


def falling(steps=100, end=0.1):
    return np.geomspace(2.3, end, steps)


def flat(steps=100):
    return np.full(steps, 2.3)
