"""Learns that a step's loss or gradient was not finite, without waiting for the device."""

import math
from collections import deque
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Awaited(Generic[T]):
    """Holds what goes with each number until it has reached the host."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[torch.Tensor | float, torch.Event | None, T]] = deque()

    def add(self, number: torch.Tensor | float, held: T) -> None:
        arrival = None
        if isinstance(number, torch.Tensor) and number.device.type in ("cuda", "xpu"):
            arrival, stream = (
                torch.Event(number.device),
                torch.accelerator.current_stream(number.device),
            )
            number = number.to("cpu", non_blocking=True)
            arrival.record(stream)
        self._waiting.append((number, arrival, held))

    def first_failed(self, *, waiting: bool) -> T | None:
        while self._waiting:
            number, arrival, held = self._waiting[0]
            if arrival is not None and not arrival.query():
                if not waiting:
                    break
                arrival.synchronize()
            self._waiting.popleft()
            if not math.isfinite(number.tolist() if isinstance(number, torch.Tensor) else number):
                return held
        return None

    def clear(self) -> None:
        self._waiting.clear()
