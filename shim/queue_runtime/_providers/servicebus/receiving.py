"""Receives, peeks and settles the messages of a queue, its dead letters or one session."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from queue_runtime._model.arguments import Action, Request, Settlement
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.servicebus import codec, limits
from queue_runtime._providers.servicebus.entity_connection import EntityConnection
from queue_runtime._providers.servicebus.envelope import OUT_OF_DELIVERIES, StoredMessage
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.receiver_link import ReceiverLink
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

_STATUSES = {
    Action.COMPLETE: "completed",
    Action.ABANDON: "abandoned",
    Action.DEFER: "defered",  # The service spells it this way.
    Action.DEAD_LETTER: "suspended",
}


@dataclass(slots=True, eq=False)
class Delivery:
    stored: StoredMessage
    token: UUID
    locked_until: datetime | None
    link: ReceiverLink | None = None
    """None once the link cannot settle it, or if it was received by sequence number."""
    delivery_id: int = 0
    used_at: float = field(default_factory=time.monotonic)
    is_deferred: bool = False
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

    @property
    def receipt(self) -> str:
        return self.token.hex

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
        self._scope: dict[str, Any] = {}

    async def _link(self) -> ReceiverLink:
        return await self._links.receiver(self.path)

    async def _management(self, delivery: Delivery | None = None) -> EntityConnection:
        # A call on the receiving connection also keeps the service from closing its link as idle.
        if delivery and delivery.link and delivery.link.failure is None:
            return delivery.link
        return await self._links.management(self.path)

    async def _request(self, operation: str, arguments: Mapping[str, Any]) -> Mapping[bytes, Any]:
        return await (await self._management()).request(operation, {**arguments, **self._scope})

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
            self.deliveries.pop(delivery.receipt, None)
            self.deliveries[delivery.receipt] = delivery
        return deliveries

    def forget_expired(self) -> None:
        horizon = time.monotonic() - limits.FORGET_SECONDS
        while self.deliveries and (old := next(iter(self.deliveries.values()))).used_at < horizon:
            del self.deliveries[old.receipt]

    async def take(self, count: int, wait: float) -> list[Delivery]:
        """Lock the next messages, including those that have a `forced_settlement`."""
        link = await self._link()
        deliveries = []
        for delivery_id, token, payload in await link.take(count, wait):
            stored = StoredMessage(payload)
            deliveries.append(Delivery(stored, token, stored.locked_until, link, delivery_id))
        return self._track(deliveries)

    async def receive(self, count: int, wait: float, admin: QueueAdmin) -> list[Delivery]:
        deadline = time.monotonic() + wait
        while taken := await self.take(count, max(0, deadline - time.monotonic())):
            try:
                if self.dead:
                    return taken
                await self._limit_copies(taken, admin)
                wanted = await self.apply_forced_settlements(taken)
            except BaseException:
                self.release(taken)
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
        arguments = {
            "sequence-numbers": codec.array(map(codec.long, numbers)),
            "receiver-settle-mode": codec.uint(1),
        }
        reply = await self._request("receive-by-sequence-number", arguments)
        if not (entries := reply.get(b"messages")):
            raise MessageNotFound(f"no deferred message of {self.path!r} has such a number")
        deliveries = []
        for entry in entries:
            stored = StoredMessage(entry[b"message"])
            token = entry[b"lock-token"]
            deliveries.append(Delivery(stored, token, stored.locked_until, is_deferred=True))
        return self._track(deliveries)

    async def peek(self, start: int, count: int) -> list[StoredMessage]:
        """Peek from an explicit number, because the SDK's own cursor also moves with receives."""
        found: list[StoredMessage] = []
        while (left := count - len(found)) > 0:
            if not (page := await _peek(await self._management(), start, left, self._scope)):
                break
            found += page
            start = max(start, page[-1].sequence_number) + 1
        return found

    async def state_of(self, number: int) -> str | None:
        """None if the message is gone. This works even once a session is lost."""
        found = await _peek(await self._links.management(self.path), number, 1, self._scope)
        return found[0].state if found and found[0].sequence_number == number else None

    async def renew(self, deliveries: Sequence[Delivery]) -> datetime:
        management = await self._management(deliveries[0])
        tokens = codec.array(delivery.token for delivery in deliveries)
        until = codec.time_of(
            min((await management.request("renew-lock", {"lock-tokens": tokens}))[b"expirations"])
        )
        for delivery in self._track([d for d in deliveries if d.receipt in self.deliveries]):
            delivery.locked_until = until
        return until

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """Release the deliveries that still have a link. The locks of the others will expire."""
        for delivery in deliveries:
            if self.deliveries.pop(delivery.receipt, None) and delivery.link:
                delivery.link.release([delivery.delivery_id])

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
            self.deliveries.pop(delivery.receipt, None)

    async def _outcomes(
        self, deliveries: Sequence[Delivery], settlement: Settlement
    ) -> list[QueueError | None]:
        if settlement.action is Action.RELEASE:
            self.release([delivery for delivery in deliveries if not delivery.is_deferred])
            deferred = [delivery for delivery in deliveries if delivery.is_deferred]
            await self.settle(deferred, Settlement(Action.DEFER))
            return [None] * len(deliveries)
        problems: dict[Delivery, QueueError | None] = {}
        link = next((d.link for d in deliveries if d.link and d.link.failure is None), None)
        if link is not None:
            on_link = [delivery for delivery in deliveries if delivery.link is link]
            for delivery in on_link:
                delivery.link = None  # A link takes one outcome for a delivery.
            answers = await link.settle([d.delivery_id for d in on_link], settlement)
            problems.update(zip(on_link, answers, strict=True))
        unreachable: QueueError | None = None
        for delivery in deliveries:
            if delivery not in problems:
                problems[delivery] = unreachable or await self._settle_by_token(
                    delivery, settlement
                )
                if isinstance(problems[delivery], ConnectionFailed):
                    unreachable = problems[delivery]
            if isinstance(problems[delivery], OutcomeUnknown):
                delivery.in_doubt = settlement.action
        return [problems[delivery] for delivery in deliveries]

    async def _settle_by_token(
        self, delivery: Delivery, settlement: Settlement
    ) -> QueueError | None:
        arguments = {
            "disposition-status": _STATUSES[settlement.action],
            "lock-tokens": codec.array([delivery.token]),
            "deadletter-reason": settlement.reason,
            "deadletter-description": settlement.description,
        }
        try:
            try:
                given = {name: value for name, value in arguments.items() if value is not None}
                await self._request("update-disposition", given)
            except LockLost:
                if delivery.in_doubt is not settlement.action or not await self._took_effect(
                    delivery
                ):
                    raise
        except QueueError as problem:
            return problem
        return None

    async def _took_effect(self, delivery: Delivery) -> bool:
        """Peek at the message to find out whether the unanswered settlement took effect."""
        if delivery.in_doubt is Action.ABANDON:
            return True  # A lost lock has the same effect as an abandon.
        state = await self.state_of(delivery.stored.sequence_number)
        return state == ("deferred" if delivery.in_doubt is Action.DEFER else None)


async def _peek(
    management: EntityConnection, start: int, count: int, scope: Mapping[str, Any]
) -> list[StoredMessage]:
    arguments = {
        "from-sequence-number": codec.long(start),
        "message-count": min(count, limits.PEEK_MESSAGES),
        **scope,
    }
    reply = await management.request("peek-message", arguments)
    return [StoredMessage(entry[b"message"]) for entry in reply.get(b"messages", ())]
