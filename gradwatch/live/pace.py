"""How often to look at a growing run."""

import contextlib
import time
from collections.abc import Iterator

# Of one processor's time.
_SHARE = 0.015
# A step takes up to two seconds to reach the disk, and its finding must arrive within ten.
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 6.0


class Pace:
    """`pause` is how long to wait after a `round` of looks, by what that one cost."""

    def __init__(self) -> None:
        self.pause, self._began = _LEAST_SECONDS, time.monotonic()

    @contextlib.contextmanager
    def round(self) -> Iterator[None]:
        started = time.process_time()
        yield
        # Most mistakes show at the start, which is worth a few more looks.
        early = (time.monotonic() - self._began) / 3
        earned = (time.process_time() - started) / _SHARE
        self.pause = max(_LEAST_SECONDS, min(earned, early, _MOST_SECONDS))
