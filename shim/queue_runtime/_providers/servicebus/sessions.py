"""Accepting, holding and listing sessions."""

import asyncio
import bisect
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

from queue_runtime._model import clock as clocks
from queue_runtime._model.arguments import Request, SessionLock, Settlement
from queue_runtime._model.clock import Clock
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.servicebus import codec, limits
from queue_runtime._providers.servicebus.failures import TimedOut
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.receiver_link import SessionLink
from queue_runtime._providers.servicebus.receiving import ABANDON, Delivery, EntityReceiver
from queue_runtime._providers.servicebus.renewal import keep_locked
from queue_runtime.errors import (
    ConnectionFailed,
    QueueError,
    SessionLocked,
    SessionLockLost,
)

T = TypeVar("T")

_LONGEST_ACCEPT_SECONDS = 55
_POLL_SECONDS = 0.5
_EVER = codec.time_of(1)


class LockedSession(EntityReceiver):
    """A session that this client has locked. The lock ends when its link does."""

    def __init__(self, links: LinkPool, queue: str, link: SessionLink, clock: Clock) -> None:
        super().__init__(links, queue)
        self.link = link
        self.session_id, self.locked_until = link.session_id, link.first_locked_until
        self.token = secrets.token_urlsafe(16)
        self.paused_until = 0.0
        """After `abandon(delay=)`, the session delivers nothing until this time."""
        self._clock = clock

    def _check(self) -> None:
        if (failure := self.link.failure) is not None:
            raise SessionLockLost(f"session {self.session_id!r} was lost: {failure}") from failure
        if self.link.is_closing:
            raise SessionLockLost(f"session {self.session_id!r} is closed")

    async def _link(self, wait: float) -> SessionLink:
        return await self._requests()

    async def _requests(self, delivery: Delivery | None = None) -> SessionLink:
        self._check()
        return self.link

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        """The SDK finds that a connection has ended only when it next uses it."""
        self._check()
        try:
            return await call()
        except ConnectionFailed:
            self._check()
            raise

    def message(self, delivery: Delivery) -> ReceivedMessage:
        delivery.locked_until = self.locked_until
        return super().message(delivery)

    def find(self, message: ReceivedMessage, request: Request | None = None) -> Delivery:
        if message.receipt not in self.deliveries:
            self._check()
        return super().find(message, request)

    def forget_expired(self) -> None:
        """Its messages stay locked for as long as the session does."""

    async def take(self, count: int, wait: float) -> list[Delivery]:
        deadline = time.monotonic() + wait
        while await self._wait_for_pause_end(deadline):
            left = max(0, deadline - time.monotonic())
            taken = await self._call(partial(super().take, count, left))
            self._check()
            if self.paused_until <= self._clock.now():
                return taken
            await self.release(taken)  # Another task abandoned a message while this one waited.
        return []

    async def _wait_for_pause_end(self, deadline: float) -> bool:
        while (pause := self.paused_until - self._clock.now()) > 0:
            self._check()
            if (left := deadline - time.monotonic()) <= 0:
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, _POLL_SECONDS)):
                    await clocks.sleep(self._clock, pause)
        return True

    async def settle(
        self, deliveries: Sequence[Delivery], settlement: Settlement, request: Request | None = None
    ) -> None:
        await super().settle(deliveries, settlement, request)
        # Without this error, the caller would process messages that the next holder now has.
        if deliveries and self.deliveries and self.link.failure is not None:
            raise SessionLockLost(
                f"the settlement was made, but then session {self.session_id!r} was lost, "
                "and with it the messages that were still unsettled"
            ) from self.link.failure

    async def renew(self, deliveries: Sequence[Delivery] = ()) -> datetime:
        self.locked_until = await self._call(self.link.renew_session)
        return self.locked_until

    async def get_state(self) -> bytes | None:
        return await self._call(self.link.get_state)

    async def set_state(self, state: bytes | None) -> None:
        self._check()
        await self.link.set_state(state)

    async def close(self) -> None:
        """The service unlocks the session and its unsettled messages, and counts no delivery."""
        try:
            await self.link.detach()
        finally:
            self._links.discard(self.link)


class LockedSessions:
    def __init__(self, links: LinkPool, clock: Clock) -> None:
        self._links = links
        self._clock = clock
        self._held: dict[str, LockedSession] = {}
        self._paused: dict[LockedSession, asyncio.Task[None]] = {}
        self._listed: tuple[str, list[str]] = ("", [])

    @property
    def can_pause(self) -> bool:
        return len(self._paused) < limits.MAX_DELAY_LOCKS

    def find(self, queue: str, lock: SessionLock) -> LockedSession:
        session = self._held.get(lock.token)
        if session is None or session.queue != queue:
            raise SessionLockLost(f"session {lock.session_id!r} is closed")
        return session

    async def accept(self, queue: str, session_id: str | None, wait: float) -> SessionLock | None:
        now = self._clock.now()
        if due := [task for paused, task in self._paused.items() if paused.paused_until <= now]:
            await asyncio.wait(due)
        self._forget_lost()
        if (session := await self.open(queue, session_id, wait)) is None:
            return None
        self._held[session.token] = session
        return SessionLock(session.session_id, session.token, session.locked_until)

    async def open(self, queue: str, session_id: str | None, wait: float) -> LockedSession | None:
        path, deadline = self._links.path(queue), time.monotonic() + wait
        while True:
            left = max(0, deadline - time.monotonic())
            try:
                link = await self._links.session(
                    path, session_id, min(left, _LONGEST_ACCEPT_SECONDS)
                )
            except (TimedOut, SessionLocked):
                if time.monotonic() >= deadline:
                    if session_id is None:
                        return None
                    raise
                pause = _POLL_SECONDS if session_id is not None else _POLL_SECONDS / 10
                await asyncio.sleep(min(pause, deadline - time.monotonic()))
            else:
                return LockedSession(self._links, queue, link, self._clock)

    def _forget_lost(self) -> None:
        horizon = time.monotonic() - limits.FORGET_SECONDS
        for token, session in list(self._held.items()):
            if session.link.failure is not None and session.link.used_at < horizon:
                del self._held[token]

    async def close(self, lock: SessionLock, *, failed: bool) -> None:
        if (session := self._held.pop(lock.token, None)) is None:
            return
        unsettled = [d for d in session.deliveries.values() if d.settled_by is None]
        try:
            if failed and session.link.failure is None:
                # If this fails, the session is gone or going, and its messages are free.
                with suppress(QueueError):
                    await session.settle(unsettled, ABANDON)
        finally:
            if session.link.failure is None and session.paused_until > self._clock.now():
                self._paused[session] = asyncio.create_task(self._hold_until_due(session))
                await session.release(unsettled)
            else:
                await session.close()

    async def _hold_until_due(self, session: LockedSession) -> None:
        """Keep the lock until the delay is over, since only the lock stops other receivers."""
        try:
            with suppress(QueueError):
                await keep_locked(
                    self._clock, session.paused_until, session.locked_until, session.renew
                )
        finally:
            try:
                await session.close()
            finally:
                del self._paused[session]

    async def end_pauses(self, queue: str | None = None) -> None:
        paused = {s: task for s, task in self._paused.items() if queue in (None, s.queue)}
        for task in paused.values():
            task.cancel()
        await asyncio.gather(*paused.values(), return_exceptions=True)
        for session in paused.keys() & self._paused.keys():  # Its task never started.
            del self._paused[session]
            await session.close()

    async def ids(self, queue: str, after: str | None, limit: int) -> list[str]:
        """The service pages by offset, which shifts as sessions end, so all are read at once."""
        if after is None or self._listed[0] != queue:
            ids_of = partial(self._links.session_ids, self._links.path(queue))
            with_messages, with_state = await ids_of(None), await ids_of(_EVER)
            self._listed = queue, sorted(with_messages | with_state)
        ids = self._listed[1]
        start = 0 if after is None else bisect.bisect_right(ids, after)
        if start == len(ids):
            self._listed = "", []
        return ids[start : start + limit]
