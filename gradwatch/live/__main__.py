"""The other end of `recording/reacting/checker.py`. Each request and reply is a pickle.

A request is `(folder, first_step)`, or None once training has ended. A reply is a finding, the
text of a warning, or None after the last check.
"""

import os
import pickle
import queue
import sys
import threading
from pathlib import Path

from gradwatch.live.follower import Follower
from gradwatch.live.pace import Pace
from gradwatch.runs import open_run

_Request = tuple[Path, int] | None


def _listen(requests: "queue.SimpleQueue[_Request]") -> None:
    try:
        while request := pickle.load(sys.stdin.buffer):
            requests.put(request)
        requests.put(None)
    except (EOFError, pickle.PickleError):
        os._exit(0)  # the training process is gone


def _reply(reply: object) -> None:
    sys.stdout.buffer.write(pickle.dumps(reply))
    sys.stdout.buffer.flush()


def _main() -> None:
    requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    first_steps: dict[Path, int] = {}
    followers: dict[Path, Follower] = {}
    pace, has_ended, has_warned = Pace(), False, False
    while not has_ended:
        try:
            request = requests.get(timeout=pace.pause)
        except queue.Empty:
            pass
        else:
            first_steps.update([request] if request else [])
            has_ended = request is None
        with pace.round():
            for folder, first_step in first_steps.items():
                try:
                    if folder not in followers:
                        followers[folder] = Follower(open_run(folder), first_step)
                    findings = followers[folder].look(has_ended=has_ended)
                except Exception as error:  # the next look may well succeed
                    findings = []
                    if not has_warned:
                        _reply(f"gradwatch could not check {str(folder)!r}, and goes on: {error!r}")
                    has_warned = True
                for finding in findings:
                    if finding.at_least("warning"):
                        _reply(finding)
    _reply(None)


if __name__ == "__main__":
    _main()
