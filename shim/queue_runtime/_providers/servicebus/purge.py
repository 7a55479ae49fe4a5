"""Emptying a queue, which Service Bus has no call for.

Messages are locked and completed, never received-and-deleted, so a purge that is cut off takes
nothing that arrives afterwards.
"""

from collections.abc import Sequence, Set
from contextlib import suppress
from functools import partial

from queue_runtime._model.clock import Clock
from queue_runtime._providers.servicebus import sending, steps
from queue_runtime._providers.servicebus.envelope import Stored
from queue_runtime._providers.servicebus.inbox import Delivery, Inbox
from queue_runtime._providers.servicebus.links import Links
from queue_runtime._providers.servicebus.sessions import Sessions
from queue_runtime.errors import InvalidArgument, MessageNotFound, OutcomeUnknown, SessionLocked

_TAKE = 250
_WAIT_SECONDS = 1
_CLOCK_MARGIN_SECONDS = 60


class Purge:
    """One run. It goes by a peek, since a receive that does not wait may miss messages."""

    def __init__(self, links: Links, sessions: Sessions, inbox: Inbox, clock: Clock) -> None:
        self._links = links
        self._sessions = sessions
        self._inbox = inbox
        # A run must end even while messages go on arriving.
        self._latest = clock.now() + _CLOCK_MARGIN_SECONDS
        self._removed = 0

    async def run(self) -> int:
        try:
            await self._remove_all()
        except steps.INTERRUPTIONS as error:
            if not self._removed:
                raise
            raise OutcomeUnknown(
                f"the purge stopped after {self._removed:,} messages; run it again: {error}"
            ) from error
        return self._removed

    def _is_late(self, stored: Stored) -> bool:
        return stored.state != "scheduled" and stored.accepted_at.timestamp() > self._latest

    async def _remove_all(self) -> None:
        has_sessions = False
        try:
            await self._drain(self._inbox)
        except InvalidArgument:
            has_sessions = True
        may_receive = True
        async for page in steps.pages(self._inbox):
            if scheduled := [s.sequence_number for s in page if s.state == "scheduled"]:
                await self._cancel(scheduled)
            waiting = [s for s in page if s.state != "scheduled" and not self._is_late(s)]
            if has_sessions:
                for session_id in dict.fromkeys(stored.session_id for stored in waiting):
                    await self._empty(
                        session_id, [s for s in waiting if s.session_id == session_id]
                    )
            else:
                may_receive = await self._remove(self._inbox, waiting, may_receive)
            if self._is_late(page[-1]):
                break

    async def _cancel(self, numbers: Sequence[int]) -> None:
        try:
            await steps.patiently(partial(sending.cancel, self._links, self._inbox.path, numbers))
            self._removed += len(numbers)
        except MessageNotFound:  # One has become due meanwhile.
            for number in numbers if len(numbers) > 1 else ():
                await self._cancel([number])

    async def _empty(self, session_id: str | None, seen: Sequence[Stored]) -> None:
        accept = partial(self._sessions.open, self._inbox.queue, session_id, 0)
        with suppress(SessionLocked):
            if session := await steps.patiently(accept):
                try:
                    await self._remove(session, seen, may_receive=True)
                finally:
                    await session.close()

    async def _remove(self, inbox: Inbox, seen: Sequence[Stored], may_receive: bool) -> bool:
        """Say whether to go on receiving: not if all that is left is locked by others."""
        for stored in seen:
            if stored.state == "deferred":
                take = partial(inbox.take_deferred, [stored.sequence_number])
                with suppress(MessageNotFound):
                    await self._complete(inbox, await steps.patiently(take))
        active = {stored.sequence_number for stored in seen if stored.state == "active"}
        return await self._drain(inbox, active) if may_receive and active else may_receive

    async def _drain(self, inbox: Inbox, expected: Set[int] = frozenset()) -> bool:
        before = self._removed
        while taken := await inbox.take(_TAKE, _WAIT_SECONDS if expected else 0):
            await self._complete(inbox, taken)
            if self._is_late(taken[-1].stored):
                break
            expected -= {delivery.stored.sequence_number for delivery in taken}
        return self._removed > before

    async def _complete(self, inbox: Inbox, deliveries: Sequence[Delivery]) -> None:
        await steps.complete(inbox, deliveries)
        self._removed += len(deliveries)
