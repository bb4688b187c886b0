"""Events of plain scalars as bytes: one by one, or those of many steps at once."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from gradwatch.events.block import Floats, Records

# Beyond float32, a simple value would turn into Inf, which reads as a failure.
_LARGEST_SIMPLE = 3.4e38
# What protobuf puts before these fields of an Event.
_WALL_TIME, _STEP, _SUMMARY = 0x09, 0x10, 0x2A


class Series(NamedTuple):
    """A tag's value on each step, and whether it is written there."""

    values: Floats
    is_due: Records


def scalar_event(step: int, wall_time: float, values: Mapping[str, float]) -> bytes:
    event = event_pb2.Event(step=step, wall_time=wall_time)
    for tag, value in values.items():
        if _LARGEST_SIMPLE < abs(value) < np.inf:
            entry = event.summary.value.add(tag=tag)
            entry.metadata.plugin_data.plugin_name = "scalars"
            entry.tensor.dtype = types_pb2.DT_DOUBLE
            entry.tensor.double_val.append(value)
        else:
            event.summary.value.add(tag=tag, simple_value=value)
    data: bytes = event.SerializeToString()
    return data


def scalar_events(steps: Records, wall_times: Floats, by_tag: Mapping[str, Series]) -> list[bytes]:
    """The `scalar_event` of each step. Through protobuf, they are most of what a drain costs."""
    values, is_due = (np.column_stack(columns) for columns in zip(*by_tag.values(), strict=True))
    entries = [_entry(tag) for tag in by_tag]
    sizes = np.array([len(entry) for entry in entries])
    summaries = np.tile(np.frombuffer(b"".join(entries), np.uint8), (len(steps), 1))
    with np.errstate(all="ignore"):
        numbers = values.astype("<f4").view(np.uint8)
    summaries[:, (sizes.cumsum()[:, None] + np.arange(-4, 0)).ravel()] = numbers
    times, lengths = wall_times.astype("<f8")[:, None].view(np.uint8), is_due @ sizes
    # Each part is a row of bytes for each event, with those that are kept. A field of 0 has none.
    parts = [
        _field(_WALL_TIME, times, np.ones(times.shape, bool), wall_times != 0),
        _field(_STEP, *_varints(steps), steps != 0),
        _field(_SUMMARY, *_varints(lengths), lengths != 0),
        (summaries, is_due.repeat(sizes, axis=1)),
    ]
    table, kept = (np.hstack(own) for own in zip(*parts, strict=True))
    data, ends = table[kept].tobytes(), np.count_nonzero(kept, axis=1).cumsum()
    events = [data[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]
    for row in np.flatnonzero((np.isfinite(values) & (abs(values) > _LARGEST_SIMPLE)).any(axis=1)):
        due = itertools.compress(zip(by_tag, values[row], strict=True), is_due[row])
        events[row] = scalar_event(steps[row], wall_times[row], dict(due))
    return events


def _entry(tag: str) -> bytes:
    """A simple value as a summary holds it. The last four bytes are the number."""
    entry = summary_pb2.Summary.Value(tag=tag, simple_value=0)
    data: bytes = summary_pb2.Summary(value=[entry]).SerializeToString()
    return data


def _field(key: int, content: Records, kept: Records, is_set: Records) -> tuple[Records, Records]:
    keys = np.full(len(content), key, np.uint8)
    return np.column_stack([keys, content]), np.column_stack([is_set, kept & is_set[:, None]])


def _varints(numbers: Records) -> tuple[Records, Records]:
    """Seven bits in a byte, the lowest first. The eighth says that more follow."""
    unsigned = numbers.astype(np.uint64)
    shifts = np.arange(0, int(unsigned.max()).bit_length() or 1, 7, dtype=np.uint64)
    rests = unsigned[:, None] >> shifts
    digits = np.where(rests > 0x7F, rests | 0x80, rests).astype(np.uint8)
    return digits, (rests > 0) | (shifts == 0)
