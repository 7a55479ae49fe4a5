"""Receives, peeks and settles the messages of a queue, its dead letters or one session."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from queue_runtime._model.arguments import Action, Request, Settlement
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.envelope import OUT_OF_DELIVERIES, StoredMessage
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.receiver_link import ReceiverLink, RequestLink
from queue_runtime._providers.servicebus.sdk_internals import Received
from queue_runtime.errors import (
    ConnectionFailed,
    LockLost,
    MessageNotFound,
    OutcomeUnknown,
    QueueError,
)

COMPLETE = Settlement(Action.COMPLETE)
ABANDON = Settlement(Action.ABANDON)
RELEASE = Settlement(Action.RELEASE)

_PARTITION_NUMBERS = 2**15


@dataclass(slots=True, eq=False)
class Delivery:
    received: Received
    link: ReceiverLink | None
    """None if it was received by sequence number."""
    stored: StoredMessage = field(init=False)
    receipt: str = field(init=False)
    locked_until: datetime | None = field(init=False)
    used_at: float = field(default_factory=time.monotonic)
    in_doubt: Action | None = None
    """A settlement that was sent and never answered."""
    settled_by: Request | None = None
    """Set if it was settled in a batch that partly failed, so that a retry skips it."""
    copy: int | None = None
    """The sequence number of the copy that `abandon(delay=)` has scheduled."""
    completions: int = 0
    """How many times `abandon(delay=)` has tried to complete it."""
    max_deliveries: int | None = None
    """Set for a copy, whose earlier deliveries the service does not count."""

    def __post_init__(self) -> None:
        self.stored = StoredMessage(self.received.payload)
        self.receipt = str(self.received.handle.lock_token).replace("-", "")
        self.locked_until = self.stored.locked_until

    @property
    def is_deferred(self) -> bool:
        return self.link is None

    @property
    def forced_settlement(self) -> Settlement | None:
        """The settlement to apply instead of delivering the message to the caller, if any."""
        stored, envelope = self.stored, self.stored.envelope
        if stored.decode_error:
            return Settlement(Action.DEAD_LETTER, 0, "UnreadableEnvelope", stored.decode_error)
        if envelope.reason is not None:
            return Settlement(Action.DEAD_LETTER, 0, envelope.reason, envelope.description)
        if envelope.deferred:
            return Settlement(Action.DEFER)
        if self.max_deliveries and stored.deliveries_used >= self.max_deliveries:
            return Settlement(Action.DEAD_LETTER, 0, OUT_OF_DELIVERIES)
        return None


class EntityReceiver:
    def __init__(self, links: LinkPool, queue: str, *, dead: bool = False) -> None:
        self.queue = queue
        self.dead = dead
        self.path = links.path(queue, dead_letters=dead)
        self.deliveries: dict[str, Delivery] = {}
        """The locked messages by receipt, least recently used first."""
        self._links = links

    async def _link(self, wait: float) -> ReceiverLink | None:
        return await self._links.receiver(self.path, wait)

    async def _requests(self, delivery: Delivery | None = None) -> RequestLink:
        # A call on the receiving connection also keeps the service from closing its link as idle.
        if delivery and delivery.link and delivery.link.is_usable:
            return delivery.link
        return await self._links.requests(self.path)

    def message(self, delivery: Delivery) -> ReceivedMessage:
        return delivery.stored.message(
            dead=self.dead, receipt=delivery.receipt, locked_until=delivery.locked_until
        )

    def find(self, message: ReceivedMessage, request: Request | None = None) -> Delivery:
        delivery = self.deliveries.get(message.receipt or "")
        if delivery is None or delivery.settled_by not in (None, request):
            raise LockLost(
                f"this client holds no lock on message {message.message_id!r} of {self.path!r}: "
                "it has expired or was already used"
            )
        return delivery

    def _track(self, deliveries: list[Delivery]) -> list[Delivery]:
        self.forget_expired()
        for delivery in deliveries:
            delivery.used_at = time.monotonic()
            self._forget(delivery)
            self.deliveries[delivery.receipt] = delivery
            if delivery.link:
                delivery.link.locks += 1
        return deliveries

    def _forget(self, delivery: Delivery) -> bool:
        """Return whether it was still held."""
        held = self.deliveries.pop(delivery.receipt, None)
        if held and held.link:
            held.link.locks -= 1
        return held is not None

    def forget_expired(self) -> None:
        horizon = time.monotonic() - limits.FORGET_SECONDS
        while self.deliveries and (old := next(iter(self.deliveries.values()))).used_at < horizon:
            self._forget(old)

    async def take(self, count: int, wait: float) -> list[Delivery]:
        """Lock the next messages, including those that have a `forced_settlement`."""
        deadline, least = time.monotonic() + wait, self._links.min_wait
        while link := await self._link(deadline - time.monotonic()):
            deadline, least = max(deadline, time.monotonic() + least), 0
            taken = await link.take(count, max(0, deadline - time.monotonic()))
            if taken or time.monotonic() >= deadline:
                return self._track([Delivery(received, link) for received in taken])
        return []

    async def receive(self, count: int, wait: float, admin: QueueAdmin) -> list[Delivery]:
        deadline = time.monotonic() + wait
        while taken := await self.take(count, max(0, deadline - time.monotonic())):
            try:
                if self.dead:
                    return taken
                await self._limit_copies(taken, admin)
                wanted = await self.apply_forced_settlements(taken)
            except BaseException:
                await self.release(taken)
                raise
            if wanted:
                return wanted
        return []

    async def _limit_copies(self, deliveries: Sequence[Delivery], admin: QueueAdmin) -> None:
        """A copy carries the queue's limit, which may have been raised since it was made."""
        spent = [delivery for delivery in deliveries if delivery.stored.is_out_of_deliveries]
        definition = await admin.current(self.queue) if spent else None
        for delivery in spent:
            carried = delivery.stored.envelope.max_deliveries
            delivery.max_deliveries = definition.max_delivery_count if definition else carried

    async def apply_forced_settlements(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Settle the deliveries that have a `forced_settlement`, and return the others."""
        others = []
        by_settlement: dict[Settlement, list[Delivery]] = {}
        for delivery in deliveries:
            if (settlement := delivery.forced_settlement) is None:
                others.append(delivery)
            else:
                by_settlement.setdefault(settlement, []).append(delivery)
        for settlement, forced_settlement in by_settlement.items():
            for problem in await self._outcomes(forced_settlement, settlement):
                if problem is not None and type(problem) is not LockLost:
                    raise problem
            self._drop(forced_settlement)
        return others

    async def take_deferred(self, numbers: Sequence[int]) -> list[Delivery]:
        if not (taken := await (await self._requests()).take_deferred(numbers)):
            raise MessageNotFound(f"no deferred message of {self.path!r} has such a number")
        return self._track([Delivery(received, None) for received in taken])

    async def peek(self, start: int, count: int) -> list[StoredMessage]:
        """Peek from an explicit number, because the SDK's own cursor also moves with receives."""
        found: list[StoredMessage] = []
        while (left := count - len(found)) > 0:
            if not (page := await self._next_page(start, left)):
                break
            found += page
            start = max(start, page[-1].sequence_number) + 1
        return found

    async def _next_page(self, start: int, count: int) -> list[StoredMessage]:
        """Return the lowest numbers from `start` on, all of one partition.

        A partitioned queue answers from any one partition, unless the number names one that has
        messages. So each partition that may come next is asked in turn.
        """
        page, own = await _peek(await self._requests(), start, count), partition_of(start)
        if found := _in_partition(page, own):
            return found
        later = [each for s in page if (each := partition_of(s.sequence_number)) > own]
        if not (later or own):
            return []
        known = min(later, default=own)
        last = min(known + limits.PARTITIONS, _PARTITION_NUMBERS)
        for partition in range(max(own, known - limits.PARTITIONS) + 1, last):
            page = await _peek(await self._requests(), partition << limits.PARTITION_SHIFT, count)
            if found := _in_partition(page, partition):
                return found
        return []

    async def state_of(self, number: int) -> str | None:
        """None if the message is gone. This works even once a session is lost."""
        found = await _peek(await self._links.requests(self.path), number, 1)
        return found[0].state if found and found[0].sequence_number == number else None

    async def renew(self, deliveries: Sequence[Delivery]) -> datetime:
        ends = []
        for delivery in deliveries:
            link = await self._requests(delivery)
            delivery.locked_until = await link.renew(delivery.received.handle)
            ends.append(delivery.locked_until)
            self._track([delivery] if delivery.receipt in self.deliveries else [])
        return min(ends)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        """Release the deliveries that still have a link. The locks of the others will expire."""
        by_link: dict[ReceiverLink, list[Received]] = {}
        for delivery in deliveries:
            if self._forget(delivery) and delivery.link:
                by_link.setdefault(delivery.link, []).append(delivery.received)
        if tasks := [task for link, each in by_link.items() if (task := link.release(each))]:
            await asyncio.wait(tasks)

    async def settle(
        self, deliveries: Sequence[Delivery], settlement: Settlement, request: Request | None = None
    ) -> None:
        pending = [delivery for delivery in deliveries if delivery.settled_by is None]
        problems = dict(zip(pending, await self._outcomes(pending, settlement), strict=True))
        if not any(problems.values()):
            self._drop(deliveries)
            return
        for delivery, problem in problems.items():
            if problem is None and request is not None:
                delivery.settled_by = request
            elif problem is None or isinstance(problem, LockLost):
                self._drop([delivery])
        raise_failures([problems.get(delivery) for delivery in deliveries], "settled")

    def _drop(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            self._forget(delivery)

    async def _outcomes(
        self, deliveries: Sequence[Delivery], settlement: Settlement
    ) -> list[QueueError | None]:
        if settlement.action is Action.RELEASE:
            await self.release([delivery for delivery in deliveries if not delivery.is_deferred])
            deferred = [delivery for delivery in deliveries if delivery.is_deferred]
            await self.settle(deferred, Settlement(Action.DEFER))
            return [None] * len(deliveries)
        problems: list[QueueError | None] = []
        unreachable = None
        for delivery in deliveries:
            problems.append(problem := unreachable or await self._outcome(delivery, settlement))
            if type(problem) is ConnectionFailed:
                unreachable = problem
        return problems

    async def _outcome(self, delivery: Delivery, settlement: Settlement) -> QueueError | None:
        was_in_doubt = delivery.in_doubt is settlement.action
        try:
            try:
                await (await self._requests(delivery)).settle(delivery.received.handle, settlement)
            except LockLost:
                if not was_in_doubt or not await self._took_effect(delivery):
                    raise
        except QueueError as problem:
            if isinstance(problem, OutcomeUnknown):
                delivery.in_doubt = settlement.action
            return problem
        return None

    async def _took_effect(self, delivery: Delivery) -> bool:
        """Peek at the message to find out whether the unanswered settlement took effect."""
        if delivery.in_doubt is Action.ABANDON:
            return True  # A lost lock has the same effect as an abandon.
        state = await self.state_of(delivery.stored.sequence_number)
        return state == ("deferred" if delivery.in_doubt is Action.DEFER else None)


def partition_of(sequence_number: int) -> int:
    """Zero, unless the queue is partitioned."""
    return sequence_number >> limits.PARTITION_SHIFT


def _in_partition(page: Sequence[StoredMessage], partition: int) -> list[StoredMessage]:
    return [stored for stored in page if partition_of(stored.sequence_number) == partition]


async def _peek(link: RequestLink, start: int, count: int) -> list[StoredMessage]:
    page = await link.peek(start, min(count, limits.PEEK_MESSAGES))
    found = [StoredMessage(received.payload) for received in page]
    return sorted(found, key=lambda stored: stored.sequence_number)
