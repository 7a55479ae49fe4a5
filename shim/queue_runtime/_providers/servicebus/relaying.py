"""Sending messages that have lived in another queue.

Service Bus takes no message straight into the dead letters, or as deferred. Such a message is sent
with a mark, then received and settled here. If it is out of reach, its first receiver does that.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from queue_runtime._model.clock import Clock
from queue_runtime._model.messages import Message, SendResult
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.protocol import Relay, Request
from queue_runtime._providers.servicebus import codec, envelope, limits, sending
from queue_runtime._providers.servicebus.catalog import Catalog
from queue_runtime._providers.servicebus.inbox import Delivery, Inbox
from queue_runtime._providers.servicebus.links import Links
from queue_runtime._providers.servicebus.sessions import Sessions
from queue_runtime.errors import InvalidArgument, QueueError, SessionLocked, Unauthorized

_TAKE = 100
_WAIT_SECONDS = 1


class _Marked(NamedTuple):
    wire_id: str | None
    session_id: str | None
    result: SendResult


class Relayer:
    def __init__(self, links: Links, catalog: Catalog, sessions: Sessions, clock: Clock) -> None:
        self._links = links
        self._catalog = catalog
        self._sessions = sessions
        self._clock = clock
        self._interrupted: dict[str, tuple[int, list[SendResult]]] = {}
        """By request slot: how far its latest call got."""

    async def send(
        self, queue: str, messages: Sequence[Message], relays: Sequence[Relay], request: Request
    ) -> list[SendResult]:
        """In order, and in as many requests as it takes. A failure stops all that follows it."""
        number, results = self._interrupted.pop(request.slot, (0, []))
        results = results if number == request.number else []
        try:
            await self._send_rest(queue, messages, relays, results)
        except QueueError as error:
            self._interrupted[request.slot] = request.number, results
            raise_failures([*results, *[error] * (len(messages) - len(results))], "sent")
            raise
        return results

    async def _send_rest(
        self,
        queue: str,
        messages: Sequence[Message],
        relays: Sequence[Relay],
        results: list[SendResult],
    ) -> None:
        link = await self._links.sender(self._links.path(queue))
        detects = await self._catalog.may_detect_duplicates(queue)
        definition = await self._catalog.known(queue)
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
        for parcel in sending.in_parcels(packed[len(results) :], link):
            for number in await parcel.send(self._links, queue):
                results.append(SendResult(messages[len(results)].message_id or "", number))
        marked = [
            _Marked(codec.label(sections.fields.message_id), message.session_id, result)
            for message, sections, relay, result in zip(
                messages, packed, relays, results, strict=True
            )
            if relay.deferred or relay.dead_letter_reason is not None
        ]
        if marked:
            with suppress(Unauthorized):
                await self._place_all(queue, marked, bool(definition and definition.sessions))

    async def _place_all(self, queue: str, marked: list[_Marked], has_sessions: bool) -> None:
        if not has_sessions:
            with suppress(InvalidArgument):  # It has sessions after all.
                return await _place(Inbox(self._links, queue), marked)
        for session_id in dict.fromkeys(each.session_id for each in marked):
            with suppress(SessionLocked):
                if session := await self._sessions.open(queue, session_id, 0):
                    try:
                        await _place(session, [m for m in marked if m.session_id == session_id])
                    finally:
                        await session.close()


async def _place(inbox: Inbox, marked: Sequence[_Marked]) -> None:
    """What lies ahead is locked for a moment, then released, which uses up no delivery."""
    awaited: dict[str | None, list[SendResult]] = {}
    for each in marked:
        awaited.setdefault(each.wire_id, []).append(each.result)
    left = len(marked)
    passed: list[Delivery] = []
    try:
        while left and len(passed) < limits.PASSED_OVER:
            if not (taken := await inbox.take(_TAKE, _WAIT_SECONDS)):
                return
            passed += taken
            await inbox.put_in_place(taken)
            for stored in (delivery.stored for delivery in taken if delivery.misplaced):
                if results := awaited.get(codec.label(stored.sections.fields.message_id)):
                    results.pop(0).sequence_number = stored.sequence_number
                    left -= 1
    finally:
        inbox.release(passed)
