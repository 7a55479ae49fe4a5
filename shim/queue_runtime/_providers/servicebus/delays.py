"""`abandon(delay=)`, which Service Bus lacks.

Where it can, this schedules a copy and then completes the original. A copy would go to the back of
its session, cannot be sent to the dead letters or to a subscription, and needs rights that a
consumer may not have; in those cases this client keeps the lock until the delay is over.
"""

import asyncio
from contextlib import suppress

from queue_runtime._model.arguments import Request
from queue_runtime._model.clock import Clock
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._providers.servicebus import limits, sending
from queue_runtime._providers.servicebus.entities import is_subscription
from queue_runtime._providers.servicebus.envelope import wire_id
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.receiving import (
    ABANDON,
    COMPLETE,
    Delivery,
    EntityReceiver,
)
from queue_runtime._providers.servicebus.renewal import keep_locked
from queue_runtime._providers.servicebus.sessions import LockedSession, LockedSessions
from queue_runtime.errors import (
    LockLost,
    MessageTooLarge,
    QueueDisabled,
    QueueError,
    QueueFull,
    Unauthorized,
    Unsupported,
)

_DELAYED = Request("held back", 0)


class DelayedAbandons:
    def __init__(
        self, links: LinkPool, admin: QueueAdmin, sessions: LockedSessions, clock: Clock
    ) -> None:
        self._links = links
        self._admin = admin
        self._sessions = sessions
        self._clock = clock
        self._holding: dict[Delivery, tuple[EntityReceiver, asyncio.Task[None]]] = {}

    async def abandon(self, receiver: EntityReceiver, delivery: Delivery, delay: float) -> None:
        due = self._clock.now() + delay
        definition = None if receiver.dead else await self._admin.cached(receiver.queue)
        most = definition.max_delivery_count if definition else None
        if delivery.is_deferred or (most and delivery.stored.deliveries_used + 1 >= most):
            await receiver.settle([delivery], ABANDON)  # It will not be redelivered, so no delay.
        elif isinstance(receiver, LockedSession):
            if not self._sessions.can_pause:
                raise _too_many("sessions")
            before, receiver.paused_until = receiver.paused_until, max(receiver.paused_until, due)
            try:
                await receiver.settle([delivery], ABANDON)
            except LockLost:
                receiver.paused_until = before
                raise
        else:
            if delivery.copy is None:
                # If the lock is lost, raise before sending a copy.
                await receiver.renew([delivery])
            if definition is None or not await self._replace(receiver, delivery, due, definition):
                self._hold(receiver, delivery, due)

    async def _replace(
        self, receiver: EntityReceiver, delivery: Delivery, due: float, definition: QueueDefinition
    ) -> bool:
        if is_subscription(receiver.queue):
            return False
        if delivery.copy is None:
            try:
                link = await self._links.sender(receiver.path)
                detects = await self._admin.may_detect_duplicates(receiver.queue)
                # The id is derived from the lock. Otherwise duplicate detection would drop this
                # copy if an earlier delivery's copy had been scheduled and then cancelled.
                fresh_id = wire_id("delay", delivery.receipt) if detects else None
                most = definition.max_delivery_count
                copy = delivery.stored.delayed(fresh_id, round(due * 1000), most)
                [batch] = sending.split_into_batches([copy], link)
                [delivery.copy] = await batch.send(self._links, receiver.path)
            except (Unauthorized, MessageTooLarge, QueueFull, QueueDisabled):
                return False
        delivery.completions += 1
        try:
            await receiver.settle([delivery], COMPLETE)
        except LockLost:
            # After an earlier attempt the original may be gone, and then the copy must stay.
            if delivery.copy is not None and delivery.completions == 1:
                with suppress(QueueError):
                    await sending.cancel(self._links, receiver.path, [delivery.copy])
            raise
        return True

    def _hold(self, receiver: EntityReceiver, delivery: Delivery, due: float) -> None:
        if len(self._holding) >= limits.MAX_DELAY_LOCKS:
            raise _too_many("messages")
        delivery.settled_by = _DELAYED

        async def hold() -> None:
            with suppress(QueueError):
                until = delivery.locked_until
                await keep_locked(self._clock, due, until, lambda: receiver.renew([delivery]))
            await self._abandon_held(receiver, delivery)

        self._holding[delivery] = receiver, asyncio.create_task(hold())

    async def _abandon_held(self, receiver: EntityReceiver, delivery: Delivery) -> None:
        delivery.settled_by = None
        with suppress(QueueError):  # If this fails, the lock expires with the same effect.
            await receiver.settle([delivery], ABANDON)
        self._holding.pop(delivery, None)

    async def end(self, path: str | None = None) -> None:
        """End early the delays for which this client is keeping locks."""
        held = {d: pair for d, pair in self._holding.items() if path in (None, pair[0].path)}
        for _, task in held.values():
            task.cancel()
        await asyncio.gather(*(task for _, task in held.values()), return_exceptions=True)
        await asyncio.gather(
            *(self._abandon_held(receiver, d) for d, (receiver, _) in held.items())
        )
        await self._sessions.end_pauses(path)


def _too_many(what: str) -> Unsupported:
    return Unsupported(
        f"one client can delay {limits.MAX_DELAY_LOCKS:,} {what} by keeping their locks: "
        "abandon this one without a delay"
    )
