"""Loads the training side, and so TensorFlow, when it is first used."""

from importlib import import_module
from types import ModuleType


def load_training(module: str, purpose: str) -> ModuleType:
    """Import `gradwatch.training.<module>`; `purpose` says who needs it if that fails."""
    try:
        return import_module(f"gradwatch.training.{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("tensorflow", "keras"):
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs TensorFlow, which is not installed: run `pip install tensorflow`. "
            "Reading runs and the dashboard work without it.",
            name=error.name,
        ) from None
