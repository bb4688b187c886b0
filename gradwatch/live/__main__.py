"""The other end of `recording/reacting/checker.py`.

A request is `[folder, first_step]`, or None once training has ended. A reply is a pickle of a
finding, of the text of a warning, or of None after the last check.
"""

import contextlib
import pickle
import queue
import sys

from gradwatch._children import follow_parent
from gradwatch.live.follower import Follower
from gradwatch.live.pace import Pace
from gradwatch.runs import open_run


def _reply(reply: object) -> None:
    sys.stdout.buffer.write(pickle.dumps(reply))
    sys.stdout.buffer.flush()


def _main() -> None:
    requests: queue.SimpleQueue[tuple[str, int] | None] = queue.SimpleQueue()
    follow_parent(requests.put)
    first_steps: dict[str, int] = {}
    followers: dict[str, Follower] = {}
    pace, has_ended, has_warned = Pace(), False, False
    while not has_ended:
        with contextlib.suppress(queue.Empty):
            request = requests.get(timeout=pace.pause)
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
                        _reply(f"gradwatch could not check {folder!r}, and goes on: {error!r}")
                    has_warned = True
                for finding in findings:
                    if finding.at_least("warning"):
                        _reply(finding)
    _reply(None)


if __name__ == "__main__":
    _main()
