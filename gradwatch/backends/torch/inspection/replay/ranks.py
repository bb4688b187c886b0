"""Brings an origin to the process that writes, from the one whose batch failed.

It goes through the group's key-value store, and so is no collective that another could wait on.
"""

import itertools
import time
from dataclasses import replace

import msgspec
import torch

from gradwatch.backends.torch import internals, shards
from gradwatch.events.inspections import Origin

# The others began their replays with this one's, and so need about as long.
_MORE_SECONDS, _PATIENCE = 5.0, 2.0
_SESSIONS = itertools.count()


class Ranks:
    def __init__(self) -> None:
        self._session = next(_SESSIONS)

    def agreed(self, own: Origin, call: int, seconds: float) -> Origin:
        """`seconds` is how long this process's replay took. Only the first process ever waits."""
        if not shards.has_peers():
            return own
        group, store = torch.distributed, internals.store_of_the_group()
        keys = [f"gradwatch/{self._session}/{call}/{n}" for n in range(group.get_world_size())]
        if rank := group.get_rank():
            store.set(keys[rank], msgspec.json.encode(own))
        if rank or own.where != "unknown":
            return own
        deadline = time.monotonic() + _MORE_SECONDS + _PATIENCE * seconds
        for rank, key in list(enumerate(keys))[1:]:
            while not (is_there := store.check([key])) and time.monotonic() < deadline:
                time.sleep(0.02)
            origin = msgspec.json.decode(store.get(key), type=Origin) if is_there else own
            if origin.where != "unknown":
                advice = f"{origin.advice} It was on rank {rank}, whose failed_batch holds it."
                return replace(origin, advice=advice)
        return own
