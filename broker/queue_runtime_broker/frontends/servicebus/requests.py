"""Request and reply over a pair of links, as `$cbs` and `$management` use it."""

import asyncio
from typing import Any

from queue_runtime._model.limits import MIB
from queue_runtime._protocols.amqp.codec import decode, encode
from queue_runtime._protocols.amqp.message import (
    AmqpMessage,
    Properties,
    Section,
    decode_message,
    encode_message,
)
from queue_runtime._protocols.amqp.types import Int, Symbol
from queue_runtime.errors import InvalidArgument, MessageTooLarge
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.frames import HEARTBEAT
from queue_runtime_broker.frontends.amqp.link import Arrived, IncomingLink, OutgoingLink
from queue_runtime_broker.frontends.servicebus.addresses import CBS, Address, path_of
from queue_runtime_broker.frontends.servicebus.errors import Refusal, amqp_error, refusal_of
from queue_runtime_broker.frontends.servicebus.link_handler import LinkHandler, find_entity
from queue_runtime_broker.frontends.servicebus.management import (
    NOT_TRANSACTIONAL,
    Management,
    operation_name,
)
from queue_runtime_broker.frontends.servicebus.peer import Peer
from queue_runtime_broker.frontends.servicebus.transactions import Transaction

CONCURRENT_REQUESTS = 16
MAX_WAITING_REQUESTS = 5_000
MAX_WAITING_BYTES = 128 * MIB

_CREDIT = 100
_CBS_REQUEST_BYTES = 16 * 1024
_CREDIT_WAIT_SECONDS = 1
# The Python SDK's threads take turns to read a frame each. One whose reply was read by another
# still takes its turn, and with nothing to read holds up the rest for 0.2 s, which makes
# AutoLockRenewer miss its locks. Empty frames after a reply give it something.
_SPARE_FRAMES = HEARTBEAT * 3

Reply = tuple[dict[str, Any], Any]
"""Application properties, and the body's value."""


class PendingRequests:
    """One connection's unanswered requests, and the links on which replies can be sent."""

    def __init__(self) -> None:
        refusal = "too many requests on this connection await their answers"
        self.calls = Quota(MAX_WAITING_REQUESTS, refusal)
        self.bytes = Quota(MAX_WAITING_BYTES, refusal)
        self.running = asyncio.Semaphore(CONCURRENT_REQUESTS)
        self.reply_links: dict[str, list[ReplyLink]] = {}
        """By the path that they answer for, in lower case."""


class ReplyLink(LinkHandler[OutgoingLink]):
    def __init__(
        self, peer: Peer, link: OutgoingLink, address: Address, pending: PendingRequests
    ) -> None:
        super().__init__(peer, link, address)
        self._pending = pending
        self._ignoring_credit = False
        pending.reply_links.setdefault(address.path.lower(), []).append(self)

    def on_ended(self) -> None:
        path = self.address.path.lower()
        self._pending.reply_links[path].remove(self)
        if not self._pending.reply_links[path]:
            del self._pending.reply_links[path]

    async def serve(self) -> None:
        # RequestLink may follow this attach at once, so it cannot wait for the queue to be found.
        # It needs no rights either: nothing is sent on it but the answers to requests.
        self.link.accept()

    def on_change(self) -> None:
        super().on_change()
        self._ignoring_credit = self._ignoring_credit and not self.link.credit
        self.link.finish_drain()

    async def send(self, payload: bytes) -> None:
        link = self.link
        # The Python SDK never renews this link's credit, and expects answers all the same.
        try:
            async with asyncio.timeout(_CREDIT_WAIT_SECONDS):
                while not (link.credit or link.ended or self._ignoring_credit):
                    await self.changed()
        except TimeoutError:
            self._ignoring_credit = True
        while not (link.ended or (link.session.has_window and self.transport.writable)):
            await self.changed()
        link.send(b"reply", payload, settled=True)
        self.transport.amqp.write(_SPARE_FRAMES)
        self.transport.flush()


class RequestLink(LinkHandler[IncomingLink]):
    def __init__(
        self, peer: Peer, link: IncomingLink, address: Address, pending: PendingRequests
    ) -> None:
        super().__init__(peer, link, address)
        self._pending = pending

    async def answer(
        self, properties: dict[Any, Any], body: Any, transaction: Transaction | None
    ) -> Reply:
        raise NotImplementedError

    def refusal(self, refusal: Refusal) -> Reply:
        raise NotImplementedError

    def on_arrived(self, arrived: Arrived) -> None:
        for listener in self.peer.request_listeners:
            listener()
        pending = self._pending
        pending.bytes.limit = MAX_WAITING_BYTES if self.peer.claims else MIB
        transaction = self.peer.transactions.named_by(arrived.state)
        try:
            request = request_in(arrived)
            reply_link = self._reply_link_for(request)
            pending.calls.check()
            pending.bytes.check(arrived.size)
        except Exception as error:
            if transaction:
                transaction.fail(error)
            self.link.settle(arrived, p.Rejected(p.error_of(refusal := amqp_error(error))))
            self.log("request", refusal)
            return
        self.link.settle(arrived, p.Accepted())
        pending.calls.add(1)
        pending.bytes.add(arrived.size)
        if transaction:
            transaction.begin_request()
        # Waiting requests stay encoded, as that is the size which is counted.
        self.transport.spawn(self._reply(arrived, reply_link, transaction))

    def _reply_link_for(self, request: AmqpMessage) -> ReplyLink:
        """SDKs name the reply link by its target, by its name, or not at all."""
        reply_to = (request.properties or Properties()).reply_to
        candidates = self._pending.reply_links.get(self.address.path.lower(), [])
        for reply_link in candidates:
            names = getattr(reply_link.link.target, "address", None), reply_link.link.request.name
            if reply_to is not None and reply_to in names:
                return reply_link
        for reply_link in candidates:
            if reply_link.link.session is self.link.session:
                return reply_link
        raise InvalidArgument(f"no link is attached to take replies from {self.address.path!r}")

    async def _reply(
        self, arrived: Arrived, reply_link: ReplyLink, transaction: Transaction | None
    ) -> None:
        try:
            async with self._pending.running:
                # A request may consume messages, which would be lost with its answer.
                if not reply_link.link.ended:
                    answer = await self._encoded_answer(request_in(arrived), transaction)
                    await reply_link.send(answer)
                elif transaction:
                    transaction.fail(
                        InvalidArgument("a request's reply link ended before its turn")
                    )
        finally:
            if transaction:
                transaction.end_request()
            self._pending.calls.give()
            self._pending.bytes.give(arrived.size)

    async def _encoded_answer(self, request: AmqpMessage, transaction: Transaction | None) -> bytes:
        given = request.application_properties or {}
        operation = operation_name(given.get("operation"))
        try:
            properties, body = await self.answer(given, value_of(request), transaction)
        except Exception as error:
            if transaction and operation not in NOT_TRANSACTIONAL:
                transaction.fail(error)
            properties, body = self.refusal(refusal := refusal_of(self.redacted(error)))
            self.log(operation, refusal.error)
        else:
            self.log(operation)
        reply = AmqpMessage(
            properties=Properties(correlation_id=(request.properties or Properties()).message_id),
            application_properties=properties,
            body_kind=Section.VALUE,
            body=[encode(body)],
        )
        return encode_message(reply)


def request_in(arrived: Arrived) -> AmqpMessage:
    if arrived.payload is None:
        raise MessageTooLarge(f"a request of {arrived.size:,} bytes is over the link's limit")
    return decode_message(arrived.payload)


def value_of(request: AmqpMessage) -> Any:
    if request.body_kind is not Section.VALUE:
        return None
    return decode(request.body[0])[0]


class TokenLink(RequestLink):
    async def serve(self) -> None:
        self.link.accept(credit=_CREDIT, max_message_bytes=_CBS_REQUEST_BYTES)

    async def answer(
        self, properties: dict[Any, Any], body: Any, transaction: Transaction | None
    ) -> Reply:
        operation, audience = properties.get("operation"), properties.get("name")
        if operation != "put-token" or not isinstance(audience, str) or not isinstance(body, str):
            raise InvalidArgument(f"{CBS} takes put-token, with a name and a token")
        self.peer.claims.add(await self.peer.keys.verify(body, path_of(audience)))
        if self.peer.sdk.learns_not_found_from_token:
            await find_entity(self.peer, Address.parse(audience), None)
        return {"status-code": Int(202), "status-description": "Accepted"}, None

    def refusal(self, refusal: Refusal) -> Reply:
        status, reason = refusal
        properties = {
            "status-code": Int(status),
            "status-description": reason.description,
            "error-condition": Symbol(reason.condition),
        }
        return properties, None


class ManagementLink(RequestLink):
    _management: Management

    async def serve(self) -> None:
        echoed = await self.find_destination(None)
        settings = await self.queue.settings()
        self._management = Management(self.peer, self.entity, self.queue)
        # Room for the largest message or session state, inside a request.
        self.link.accept(
            credit=_CREDIT,
            max_message_bytes=settings.max_message_bytes + MIB,
            properties=echoed or None,
        )
        self.log("attach")

    async def answer(
        self, properties: dict[Any, Any], body: Any, transaction: Transaction | None
    ) -> Reply:
        name = operation_name(properties.get("operation"))
        result = await self._management.perform(name, body, transaction)
        if result is None:
            return {"statusCode": Int(204), "statusDescription": "No Content"}, None
        return {"statusCode": Int(200), "statusDescription": "OK"}, result

    def refusal(self, refusal: Refusal) -> Reply:
        status, reason = refusal
        properties = {
            "statusCode": Int(status),
            "statusDescription": reason.description,
            "errorCondition": Symbol(reason.condition),
        }
        return properties, None
