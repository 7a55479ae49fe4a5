"""The base class of the objects that serve a link, one for each kind of link."""

import asyncio
from typing import Generic, TypeVar

from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.types import Symbol
from queue_runtime.errors import (
    InvalidArgument,
    QueueNotFound,
    Unauthorized,
)
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.frontends.amqp.link import Arrived, Disposed, Link
from queue_runtime_broker.frontends.common import request_log
from queue_runtime_broker.frontends.common.access import Right, redacted
from queue_runtime_broker.frontends.servicebus.addresses import Address
from queue_runtime_broker.frontends.servicebus.entities import resolve
from queue_runtime_broker.frontends.servicebus.errors import amqp_error
from queue_runtime_broker.frontends.servicebus.peer import Peer
from queue_runtime_broker.frontends.servicebus.tokens import Claim

LinkT = TypeVar("LinkT", bound=Link)

_DESTINATION = Symbol("com.microsoft:transfer-destination-address")


async def find_entity(peer: Peer, address: Address, right: Right | None) -> tuple[str, Claim]:
    """Its name, and the claim on it. Only a caller with rights learns whether it exists."""
    peer.claims.for_path(address.path)
    try:
        name = await resolve(peer.context.engine, address.queue)
    except QueueNotFound:
        peer.claims.require(right, address.path, address.queue)
        # The JavaScript SDK recognises a missing entity by this wording.
        raise QueueNotFound(
            f"The messaging entity {address.queue[:300]!r} could not be found."
        ) from None
    return name, peer.claims.require(right, address.path, name)


class LinkHandler(Generic[LinkT]):
    queue: QueueHandle
    actor: str

    def __init__(self, peer: Peer, link: LinkT, address: Address) -> None:
        self.peer = peer
        self.transport = peer.transport
        self.link = link
        self.address = address
        self.entity = address
        """What the link acts on. It differs from `address` only for a link that sends via that."""
        self._changed = asyncio.Event()
        self._right: Right | None = None
        self._authorized = False

    async def serve(self) -> None:
        """Accept the link and serve it. An exception closes it with the matching error."""
        raise NotImplementedError

    def on_arrived(self, arrived: Arrived) -> None:
        """The peer sent a message on this link."""

    def on_disposed(self, disposed: Disposed) -> None:
        """The peer gave an outcome for a message that it received on this link."""

    def on_ended(self) -> None:
        """The link has ended. `on_change` is called next."""

    def on_change(self) -> None:
        """The link's credit, the socket's room or the server's state changed, or the link ended."""
        self._changed.set()

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def log(self, operation: str, refusal: AmqpError | None = None) -> None:
        if request_log.enabled():
            outcome = "ok" if refusal is None else refusal.condition
            request_log.record("amqp", operation, self.entity.path, outcome)

    async def find_destination(self, right: Right | None) -> dict[Symbol, str]:
        """Like `find_queue`, for a link that may send via its address to another entity.

        Nothing need pass through the first entity, since any two can share a transaction. Returns
        the link properties to echo.
        """
        await self.find_queue(right)
        if (destination := (self.link.request.properties or {}).get(_DESTINATION)) is None:
            return {}
        if not isinstance(destination, str):
            raise InvalidArgument(f"{_DESTINATION} must be a string")
        self.entity, self._authorized = Address.parse(destination), False
        await self.find_queue(right)
        return {_DESTINATION: destination}

    async def find_queue(self, right: Right | None) -> None:
        """Set `queue`, which may be a topic."""
        name, claim = await find_entity(self.peer, self.entity, right)
        self.actor = f"servicebus:{claim.key.name}"
        self.queue = self.peer.context.engine.queue(name, self.actor)
        self._right, self._authorized = right, True
        self.peer.check_claims_by(claim.expires_at)

    def redacted(self, error: Exception) -> Exception:
        """For a call that can reach other queues, as a publish or a transaction does."""
        return redacted(error, self.peer.claims.covers)

    def check_claim(self) -> None:
        """Close the link if its token has run out and no newer one has been put."""
        if self._authorized:
            try:
                claim = self.peer.claims.require(self._right, self.entity.path, self.queue.name)
            except Unauthorized as error:
                self.link.close(amqp_error(error))
            else:
                self.peer.check_claims_by(claim.expires_at)
