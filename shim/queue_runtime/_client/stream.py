"""What `stream()` iterates over: a receive loop that keeps its prefetched messages locked."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable

from queue_runtime._client.connection import Connection
from queue_runtime._client.leases import Lease, Leases
from queue_runtime._client.outages import OUTAGE_ERRORS, retry_past_damage, retry_through_outages
from queue_runtime._client.prefetched import Prefetched
from queue_runtime._client.session_progress import SessionProgress
from queue_runtime._model import validation
from queue_runtime._model.arguments import Source
from queue_runtime._model.capabilities import Support
from queue_runtime._model.clock import Timer
from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MAX_WAIT_SECONDS
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument, LockLost, QueueError, SessionLockLost

POLL_SECONDS = 20
STALLED_SECONDS = 5
"""Prefetched messages go back to their queue if the application takes none for this long."""

Receive = Callable[[int, float], Awaitable[list[ReceivedMessage]]]


class Stream:
    """It receives only when it is asked for a message and has none, so no receive outlives it."""

    def __init__(
        self,
        connection: Connection,
        source: Source,
        receive: Receive,
        prefetched: Prefetched,
        prefetch: int,
        wait: Duration | None,
    ) -> None:
        self._count = max(1, validation.whole_number("prefetch", prefetch, 0, MAX_BATCH_MESSAGES))
        self._wait = None if wait is None else validation.seconds("wait", wait, 0, MAX_WAIT_SECONDS)
        self._receive = receive
        self._connection, self._source = connection, source
        if self._connection.closed:
            raise InvalidArgument("the client is closed")
        self._prefetched = prefetched
        self._leases = Leases(self._connection, self._source.queue, None)
        self._can_release = self._connection.capabilities["release"] is Support.NATIVE

    async def next(self) -> ReceivedMessage | None:
        """None at the end."""
        raise NotImplementedError

    async def close(self) -> None:
        self._leases.close()
        await self._prefetched.try_to_release()

    async def messages(self) -> AsyncGenerator[ReceivedMessage, None]:
        try:
            while (message := await self.next()) is not None:
                yield message
        finally:
            await self.close()

    def _ended(self) -> bool:
        return self._connection.closed

    async def _fetch(self, *, through_outages: bool) -> list[ReceivedMessage] | None:
        """None if the stream has ended. The messages are also added to the prefetched ones."""
        wait = POLL_SECONDS if self._wait is None else self._wait

        async def receive() -> list[ReceivedMessage]:
            try:
                return [] if self._ended() else await self._receive(self._count, wait)
            except QueueError:
                if self._ended():
                    return []
                raise

        patient = through_outages and self._wait is None
        now = asyncio.get_running_loop().time
        started = now()
        retry = retry_through_outages if patient else retry_past_damage
        if messages := await retry(self._source.queue, receive):
            self._prefetched.add(messages)
            return messages
        # A session on plain SQS has one message, and then answers at once that it has no more.
        exhausted = self._source.session is not None and now() - started < wait / 2
        return None if self._wait is not None or (exhausted and not patient) else []

    async def _still_locked(self, lease: Lease) -> bool:
        """A renewal is overdue if the application has blocked the event loop."""
        if not lease.lost and lease.renew_at <= self._leases.now():
            try:
                until = await lease.renew_with(await self._connection.provider())
                self._leases.extend(lease, until)
            except (LockLost, *OUTAGE_ERRORS) as error:
                if isinstance(error, LockLost) or self._leases.now() >= lease.expires_at:
                    self._leases.lose(lease, error)
        return not lease.lost


class QueueStream(Stream):
    """On a queue, a subscription or dead letters, where each message has a lock of its own."""

    def __init__(
        self,
        connection: Connection,
        source: Source,
        receive: Receive,
        prefetch: int,
        wait: Duration | None,
    ) -> None:
        prefetched = Prefetched(connection.settle, source, connection.prefetched)
        super().__init__(connection, source, receive, prefetched, prefetch, wait)
        self._held: dict[int, Lease] = {}
        """By the `id` of each prefetched message."""
        self._taken_at = 0.0
        self._stall_timer: Timer | None = None
        self._releasing: asyncio.Task[None] | None = None

    async def next(self) -> ReceivedMessage | None:
        prefetched = self._prefetched
        self._taken_at = float("inf")  # The application is not stalled while it waits here.
        while not self._ended():
            if prefetched.stale:
                await prefetched.try_to_release()
            if not prefetched.messages:
                self._stop_renewing()
                if (messages := await self._fetch(through_outages=True)) is None:
                    break
                if len(messages) == 1 and not self._ended():
                    return prefetched.take()
                self._held = {id(one): self._leases.hold(self._source, one) for one in messages}
                continue
            lease = self._held[id(prefetched.messages[0])]
            locked = await self._still_locked(lease)
            if self._ended() or prefetched.stale or not prefetched.messages:
                continue
            message = prefetched.take()
            self._leases.drop(self._held.pop(id(message)))
            if locked:
                self._taken_at = self._leases.now()
                self._watch_for_stall(STALLED_SECONDS)
                return message
        return None

    async def close(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        await super().close()

    def _stop_renewing(self) -> None:
        while self._held:
            self._leases.drop(self._held.popitem()[1])

    def _watch_for_stall(self, seconds: float) -> None:
        # Where releasing uses up a delivery, a slow application would dead-letter its own backlog.
        if self._stall_timer is None and self._prefetched.messages and self._can_release:
            self._stall_timer = self._connection.clock.call_later(seconds, self._check_for_stall)

    def _check_for_stall(self) -> None:
        self._stall_timer = None
        left = self._taken_at + STALLED_SECONDS - self._leases.now()
        if left > 0.001:
            self._watch_for_stall(min(left, STALLED_SECONDS))
        elif self._prefetched.messages:
            self._stop_renewing()
            self._prefetched.stale = True
            self._releasing = asyncio.create_task(self._prefetched.try_to_release())


class SessionStream(Stream):
    """In a session, whose one lock covers its messages. The session owns the prefetched ones."""

    def __init__(
        self,
        connection: Connection,
        source: Source,
        receive: Receive,
        progress: SessionProgress,
        prefetch: int,
        wait: Duration | None,
    ) -> None:
        super().__init__(connection, source, receive, progress.prefetched, prefetch, wait)
        self._progress = progress
        self._lease: Lease | None = None
        if not self._can_release:
            # Each failure of one message would use up a delivery of those behind it.
            self._count = 1

    async def next(self) -> ReceivedMessage | None:
        connection, prefetched = self._connection, self._prefetched
        if self._lease is None:
            self._lease = self._leases.hold(self._source)
            self._progress.on_closing.append(self._leases.close)
        # Only the broker can repeat a receive that went unanswered. Any other failed receive may
        # have locked messages, which the next would skip.
        repeatable = connection.on_broker and connection.crypto is None
        while not self._ended():
            self._progress.raise_failures()
            if prefetched.stale or not prefetched.messages:
                if await self._fetch(through_outages=repeatable) is None:
                    break
            elif not await self._still_locked(self._lease) and not self._ended():
                raise SessionLockLost("the session's lock could not be renewed")
            elif prefetched.messages and not prefetched.stale:
                return prefetched.take()
        return None

    async def close(self) -> None:
        if self._lease is not None:
            self._progress.on_closing.remove(self._leases.close)
        await super().close()

    def _ended(self) -> bool:
        return self._connection.closed or self._progress.closing
