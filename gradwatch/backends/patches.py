"""Replaces attributes on instances for the length of an `ExitStack`."""

import contextlib


class Patches(contextlib.ExitStack):
    def set(self, target: object, name: str, value: object) -> None:
        """This writes straight to its `__dict__`, so that Keras tracks and saves none of it."""
        own = vars(target)
        if name in own:
            self.callback(own.__setitem__, name, own[name])
        else:
            self.callback(own.pop, name, None)
        own[name] = value
