"""Names that every process must remember for a while, wherever the next request arrives."""

import os
from typing import Literal

from msgspec import Struct

from queue_runtime_broker.engine.persistence.shared_records import SharedRecord
from queue_runtime_broker.store.protocol import Store

MAX_PER_GROUP = 1_000


class _Groups(Struct):
    type: Literal["ExpiringNames"]
    groups: dict[str, dict[str, int]]
    """When each name expires."""


class ExpiringNames:
    """A full group forgets the name that is nearest to its expiry, and spares the other groups.

    The caller chooses the clock and its unit.
    """

    def __init__(self, stream: int) -> None:
        self._record = SharedRecord(stream, _Groups)

    async def has(self, store: Store, group: str, name: str, now: int) -> bool:
        stored = await self._record.read(store)
        return stored is not None and stored.groups.get(group, {}).get(name, now) > now

    async def add(self, store: Store, group: str, name: str, now: int, until: int) -> None:
        def change(stored: _Groups | None) -> _Groups:
            groups = {
                each: live
                for each, names in (stored.groups if stored else {}).items()
                if (live := {name: end for name, end in names.items() if end > now})
            }
            names = groups.setdefault(group, {})
            if name not in names and len(names) >= MAX_PER_GROUP:
                del names[min(names, key=names.__getitem__)]
            names[name] = until
            return _Groups("ExpiringNames", groups)

        await self._record.update(store, change, os.urandom)


CONSOLE_SIGN_OUTS = ExpiringNames(21)
DELETED_SQS_QUEUES = ExpiringNames(22)
