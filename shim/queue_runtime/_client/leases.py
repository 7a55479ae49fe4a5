"""The locks that a worker or a stream holds, and their renewal."""

import asyncio
import logging
import math
from collections.abc import Callable
from datetime import datetime

from queue_runtime._client.connection import Connection
from queue_runtime._model.arguments import Source
from queue_runtime._model.clock import Timer
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.uptime import uptime_of
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import QueueError, TransientError
from queue_runtime.telemetry import metrics

log = logging.getLogger("queue_runtime.worker")

_RENEW_AFTER = 1 / 3
_RETRY_AFTER = 1 / 10
_RENEW_EARLY_BY = 1 / 100
"""Each check goes through every lease, so renewals that are nearly due start in the same one."""
_ASSUMED_LOCK_SECONDS = 30
_MIN_LOCK_SECONDS = 1


class Lease:
    """A lock that is kept renewed: on `message`, or else on the session of `source`."""

    __slots__ = (
        "expires_at",
        "length",
        "lost",
        "message",
        "renew_at",
        "renewal",
        "settling",
        "source",
        "watchers",
    )

    length: float
    renew_at: float
    expires_at: float

    def __init__(self, source: Source, message: ReceivedMessage | None) -> None:
        self.source = source
        self.message = message
        self.lost = False
        self.settling = False
        self.renewal: asyncio.Task[None] | None = None
        self.watchers: list[Callable[[], None]] = []

    def notify(self) -> None:
        for watcher in self.watchers.copy():
            watcher()

    async def renew_with(self, provider: Provider) -> datetime:
        if self.message is None:
            assert self.source.session is not None
            until = self.source.session.locked_until = await provider.renew_session(self.source)
        else:
            until = self.message.locked_until = await provider.renew(self.source, self.message)
        return until


class Leases:
    """Renews every held lock a third of the way through. One timer serves them all."""

    def __init__(self, connection: Connection, queue: str, lock_duration: float | None) -> None:
        self.held: dict[Lease, None] = {}
        self.lock_duration = lock_duration
        self._connection = connection
        self._clock = connection.clock
        self.now = uptime_of(connection.clock)
        """`renew_at` and `expires_at` are uptimes, so a step of the wall clock moves neither."""
        self._metrics = metrics.by_provider[connection.capabilities.provider][queue]
        self._timer: Timer | None = None
        self._timer_due = math.inf

    def hold(self, source: Source, message: ReceivedMessage | None = None) -> Lease:
        lease = Lease(source, message)
        locked = message or source.session
        self.extend(lease, locked.locked_until if locked else None)
        self.held[lease] = None
        self._wake_at(lease.renew_at)
        return lease

    def drop(self, lease: Lease) -> None:
        self.held.pop(lease, None)
        if lease.renewal is not None:
            lease.renewal.cancel()

    def close(self) -> None:
        for lease in list(self.held):
            self.drop(lease)
            _mark_lost(lease)
        if self._timer is not None:
            self._timer.cancel()

    def lose(self, lease: Lease, cause: object) -> None:
        self.held.pop(lease, None)
        if lease.lost:
            return
        _mark_lost(lease)
        self._metrics.locks_lost += 1
        session = lease.source.session
        message_id = lease.message and lease.message.message_id
        session_id = session and session.session_id
        log.warning(
            "lost the lock on %r, so its work may be done again: %s",
            message_id or session_id,
            cause,
            extra={
                "event": "lock_lost",
                "queue": lease.source.queue,
                "message_id": message_id,
                "session_id": session_id,
            },
        )

    def extend(self, lease: Lease, until: datetime | None) -> None:
        # `until` is by the provider's clock, which may be off from ours in either direction. It
        # can only bring a renewal forward, as it must when the queue's locks were made shorter.
        now = self.now()
        longest = self.lock_duration or _ASSUMED_LOCK_SECONDS
        stated = longest if until is None else until.timestamp() - self._clock.now()
        lease.length = min(longest, max(stated, _MIN_LOCK_SECONDS))
        lease.renew_at = now + lease.length * _RENEW_AFTER
        lease.expires_at = now + max(self.lock_duration or stated, lease.length)

    def _wake_at(self, due: float) -> None:
        if due < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_due = due
            self._timer = self._clock.call_later(max(0, due - self.now()), self._renew_due)

    def _renew_due(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if self._connection.closed:
            self.close()
        now = self.now() + 0.001
        for lease in list(self.held):
            if lease.renewal is None and lease.renew_at <= now + lease.length * _RENEW_EARLY_BY:
                lease.renewal = asyncio.create_task(self._renew(lease))
            elif lease.renewal is not None and lease.expires_at <= now:
                self.drop(lease)
                self._renewal_failed(lease, "its renewal got no answer in time")
                continue
            # Even a renewal that starts late gets a moment to be answered.
            answered_by = max(lease.expires_at, now + lease.length * _RETRY_AFTER)
            self._wake_at(answered_by if lease.renewal else lease.renew_at)

    async def _renew(self, lease: Lease) -> None:
        try:
            self.extend(lease, await lease.renew_with(await self._connection.provider()))
        except QueueError as error:
            now = self.now()
            if not isinstance(error, TransientError) or now >= lease.expires_at:
                self._renewal_failed(lease, error)
                return
            lease.renew_at = min(now + lease.length * _RETRY_AFTER, lease.expires_at)
        finally:
            lease.renewal = None
        self._wake_at(lease.renew_at)

    def _renewal_failed(self, lease: Lease, cause: object) -> None:
        if lease.settling:  # The settlement may have ended the lock, and will say if it did not.
            self.held.pop(lease, None)
        else:
            self.lose(lease, cause)


def _mark_lost(lease: Lease) -> None:
    lease.lost = True
    lease.notify()
