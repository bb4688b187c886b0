"""Warnings from any thread, which the training thread gives."""

import contextlib
from collections import deque
from collections.abc import Iterator

from gradwatch.chain.problems import warn


class HeldWarnings:
    """Only on the training thread do the user's warning filters and line numbers work as usual."""

    def __init__(self) -> None:
        self.topics: set[str] = set()
        self._messages: deque[str] = deque()

    def add(self, message: str, topic: str | None = None) -> None:
        """Only the first of a topic counts. With no topic, only the first of these words."""
        if (topic or message) not in self.topics:
            self.topics.add(topic or message)
            self._messages.append(message)

    @contextlib.contextmanager
    def trying_to(self, action: str) -> Iterator[None]:
        """An exception becomes a warning: whatever goes wrong with observing, training goes on."""
        try:
            yield
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip()[:300]}"
            self.add(f"gradwatch could not {action}, and training goes on. {reason}", action)

    def give(self) -> None:
        while self._messages:
            warn(self._messages.popleft())
