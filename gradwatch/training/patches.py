"""Replace attributes on instances, and put them back."""

from typing import Any, Self

_MISSING = object()


class Patches:
    """Writes straight to an instance's `__dict__`, so that Keras tracks and saves none of it."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        self._replaced.append((target, name, vars(target).get(name, _MISSING)))
        vars(target)[name] = value

    def undo(self) -> None:
        while self._replaced:
            target, name, value = self._replaced.pop()
            if value is _MISSING:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
