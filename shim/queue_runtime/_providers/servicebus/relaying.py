"""Sends messages that come from another queue, keeping their state and delivery count.

Service Bus cannot accept a message as dead-lettered or deferred. Such a message is marked in its
envelope, sent, and then received and settled here. If this client cannot receive it, the first
client that does receive it settles it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from queue_runtime._model.arguments import Relay, Request
from queue_runtime._model.clock import Clock
from queue_runtime._model.messages import Message, SendResult
from queue_runtime._providers.servicebus import codec, envelope, limits, sending
from queue_runtime._providers.servicebus.entities import entity_of
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.queue_admin import QueueAdmin
from queue_runtime._providers.servicebus.receiving import Delivery, EntityReceiver
from queue_runtime._providers.servicebus.sessions import LockedSessions
from queue_runtime.errors import InvalidArgument, SessionLocked, Unauthorized

_RECEIVE_MESSAGES = 100
_WAIT_SECONDS = 1


class _Marked(NamedTuple):
    wire_id: str | None
    session_id: str | None
    result: SendResult


class RelaySender:
    def __init__(
        self, links: LinkPool, admin: QueueAdmin, sessions: LockedSessions, clock: Clock
    ) -> None:
        self._links = links
        self._admin = admin
        self._sessions = sessions
        self._clock = clock
        self._resumable = sending.ResumableSends()

    async def send(
        self, queue: str, messages: Sequence[Message], relays: Sequence[Relay], request: Request
    ) -> list[SendResult]:
        """Send in order, in as many requests as needed. Nothing is sent after a failure."""
        send = partial(self._send_remaining, queue, messages, relays)
        return await self._resumable.run(request, len(messages), send)

    async def _send_remaining(
        self,
        queue: str,
        messages: Sequence[Message],
        relays: Sequence[Relay],
        results: list[SendResult],
    ) -> None:
        path = self._links.path(queue)
        await self._links.sender(path)  # If the service is away, this fails first.
        detects = await self._admin.may_detect_duplicates(queue)
        definition = await self._admin.cached(queue)
        sending.check(messages, definition)
        pack = partial(
            envelope.pack_relayed,
            now_ms=round(self._clock.now() * 1000),
            max_deliveries=definition.max_delivery_count if definition else None,
        )
        packed = [
            pack(message, relay, fresh_id=detects and not relay.detect_duplicates)
            for message, relay in zip(messages, relays, strict=True)
        ]
        async for numbers in sending.send_in_batches(self._links, path, packed[len(results) :]):
            for number in numbers:
                results.append(SendResult(messages[len(results)].message_id or "", number))
        marked = [
            _Marked(codec.label(sections.fields.message_id), message.session_id, result)
            for message, sections, relay, result in zip(
                messages, packed, relays, results, strict=True
            )
            if relay.deferred or relay.dead_letter_reason is not None
        ]
        if marked and entity_of(queue).kind == "queue":
            with suppress(Unauthorized):
                await self._settle_all_marked(
                    queue, marked, bool(definition and definition.sessions)
                )

    async def _settle_all_marked(
        self, queue: str, marked: list[_Marked], has_sessions: bool
    ) -> None:
        if not has_sessions:
            with suppress(InvalidArgument):  # The service raises this if the queue has sessions.
                return await _settle_marked(EntityReceiver(self._links, queue), marked)
        for session_id in dict.fromkeys(each.session_id for each in marked):
            with suppress(SessionLocked):
                if session := await self._sessions.open(queue, session_id, 0):
                    try:
                        await _settle_marked(
                            session, [m for m in marked if m.session_id == session_id]
                        )
                    finally:
                        await session.close()


async def _settle_marked(receiver: EntityReceiver, marked: Sequence[_Marked]) -> None:
    """Settle the marked messages. Others are locked and released, which counts as no delivery."""
    awaited: dict[str | None, list[SendResult]] = {}
    for each in marked:
        awaited.setdefault(each.wire_id, []).append(each.result)
    left = len(marked)
    skipped: list[Delivery] = []
    try:
        while left and len(skipped) < limits.MAX_SKIPPED_MESSAGES:
            if not (taken := await receiver.take(_RECEIVE_MESSAGES, _WAIT_SECONDS)):
                return
            skipped += taken
            await receiver.apply_forced_settlements(taken)
            for stored in (delivery.stored for delivery in taken if delivery.forced_settlement):
                if results := awaited.get(codec.label(stored.sections.fields.message_id)):
                    results.pop(0).sequence_number = stored.sequence_number
                    left -= 1
    finally:
        await receiver.release(skipped)
