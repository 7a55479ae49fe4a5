"""The SDK's receivers: one with a link, and one that only makes requests.

A receive ends with a drain, so no message is ever locked to a receiver that is not there. Azure can
be slow to answer a drain, so a caller that already has messages waits only briefly.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from azure.servicebus import ServiceBusReceivedMessage

from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.entity_connection import (
    EntityConnection,
    Interruptible,
    result_of,
)
from queue_runtime._providers.servicebus.sdk_internals import Received
from queue_runtime.errors import QueueError

T = TypeVar("T")

_GRACE_SECONDS = 2
_SHARED_WAIT_SECONDS = 0.05
"""How long a receive keeps its turn while other calls are waiting for theirs."""


class RequestLink(EntityConnection):
    """Peeks, and settles or renews messages that have no link."""

    has_link = False

    async def peek(self, start: int, count: int) -> list[Received]:
        async def peek() -> list[Received]:
            # For the SDK, zero means its own cursor.
            found = await self._sdk.peek_messages(count, sequence_number=max(start, 1))
            return self._internals.with_payloads(found)

        return await self.call(peek, changes=False)

    async def take_deferred(self, numbers: Sequence[int]) -> list[Received]:
        async def take() -> list[Received]:
            found = await self._sdk.receive_deferred_messages(list(numbers))
            return self._internals.with_payloads(found)

        return await self.call(take)

    async def renew(self, handle: ServiceBusReceivedMessage) -> datetime:
        async def renew() -> datetime:
            until: datetime = await self._sdk.renew_message_lock(handle)
            self._internals.ignore_local_clock(handle)
            return until

        return await self.call(renew, changes=False)

    async def settle(self, handle: ServiceBusReceivedMessage, settlement: Settlement) -> None:
        settle = getattr(self._sdk, f"{settlement.action.value}_message")
        if settlement.action is Action.DEAD_LETTER:
            why = {"reason": settlement.reason, "error_description": settlement.description}
            settle = partial(settle, **why)
        await self.call(partial(settle, handle))


@dataclass(slots=True)
class _Receive:
    count: int
    wait: float
    is_cancelled: bool = False


class ReceiverLink(RequestLink):
    has_link = True
    idle_seconds = limits.FORGET_SECONDS
    locks = 0
    """How many messages that came on this link are unsettled. Only this link can release them."""
    _polling: Interruptible | None = None

    async def _open(self) -> None:
        await super()._open()
        self._internals.watch_link()

    @property
    def is_idle(self) -> bool:
        return not (self.users or self.locks)

    def keep_alive(self) -> None:
        if self.is_usable and not self.users:
            self._start(self._internals.send_heartbeat, changes=False, is_use=False)

    def _interrupt(self) -> None:
        if self._polling is not None:
            self._polling.end_within(0)

    async def take(self, count: int, wait: float) -> list[Received]:
        """This returns before `wait` is over if another call needs the link."""
        if self._polling is not None:
            self._polling.end_within(_SHARED_WAIT_SECONDS)
        receive = _Receive(count, wait)
        task = self._start(partial(self._take, receive), changes=False, wait=wait)
        try:
            return await result_of(task, self.path)
        except asyncio.CancelledError:
            receive.is_cancelled = True
            self._interrupt()
            if task.done() and not task.cancelled() and not task.exception():
                self.release(task.result())
            raise

    async def _take(self, receive: _Receive) -> list[Received]:
        # What arrives after a receive has returned may have overtaken an abandoned message.
        if self._internals.has_credit or self._internals.arrived:
            await self._finish_drain(patiently=True)
            await self._release(await self._buffered())
        if receive.is_cancelled or self.is_closing:
            return []
        taken = await self._poll(receive)
        try:
            if (room := receive.count - len(taken) - self._internals.arrived) > 0:
                await self._internals.start_drain(room)
                await self._finish_drain(patiently=not taken and not self._internals.arrived)
            taken += await self._buffered()
        except Exception as error:
            if not taken or receive.is_cancelled:
                raise
            self._note(error, changes=False)
            return taken  # They can still be settled without the link.
        if receive.is_cancelled or self.is_closing:
            await self._finish_drain(patiently=True)
            await self._release(taken + await self._buffered())
            return []
        if self._internals.has_credit:
            self._after_slow_drain()
        return taken

    def _after_slow_drain(self) -> None:
        """Closing the link releases whatever is still on its way."""
        self.is_closing = True

    async def _poll(self, receive: _Receive) -> list[Received]:
        wait = min(receive.wait, _SHARED_WAIT_SECONDS) if self.users > 1 else receive.wait
        handles = []
        try:
            with Interruptible(wait) as self._polling:
                handles = await self._sdk.receive_messages(receive.count, max_wait_time=wait + 1)
        finally:
            self._polling = None
        return list(map(self._internals.from_link, handles))

    async def _finish_drain(self, *, patiently: bool) -> None:
        internals = self._internals
        arrived, heard_at = internals.arrived, time.monotonic()
        while internals.has_credit:
            await internals.read()
            if internals.arrived > arrived:
                arrived, heard_at = internals.arrived, time.monotonic()
            elif not patiently and time.monotonic() - heard_at > _GRACE_SECONDS:
                return

    async def _buffered(self) -> list[Received]:
        if not (count := self._internals.arrived):
            return []
        return list(map(self._internals.from_link, await self._sdk.receive_messages(count)))

    def release(self, messages: Sequence[Received]) -> asyncio.Task[None] | None:
        """Start to release messages. If the release is lost, their locks expire."""
        if not (messages and self.is_usable):
            return None
        self._interrupt()
        return self._start(partial(self._release, messages), changes=False)

    async def _release(self, messages: Sequence[Received]) -> None:
        """Wait briefly for the service to confirm, or a later message could overtake these."""
        for message in messages:
            with suppress(Exception):  # Its lock has ended, or the service does not confirm.
                is_last = message is messages[-1]
                await self._internals.release(message, _GRACE_SECONDS if is_last else None)


class SessionLink(ReceiverLink):
    session_id: str
    first_locked_until: datetime

    async def _open(self) -> None:
        await super()._open()
        session = self._sdk.session
        self.session_id, self.first_locked_until = session.session_id, session.locked_until_utc
        self._internals.ignore_local_clock()

    async def call(self, action: Callable[[], Awaitable[T]], *, changes: bool = True) -> T:
        """A cancelled call must not end the session."""
        self._interrupt()
        return await result_of(self._start(action, changes=changes), self.path)

    def _after_slow_drain(self) -> None:
        """The session must stay open, so the next receive releases what arrives late."""

    async def renew_session(self) -> datetime:
        async def renew() -> datetime:
            until: datetime = await self._sdk.session.renew_lock()
            self._internals.ignore_local_clock()
            return until

        return await self.call(renew, changes=False)

    async def get_state(self) -> bytes | None:
        state: bytes | None = await self.call(self._sdk.session.get_state, changes=False)
        return state

    async def set_state(self, state: bytes | None) -> None:
        await self.call(partial(self._sdk.session.set_state, state))

    async def detach(self) -> None:
        with suppress(QueueError):
            self._interrupt()
            detaching = self._start(self._internals.detach, changes=False)
            self.is_closing = True
            await asyncio.wait([detaching], timeout=_GRACE_SECONDS)
