"""What stands behind a link: the base class, and the node that takes a sender's messages."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Generic, TypeVar

from queue_runtime._model.limits import MIB
from queue_runtime.errors import (
    InvalidArgument,
    MessageTooLarge,
    QueueDisabled,
    QueueNotFound,
    Unauthorized,
    Unsupported,
)
from queue_runtime_broker.core.commands import NewMessage, Send
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.events import Arrived, Disposed
from queue_runtime_broker.frontends.amqp.link import IncomingLink, Link
from queue_runtime_broker.frontends.amqp.message import MAX_SECTIONS, Section, decode_message
from queue_runtime_broker.frontends.amqp.types import Symbol
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.servicebus.addresses import Address, refuse_subscription
from queue_runtime_broker.frontends.servicebus.errors import amqp_error, no_transactions
from queue_runtime_broker.frontends.servicebus.messages import draft_from

if TYPE_CHECKING:
    from queue_runtime_broker.frontends.servicebus.connection import Peer

BATCH_FORMAT = 0x80013700
MAX_BATCH_BYTES = MIB
SENDER_CREDIT = 1_000

_BATCH_SIZE_PROPERTY = Symbol("com.microsoft:max-message-batch-size")

LinkT = TypeVar("LinkT", bound=Link)


class Node(Generic[LinkT]):
    queue: QueueHandle

    def __init__(self, peer: Peer, link: LinkT, address: Address) -> None:
        self.peer = peer
        self.link = link
        self.address = address
        self._changed = asyncio.Event()
        self._right: Right | None = None
        self._authorized = False

    async def serve(self) -> None:
        """Accept the link and see to it. An exception closes it with the matching error."""
        raise NotImplementedError

    def on_arrived(self, arrived: Arrived) -> None:
        """Only for links on which the peer sends."""

    def on_disposed(self, disposed: Disposed) -> None:
        """Only for links on which the peer receives."""

    def on_request(self) -> None:
        """The peer made a request on another link. Only for links that hold a session."""

    def on_ended(self) -> None:
        """Followed by `on_change`."""

    def on_change(self) -> None:
        """The link's credit, the socket's room or the server's state changed, or the link ended."""
        self._changed.set()

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def find_queue(self, right: Right | None) -> None:
        """Set `queue`. Only a caller with rights on a name learns whether it exists."""
        claims, address, engine = self.peer.claims, self.address, self.peer.context.engine
        claims.for_path(address.path)
        try:
            name = await engine.directory.resolve(address.queue, Dialect.SERVICE_BUS)
        except QueueNotFound:
            claims.require(right, address.path, address.queue)
            refuse_subscription(address.queue)
            # The JavaScript SDK recognises a missing entity by this wording.
            raise QueueNotFound(
                f"The messaging entity {address.queue[:300]!r} could not be found. "
                "This broker has queues only."
            ) from None
        claim = claims.require(right, address.path, name)
        self.queue = engine.queue(name, f"servicebus:{claim.key.name}")
        self._right, self._authorized = right, True
        self.peer.check_claims_by(claim.expires_at)

    def check_claim(self) -> None:
        """Close the link if its token has run out and no newer one has been put."""
        if self._authorized:
            try:
                claim = self.peer.claims.require(self._right, self.address.path, self.queue.name)
            except Unauthorized as error:
                self.link.close(amqp_error(error))
            else:
                self.peer.check_claims_by(claim.expires_at)


class Inbox(Node[IncomingLink]):
    """A sender's link to a queue."""

    _max_message_bytes = 0

    async def serve(self) -> None:
        await self.find_queue(Right.SEND)
        if self.address.dead:
            raise InvalidArgument("messages cannot be sent to a dead-letter queue")
        settings = await self.queue.settings()
        if not settings.send_enabled:
            raise QueueDisabled("sending to this queue is turned off")
        self._max_message_bytes = settings.max_message_bytes
        self.link.accept(
            credit=SENDER_CREDIT,
            max_message_bytes=settings.max_message_bytes,
            properties={_BATCH_SIZE_PROPERTY: min(settings.max_message_bytes, MAX_BATCH_BYTES)},
        )

    def on_arrived(self, arrived: Arrived) -> None:
        self.peer.commit(self._store(arrived), arrived.size)

    async def _store(self, arrived: Arrived) -> None:
        try:
            await self.queue.run(Send(self._drafts(arrived), MAX_SECTIONS))
        except Exception as error:
            refusal = amqp_error(error)
            self.link.settle(arrived, p.Rejected(p.error_of(refusal)))
            if arrived.settled:
                self.link.close(refusal)  # the only way to tell a sender that wants no outcomes
        else:
            self.link.settle(arrived, p.Accepted())

    def _drafts(self, arrived: Arrived) -> list[NewMessage]:
        if arrived.state is not None:
            raise no_transactions()
        if arrived.payload is None:
            raise MessageTooLarge(
                f"the message or batch is {arrived.size:,} bytes; "
                f"the queue's limit is {self._max_message_bytes:,}"
            )
        now = self.peer.context.engine.now()
        if arrived.message_format == 0:
            return [draft_from(arrived.payload, now)]
        if arrived.message_format != BATCH_FORMAT:
            raise Unsupported(f"message format {arrived.message_format:#x} is not implemented")
        batch = decode_message(arrived.payload)
        if batch.body_kind is not Section.DATA:
            raise InvalidArgument("a batch's body must be data sections")
        if arrived.size > MAX_BATCH_BYTES and len(batch.body) > 1:
            raise MessageTooLarge(
                f"the batch is {arrived.size:,} bytes; the limit is {MAX_BATCH_BYTES:,}"
            )
        return [draft_from(message, now) for message in batch.body]
