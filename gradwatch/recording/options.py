"""The arguments that the callbacks and `watch` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gradwatch.causes.finding import Finding
from gradwatch.chain import arguments
from gradwatch.recording.reacting.forwarding.trackers import LogTo, check_log_to


@dataclass
class Options:
    detail_every: int = 10
    initial_step: int | None = None
    verbose: bool = True
    probe_every: int | None = 500
    replay: bool = True
    save_batch: bool = False
    numbered: bool = False
    on_finding: Callable[[Finding], object] | None = None
    stop_on: Literal["warning", "error"] | None = None
    log_to: LogTo | None = None

    def __post_init__(self) -> None:
        self.detail_every = arguments.whole(self.detail_every, "detail_every")
        if self.initial_step is not None:
            self.initial_step = arguments.whole(self.initial_step, "initial_step", minimum=0)
        if self.probe_every is not None:
            self.probe_every = arguments.whole(self.probe_every, "probe_every")
        if self.save_batch and not self.replay:
            raise ValueError("save_batch writes the batch that replay keeps: leave replay on.")
        if self.on_finding is not None:
            arguments.function(self.on_finding, "on_finding")
        if self.stop_on is not None:
            arguments.one_of(self.stop_on, ("warning", "error"), "stop_on")
        if self.log_to is not None:
            check_log_to(self.log_to)
        if any(map(inspect.iscoroutinefunction, (self.on_finding, self.log_to))):
            raise TypeError(
                "on_finding and log_to are called on a thread with no event loop. "
                "Pass a plain function, which may call asyncio.run."
            )
