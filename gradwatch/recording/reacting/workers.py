"""How the chief, which alone checks the run, brings all workers to stop on the same step.

It leaves word in the key-value store through which the workers found each other. Unlike a
collective, that touches no device, and the chief never waits.
"""

import itertools
import pickle
from collections.abc import Callable

from gradwatch.causes.finding import Finding
from gradwatch.recording.backend import Store

# Workers must all raise or stop on the same step, or the rest would wait for the one that left.
STEPS_BETWEEN_TURNS = 16
_SECONDS_TO_WAIT, _SECONDS_TO_GLANCE = 60.0, 0.01
_GO_ON = "-"


class Agreement:
    """All workers call `on` after the same steps."""

    # Every process counts alike, through all its trainings.
    _turns = itertools.count()

    def __init__(self, store: Store, is_chief: bool, warn: Callable[[str], None]) -> None:
        self._store, self._is_chief, self._warn = store, is_chief, warn
        self._key: str | None = None
        self._said: Finding | None = None
        self._patience = _SECONDS_TO_WAIT

    def on(self, reason: Finding | None) -> Finding | None:
        """The chief's `reason` of the turn before.

        They have all trained together since then, so it is there, and no one has to wait for it.
        """
        before, self._key = self._key, f"gradwatch/stop/{next(self._turns)}"
        try:
            if self._is_chief:
                self._store.set(self._key, pickle.dumps(reason).hex() if reason else _GO_ON)
                said, self._said = self._said, reason
                return said
            word = self._store.get(before, self._patience) if before else _GO_ON
        except Exception as error:  # whatever went wrong with observing, training must go on
            self._patience = _SECONDS_TO_GLANCE
            self._warn(
                "gradwatch's workers could not agree on whether to stop, and training goes on. "
                f"Each needs the same stop_on, and the same number of steps. {error!r}"
            )
            return None
        self._patience = _SECONDS_TO_WAIT
        return None if word == _GO_ON else pickle.loads(bytes.fromhex(word))
