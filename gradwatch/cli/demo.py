"""`gradwatch demo`: trains a small model into a NaN while the dashboard follows it."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from gradwatch._lazy import load_training
from gradwatch.cli.usage import Port, bad_input_exits, say
from gradwatch.dashboard.child import running_dashboard


def demo(
    port: Port = None,
    seconds: Annotated[float, typer.Option(min=0, help="About how long training takes.")] = 40,
) -> None:
    """Train a small model into a NaN while the dashboard follows it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Being told to stop must take the dashboard and the temporary folder along, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with bad_input_exits(), contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        say("Loading TensorFlow ...")
        training = load_training("keras.demo", "gradwatch demo")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradwatch-")))
        address = stack.enter_context(running_dashboard([str(folder)], port))
        say(f"Open {address} to watch it train. Something will go wrong.")
        training.train(folder / "demo", seconds)
        say(f"Training is over. The dashboard stays at {address} (Ctrl-C stops it)")
        while True:
            time.sleep(1)
