"""What the name of a file says: whether it holds events, whose they are, and since when."""

import re

# Copies in progress, and the markers that other tools leave beside an event file.
_NOT_EVENTS = re.compile(
    r"^\.|(\.(profile-empty|sagemaker-upload\w+|tmp|temp|part|partial|crc|lock|md5)|gstmp|~)$"
)
_TIME = re.compile(r"tfevents\.(\d{1,18})(?:\.|$)", re.ASCII)
_OURS = re.compile(r"events\.out\.tfevents\.\d{10}\.gradwatch\.(\d{1,9})", re.ASCII)


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not _NOT_EVENTS.search(name)


def is_ours(name: str) -> bool:
    return _OURS.fullmatch(name) is not None


def file_order(name: str, started: float) -> tuple[float, int, float, str]:
    """Sorts files by the time in their names, then by `started`, that of their first record.

    gradwatch's serial number comes between the two, since it holds even if a clock was wrong.
    """
    time, serial = _TIME.search(name), _OURS.fullmatch(name)
    return int(time[1]) if time else started, int(serial[1]) if serial else 0, started, name
