"""`abandon(delay=)`, which Service Bus lacks.

Where it can, this schedules a copy and then completes the original. A copy would go to the back of
its session, cannot be sent to the dead letters, and needs rights that a consumer may not have; in
those cases this client keeps the lock until the delay is over.
"""

import asyncio
from contextlib import suppress

from queue_runtime._model.clock import Clock
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._providers.protocol import Request
from queue_runtime._providers.servicebus import limits, sending
from queue_runtime._providers.servicebus.catalog import Catalog
from queue_runtime._providers.servicebus.envelope import wire_id
from queue_runtime._providers.servicebus.inbox import ABANDON, COMPLETE, Delivery, Inbox
from queue_runtime._providers.servicebus.links import Links
from queue_runtime._providers.servicebus.renewal import keep_locked
from queue_runtime._providers.servicebus.sessions import SessionInbox, Sessions
from queue_runtime.errors import (
    LockLost,
    MessageTooLarge,
    QueueDisabled,
    QueueError,
    QueueFull,
    Unauthorized,
    Unsupported,
)

_HELD_BACK = Request("held back", 0)


class Delays:
    def __init__(self, links: Links, catalog: Catalog, sessions: Sessions, clock: Clock) -> None:
        self._links = links
        self._catalog = catalog
        self._sessions = sessions
        self._clock = clock
        self._holding: dict[Delivery, tuple[Inbox, asyncio.Task[None]]] = {}

    async def abandon(self, inbox: Inbox, delivery: Delivery, delay: float) -> None:
        due = self._clock.now() + delay
        definition = None if inbox.dead else await self._catalog.known(inbox.queue)
        most = definition.max_delivery_count if definition else None
        if delivery.is_deferred or (most and delivery.stored.deliveries_used + 1 >= most):
            await inbox.settle([delivery], ABANDON)  # It is not coming back of itself.
        elif isinstance(inbox, SessionInbox):
            if not self._sessions.can_pause:
                raise _too_many("sessions")
            before, inbox.paused_until = inbox.paused_until, max(inbox.paused_until, due)
            try:
                await inbox.settle([delivery], ABANDON)
            except LockLost:
                inbox.paused_until = before
                raise
        else:
            if delivery.copy is None:
                await inbox.renew([delivery])  # A lost lock must change nothing.
            if definition is None or not await self._replace(inbox, delivery, due, definition):
                self._hold(inbox, delivery, due)

    async def _replace(
        self, inbox: Inbox, delivery: Delivery, due: float, definition: QueueDefinition
    ) -> bool:
        if delivery.copy is None:
            try:
                link = await self._links.sender(inbox.path)
                detects = await self._catalog.may_detect_duplicates(inbox.queue)
                # By the lock: a copy that was cancelled must not suppress the next delivery's.
                fresh_id = wire_id("delay", delivery.receipt) if detects else None
                most = definition.max_delivery_count
                copy = delivery.stored.delayed(fresh_id, round(due * 1000), most)
                [parcel] = sending.in_parcels([copy], link)
                [delivery.copy] = await parcel.send(self._links, inbox.path)
            except (Unauthorized, MessageTooLarge, QueueFull, QueueDisabled):
                return False
        delivery.completions += 1
        try:
            await inbox.settle([delivery], COMPLETE)
        except LockLost:
            # Any other try, even a cancelled one, may have worked: the copy is then all there is.
            if delivery.copy is not None and delivery.completions == 1:
                with suppress(QueueError):
                    await sending.cancel(self._links, inbox.path, [delivery.copy])
            raise
        return True

    def _hold(self, inbox: Inbox, delivery: Delivery, due: float) -> None:
        if len(self._holding) >= limits.HELD_BACK:
            raise _too_many("messages")
        delivery.settled_by = _HELD_BACK

        async def hold() -> None:
            with suppress(QueueError):
                until = delivery.locked_until
                await keep_locked(self._clock, due, until, lambda: inbox.renew([delivery]))
            await self._let_go(inbox, delivery)

        self._holding[delivery] = inbox, asyncio.create_task(hold())

    async def _let_go(self, inbox: Inbox, delivery: Delivery) -> None:
        delivery.settled_by = None
        with suppress(QueueError):  # The lock then runs out, to the same effect.
            await inbox.settle([delivery], ABANDON)
        self._holding.pop(delivery, None)

    async def end(self, path: str | None = None) -> None:
        """Cut short the delays that this client is holding."""
        held = {d: pair for d, pair in self._holding.items() if path in (None, pair[0].path)}
        for _, task in held.values():
            task.cancel()
        await asyncio.gather(*(task for _, task in held.values()), return_exceptions=True)
        await asyncio.gather(*(self._let_go(inbox, d) for d, (inbox, _) in held.items()))
        await self._sessions.end_pauses(path)


def _too_many(what: str) -> Unsupported:
    return Unsupported(
        f"one client can delay {limits.HELD_BACK:,} {what} by keeping their locks: "
        "abandon this one without a delay"
    )
