"""The locks that this client holds.

A standard queue accepts an expired or reused receipt handle, and may then delete a message that
someone else is working on. So each lock's deadline is kept here, and checked before any call.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass

from queue_runtime._model.arguments import Request, Source
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._protocols.sqs.names import fifo_name
from queue_runtime._providers.sqs.arrivals import Arrival
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime.errors import LockLost, SessionLockLost

_FEWEST_TO_SWEEP = 100


@dataclass(slots=True, eq=False)
class Lock:
    """One delivery. On a session queue it is also the session's lock, and outlasts the message."""

    receipt: str
    queue: Queue
    url: str
    arrival: Arrival
    unseen: ReceivedMessage | None = None
    """A session's message, until its holder asks for it."""
    busy: bool = False
    settled_by: Request | None = None
    copied: bool = False
    maybe_deleted: bool = False
    hiding: asyncio.Lock | None = None
    """Serialises changes of visibility, so that no renewal takes effect after an abandon."""

    @property
    def dead(self) -> bool:
        return self.url != self.queue.url


class Locks:
    def __init__(self, uptime: Callable[[], float]) -> None:
        self._uptime = uptime
        self._held: dict[str, Lock] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def add(self, queue: Queue, url: str, arrival: Arrival) -> Lock:
        if len(self._held) >= self._sweep_at:
            now = self._uptime()
            self._held = {k: lock for k, lock in self._held.items() if now < lock.arrival.deadline}
            self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._held))
        lock = Lock(os.urandom(16).hex(), queue, url, arrival)
        self._held[lock.receipt] = lock
        return lock

    def remove(self, lock: Lock) -> None:
        self._held.pop(lock.receipt, None)

    def remove_all(self, url: str) -> None:
        self._held = {k: lock for k, lock in self._held.items() if lock.url != url}

    def of_session(self, source: Source) -> Lock:
        assert source.session is not None
        lock = self._held.get(source.session.token)
        if lock is None or self._uptime() >= lock.arrival.deadline:
            raise SessionLockLost(
                f"the lock on session {source.session.session_id!r} has expired or was closed"
            )
        return lock

    def of_message(
        self, source: Source, message: ReceivedMessage, request: Request | None = None
    ) -> Lock:
        """A settled lock is found only by the `request` that settled it."""
        lock = self._held.get(message.receipt or "")
        if source.session is not None and lock is not self.of_session(source):
            lock = None
        if lock is not None and _belongs(lock, source):
            if lock.settled_by is None and self._uptime() < lock.arrival.deadline:
                return lock
            if request is not None and lock.settled_by == request:
                return lock
        raise LockLost(
            f"the lock on message {message.message_id!r} has expired, was already used, "
            "or belongs to another queue or client"
        )


def _belongs(lock: Lock, source: Source) -> bool:
    same_queue = fifo_name(lock.queue.definition.name) == fifo_name(source.queue)
    return same_queue and lock.dead == source.dead_letters
