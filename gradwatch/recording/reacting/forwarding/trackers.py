"""Where `log_to` sends. A tracker's run is the user's: it is found here, and never started."""

import atexit
import contextlib
import math
import re
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

from gradwatch.events.tags import PLUGIN
from gradwatch.recording.reacting.forwarding.backlog import Backlog, Point

LogTo = str | Callable[[dict[str, float], int], object]
# Each tracker's package, and how a user starts a run in it.
STARTS = {"wandb": "wandb.init()", "mlflow": "mlflow.start_run() on the thread that trains"}
# How finely the steps of one sending are kept.
_WINDOWS, _PEAKS_IN_A_WINDOW = 32, 3
_SECONDS_FOR_A_SENDING = 2.0
_AXIS = f"{PLUGIN}/step"
_SECONDS_FOR_A_FIRST_ROW = 600
_NO_ROW = (
    "W&B shows nothing of gradwatch yet. Its points go with the rows that you log, or else wait "
    "for the run to finish. To see them sooner, call wandb.log({}) now and then."
)


class Tracker(Protocol):
    seconds_between_sendings: float

    def send(self, backlog: Backlog) -> str | None:
        """Take from `backlog` what there is room for. It may return a warning."""


def check_log_to(log_to: object) -> None:
    if callable(log_to):
        return
    if not isinstance(log_to, str) or log_to not in STARTS:
        raise (ValueError if isinstance(log_to, str) else TypeError)(
            f"log_to must be 'wandb', 'mlflow' or a function(metrics, step), but got {log_to!r}."
        )
    if not (sys.modules.get(log_to) or find_spec(log_to)):
        raise ModuleNotFoundError(
            f"log_to={log_to!r} needs that package: pip install {log_to}", name=log_to
        )


def find_tracker(log_to: LogTo, loggers: Sequence[Any]) -> Tracker | None:
    """None while there is no run. MLflow's is per thread, so ask on the one that trains.

    Lightning's `loggers` have runs that they do not make the active one.
    """
    if callable(log_to):
        return _Function(log_to)
    kind = "WandbLogger" if log_to == "wandb" else "MLFlowLogger"
    logger = next((x for x in loggers if any(c.__name__ == kind for c in type(x).__mro__)), None)
    package = sys.modules.get(log_to)
    if log_to == "wandb":
        run = logger.experiment if logger else getattr(package, "run", None)
        return None if run is None else _IN_WANDB.get(id(run)) or _WandB(run)
    if logger:
        return _MLflow(logger.run_id, logger.experiment.tracking_uri)
    if package and (run := package.active_run()):
        return _MLflow(run.info.run_id, package.get_tracking_uri())
    return None


class _Function:
    seconds_between_sendings = 1.0

    def __init__(self, function: Callable[[dict[str, float], int], object]) -> None:
        self._function = function
        # How long the last two calls took. One slow call alone is no reason to send less.
        self._seconds = deque([0.0], maxlen=2)

    def send(self, backlog: Backlog) -> None:
        backlog.thin(_WINDOWS)
        for _ in range(len(backlog)):
            if (each := min(self._seconds)) * len(backlog) > _SECONDS_FOR_A_SENDING:
                backlog.thin(math.ceil(_SECONDS_FOR_A_SENDING / each / _PEAKS_IN_A_WINDOW))
            if point := backlog.pop():
                started = time.monotonic()
                self._function(point.metrics, point.step)
                self._seconds.append(time.monotonic() - started)


class _MLflow:
    seconds_between_sendings = 3.0

    def __init__(self, run_id: str, uri: str) -> None:
        self._run_id, self._uri = run_id, uri
        self._client: Any = None

    def send(self, backlog: Backlog) -> None:
        entities = import_module("mlflow.entities")
        self._client = self._client or import_module("mlflow").MlflowClient(self._uri)
        backlog.thin(_WINDOWS)
        points = list(iter(backlog.pop, None))
        metrics = [
            entities.Metric(re.sub(r"[^\w./-]", "_", key), value, int(p.wall_time * 1000), p.step)
            for p in points
            for key, value in p.metrics.items()
        ]
        tags = [
            entities.RunTag(re.sub(r"[^\w./-]", "_", key), text)
            for p in points
            for key, text in p.notes.items()
        ]
        self._client.log_batch(self._run_id, metrics, tags=tags, synchronous=True)


class _WandB:
    """A committed row moves W&B's own step on, and W&B drops what is logged for an earlier one.

    So this commits nothing while the user can still log. It adds one point, on an axis of its own,
    to each of their rows, and sends the rest as the run finishes.
    """

    seconds_between_sendings = 0.5

    def __init__(self, run: Any) -> None:
        _IN_WANDB[id(run)] = self
        self._run, self._lock = run, threading.Lock()
        self._backlogs: list[Backlog] = []
        self._defined: set[str] = set()
        # The latest of W&B's rows to hold a point.
        self._row = -1
        self._overdue = time.monotonic() + _SECONDS_FOR_A_FIRST_ROW
        self._has_finished = bool(run.disabled)
        if not self._has_finished:
            # These are W&B's only private names here. Its own integrations use them too.
            own = import_module("wandb.sdk.wandb_run")
            run._teardown_hooks.append(own.TeardownHook(self._finish, own.TeardownStage.EARLY))
            atexit.register(self._finish)

    def send(self, backlog: Backlog) -> str | None:
        with self._lock:
            if self._has_finished:
                return None
            self._backlogs = [b for b in self._backlogs if len(b) and b is not backlog] + [backlog]
            if self._run.settings.mode == "shared":  # which has no steps to disturb
                self._commit_all()
            elif self._run.step > self._row:
                oldest = min(self._backlogs, key=lambda each: each.since)
                oldest.thin(1)
                if point := oldest.pop():
                    self._log(point, commit=False)
                    self._row = self._run.step
        return _NO_ROW if self._row == 0 and time.monotonic() > self._overdue else None

    def _finish(self) -> None:
        atexit.unregister(self._finish)
        with self._lock, contextlib.suppress(Exception):  # the user's run must finish all the same
            self._has_finished = True
            if any(self._backlogs) and self._run.step == self._row:
                self._run.log({}, commit=True)
            self._commit_all()

    def _commit_all(self) -> None:
        for backlog in sorted(self._backlogs, key=lambda each: each.since):
            for point in iter(backlog.pop, None):
                self._log(point, commit=True)

    def _log(self, point: Point, *, commit: bool) -> None:
        for key in sorted({_AXIS, *point.metrics} - self._defined):
            self._run.define_metric(key, step_metric=None if key == _AXIS else _AXIS)
            self._defined.add(key)
        self._run.log({**point.metrics, _AXIS: point.step}, commit=commit)
        if point.notes:
            self._run.summary.update(point.notes)


# By the id of the run. Several watchers, or one `fit` after another, must share its rows.
_IN_WANDB: weakref.WeakValueDictionary[int, _WandB] = weakref.WeakValueDictionary()
