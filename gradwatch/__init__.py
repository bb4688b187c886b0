"""gradwatch: a flight recorder for gradients.

Names load on first use, so reading a run never imports a framework, and training never imports the
charts.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from gradwatch._explain import explain
from gradwatch._lazy import load_reading as _load_reading
from gradwatch._lazy import load_training as _load_training
from gradwatch._version import VERSION as _VERSION
from gradwatch.chain import processors as _processors
from gradwatch.chain.problems import GradWatchWarning, NonFiniteGradientError
from gradwatch.chain.processors import *  # noqa: F403
from gradwatch.events.inspections import Origin

if _TYPE_CHECKING:
    from gradwatch._training import (
        AccumGradOptimizer,
        PostProcessOptimizer,
        VariableAssignmentOptimizer,
        apply_grad_processors,
        compute_mean_abs_norm,
        detach,
        watch,
    )
    from gradwatch.backends.keras.callback import GradWatch
    from gradwatch.backends.keras.config.create import create_optimizer
    from gradwatch.checks import Finding, diagnose
    from gradwatch.comparing.summary import summarize
    from gradwatch.dashboard.notebook import show
    from gradwatch.runs import Run, find_runs, open_run

__version__ = _VERSION

__all__ = [
    "AccumGradOptimizer",
    "Finding",
    "GradWatch",
    "GradWatchWarning",
    "NonFiniteGradientError",
    "Origin",
    "PostProcessOptimizer",
    "Run",
    "VariableAssignmentOptimizer",
    "apply_grad_processors",
    "compute_mean_abs_norm",
    "create_optimizer",
    "detach",
    "diagnose",
    "explain",
    "find_runs",
    "open_run",
    "show",
    "summarize",
    "watch",
]
__all__ += _processors.__all__

_READING = {
    "Finding": "checks",
    "diagnose": "checks",
    "Run": "runs",
    "find_runs": "runs",
    "open_run": "runs",
    "show": "dashboard.notebook",
    "summarize": "comparing.summary",
}
_TRAINING = {
    "GradWatch": "keras.callback",
    "create_optimizer": "keras.config.create",
}


def __getattr__(name: str) -> _Any:
    if name in _READING:
        return getattr(_load_reading(_READING[name], f"gradwatch.{name}"), name)
    if name in _TRAINING:
        return getattr(_load_training(_TRAINING[name], f"gradwatch.{name}"), name)
    if name in __all__:
        return getattr(_import_module("gradwatch._training"), name)
    raise AttributeError(f"module 'gradwatch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])


_processors.GradientProcessor._run_alone = lambda processor, pairs: _import_module(
    "gradwatch._training"
).process(processor, pairs)
