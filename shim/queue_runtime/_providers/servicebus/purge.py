"""Emptying a queue, which Service Bus has no call for.

Messages are locked and completed, never received-and-deleted, so a purge that is cut off takes
nothing that arrives afterwards.
"""

from collections.abc import Sequence, Set
from contextlib import suppress
from functools import partial

from queue_runtime._model.clock import Clock
from queue_runtime._providers.servicebus import retries, sending
from queue_runtime._providers.servicebus.envelope import StoredMessage
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.receiving import Delivery, EntityReceiver
from queue_runtime._providers.servicebus.sessions import LockedSessions
from queue_runtime.errors import InvalidArgument, MessageNotFound, OutcomeUnknown, SessionLocked

_RECEIVE_MESSAGES = 250
_WAIT_SECONDS = 1
_CLOCK_MARGIN_SECONDS = 60


class ServiceBusPurge:
    """One purge. It peeks to find the messages, as a receive that does not wait may miss some."""

    def __init__(
        self, links: LinkPool, sessions: LockedSessions, receiver: EntityReceiver, clock: Clock
    ) -> None:
        self._links = links
        self._sessions = sessions
        self._receiver = receiver
        # A run must end even while messages go on arriving.
        self._latest = clock.now() + _CLOCK_MARGIN_SECONDS
        self._removed = 0

    async def run(self) -> int:
        try:
            await self._remove_all()
        except retries.INTERRUPTIONS as error:
            if not self._removed:
                raise
            raise OutcomeUnknown(
                f"the purge stopped after {self._removed:,} messages; run it again: {error}"
            ) from error
        return self._removed

    def _arrived_after_start(self, stored: StoredMessage) -> bool:
        return stored.state != "scheduled" and stored.accepted_at.timestamp() > self._latest

    async def _remove_all(self) -> None:
        has_sessions = False
        try:
            await self._drain(self._receiver)
        except InvalidArgument:
            has_sessions = True
        may_receive = True
        async for page in retries.pages(self._receiver, self._arrived_after_start):
            if scheduled := [s.sequence_number for s in page if s.state == "scheduled"]:
                await self._cancel(scheduled)
            waiting = [
                s for s in page if s.state != "scheduled" and not self._arrived_after_start(s)
            ]
            if has_sessions:
                for session_id in dict.fromkeys(stored.session_id for stored in waiting):
                    await self._purge_session(
                        session_id, [s for s in waiting if s.session_id == session_id]
                    )
            else:
                may_receive = await self._remove(self._receiver, waiting, may_receive)

    async def _cancel(self, numbers: Sequence[int]) -> None:
        try:
            await retries.with_retries(
                partial(sending.cancel, self._links, self._receiver.path, numbers)
            )
            self._removed += len(numbers)
        except MessageNotFound:  # One has become due meanwhile.
            for number in numbers if len(numbers) > 1 else ():
                await self._cancel([number])

    async def _purge_session(self, session_id: str | None, seen: Sequence[StoredMessage]) -> None:
        accept = partial(self._sessions.open, self._receiver.queue, session_id, 0)
        with suppress(SessionLocked):
            if session := await retries.with_retries(accept):
                try:
                    await self._remove(session, seen, may_receive=True)
                finally:
                    await session.close()

    async def _remove(
        self, receiver: EntityReceiver, seen: Sequence[StoredMessage], may_receive: bool
    ) -> bool:
        """Remove the peeked messages. Return False once others have locked all that remain."""
        for stored in seen:
            if stored.state == "deferred":
                take = partial(receiver.take_deferred, [stored.sequence_number])
                with suppress(MessageNotFound):
                    await self._complete(receiver, await retries.with_retries(take))
        active = {stored.sequence_number for stored in seen if stored.state == "active"}
        return await self._drain(receiver, active) if may_receive and active else may_receive

    async def _drain(self, receiver: EntityReceiver, expected: Set[int] = frozenset()) -> bool:
        before = self._removed
        while taken := await receiver.take(_RECEIVE_MESSAGES, _WAIT_SECONDS if expected else 0):
            await self._complete(receiver, taken)
            if self._arrived_after_start(taken[-1].stored):
                break
            expected -= {delivery.stored.sequence_number for delivery in taken}
        return self._removed > before

    async def _complete(self, receiver: EntityReceiver, deliveries: Sequence[Delivery]) -> None:
        await retries.complete(receiver, deliveries)
        self._removed += len(deliveries)
