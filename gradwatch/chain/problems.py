"""How problems reach users: the warning and the error that they can catch, and their wording."""

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

_FRAMEWORKS = {
    *("gradwatch", "contextlib", "keras", "tf_keras", "tensorflow", "jax", "optax", "flax"),
    *("torch", "lightning", "pytorch_lightning", "transformers", "accelerate"),
}
# The ids of those under which Keras draws a progress bar, whose line it leaves unfinished.
OPEN_BARS: set[int] = set()


class GradWatchWarning(UserWarning):
    """Something is probably not what you meant, but training can go on."""


class NonFiniteGradientError(FloatingPointError):
    """`CheckGradient` met NaN or Inf, and kept it out of the weights.

    `step` is where that began, and `variables` are those that failed there. `epoch` and `batch`
    count from 0, and are known under `fit`. `origin` is an `Origin`, if the step was replayed.
    """

    def __init__(
        self,
        message: str,
        step: int = -1,
        variables: Sequence[str] = (),
        epoch: int | None = None,
        batch: int | None = None,
        origin: object = None,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.variables = list(variables)
        self.epoch = epoch
        self.batch = batch
        self.origin = origin


def wrong_backend(backend: str) -> RuntimeError:
    return RuntimeError(
        f"This part of gradwatch does not work on Keras's backend {backend!r}. "
        "Set KERAS_BACKEND=tensorflow before importing Keras."
    )


def warn(message: str) -> None:
    """Warn, pointing at the user's own line however deep in a framework we are.

    Before Python 3.12, only counting frames can do that. At worst it names the wrong line.
    """
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS:
        frame, level = frame.f_back, level + 1
    with contextlib.suppress(ValueError):  # stderr is closed
        warnings.warn(message, GradWatchWarning, stacklevel=level)


def tell(line: str) -> None:
    """Print from inside training, which must go on the same whatever has become of stdout."""
    with contextlib.suppress(Exception), _bars_cleared():
        start = "" if not OPEN_BARS else "\r\x1b[K" if sys.stdout.isatty() else "\n"
        # In one write, since another thread may be drawing a bar.
        text, out = f"{start}{line}\n", sys.__stdout__
        if out is None or out is not sys.stdout:
            print(text, end="", flush=True)
            return
        # What fails to leave stdout's own buffer stays there, and Python then exits with 120.
        out.flush()
        with os.fdopen(os.dup(out.fileno()), "w", -1, out.encoding, "backslashreplace") as direct:
            direct.write(text)


def _bars_cleared() -> contextlib.AbstractContextManager[object]:
    """tqdm draws its bars again afterwards. Rich takes over stdout, and so needs no help."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # With no bar, this would make tqdm's lock, which fixes how multiprocessing starts processes.
    if bars and getattr(bars, "_instances", None):
        cleared: contextlib.AbstractContextManager[object] = bars.external_write_mode()
        return cleared
    return contextlib.nullcontext()


def figure(value: float, digits: int = 3) -> str:
    """`0.00123`, `1,230` or `1.23e+06`, and never `1e+02`."""
    return f"{float(f'{value:.{digits}g}'):,g}"


def listing(names: Sequence[object], limit: int = 3) -> str:
    """`'a', 'b', 'c' and 9 more`."""
    shown = ", ".join(repr(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
