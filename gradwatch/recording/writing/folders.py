"""The folder that a run is recorded to: it must be local, writable and no other session's."""

import contextlib
import errno
import itertools
import os
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradwatch.recording.backend import Backend

_CLAIMED: set[Path] = set()
# The optimizer that each numbered folder was given to.
_OWNERS: weakref.WeakValueDictionary[Path, object] = weakref.WeakValueDictionary()


def run_folder(logdir: object) -> Path:
    if not isinstance(logdir, str | os.PathLike) or not os.fspath(logdir):
        raise TypeError(f"logdir must be a folder such as 'runs/first', but got {logdir!r}.")
    text = str(os.fspath(logdir)).removeprefix("file://")
    if "://" in text:
        raise ValueError(
            f"gradwatch cannot record to {text!r}: an object store cannot append, so a crash would "
            "lose the run. Record to a local folder and copy it as it grows, with `aws s3 sync`, "
            "`gcloud storage rsync` or rclone. open_run and the dashboard read the copy by its URL."
        )
    try:
        expanded = Path(text).expanduser()
    except RuntimeError:
        user = Path(text).parts[0]
        raise ValueError(
            f"gradwatch cannot record to {text!r}: {user!r} is no user's home folder. Write "
            f"'~/...' for your own, or './{user}' for a folder of that name."
        ) from None
    # Unlike `resolve`, this leaves a loop of links for `check_writable` to explain.
    return Path(os.path.realpath(expanded))


def check_writable(folder: Path) -> None:
    """Fail before training starts. A full disk may clear up, so that only warns, later."""
    # Not with `tempfile`, which on Windows tries two billion names in a folder that refuses.
    probe = folder / f".gradwatch-{uuid.uuid4().hex}"
    try:
        with contextlib.suppress(FileExistsError):  # the probe's own error says more
            folder.mkdir(parents=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            cause = "it is a file" if os.path.isfile(folder) else error.strerror  # noqa: PTH113
            raise type(error)(
                f"gradwatch cannot write to {str(folder)!r}: {cause}. Choose another logdir."
            ) from None


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    if folder in _CLAIMED:
        raise ValueError(
            f"Another watcher is already recording to {str(folder)!r}. A run is one optimizer's: "
            "give each its own folder, such as 'runs/gan/generator'."
        )
    _CLAIMED.add(folder)
    try:
        yield
    finally:
        _CLAIMED.discard(folder)


def numbered_folder(logdir: Path, backends: Sequence[Backend]) -> Path:
    """The optimizer's own from before, the last if it was restored, or else the next free one."""
    optimizer = backends[0].optimizer
    for folder, owner in list(_OWNERS.items()):
        if owner is optimizer and folder.parent == logdir:
            return folder
    with contextlib.suppress(OSError):  # writing will say what is wrong
        names = (path.name for path in logdir.iterdir())
        last = max((int(name) for name in names if name.isascii() and name.isdigit()), default=-1)
        folder = logdir / str(max(last, 0))
        is_fresh = not any(backend.iterations() for backend in backends)
        for number in itertools.count(last + 1) if is_fresh and backends[0].is_chief else ():
            with contextlib.suppress(FileExistsError):  # another process took it first
                (folder := logdir / str(number)).mkdir()
                break
        _OWNERS[folder] = optimizer
        return folder
    return logdir / "0"
