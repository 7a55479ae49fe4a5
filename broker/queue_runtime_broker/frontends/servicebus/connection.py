"""One client's AMQP connection: what it has proved, and the node behind each of its links."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from queue_runtime.errors import InvalidArgument, Unauthorized
from queue_runtime_broker.core.commands import SessionLock
from queue_runtime_broker.frontends.amqp import errors, events
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.errors import AmqpError
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import IncomingLink, Link, OutgoingLink
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.servicebus.addresses import CBS, Address, path_of
from queue_runtime_broker.frontends.servicebus.errors import amqp_error, no_transactions
from queue_runtime_broker.frontends.servicebus.link_handler import Inbox, Node
from queue_runtime_broker.frontends.servicebus.receiving import Outbox
from queue_runtime_broker.frontends.servicebus.requests import (
    ManagementRequests,
    Replies,
    TokenRequests,
)
from queue_runtime_broker.frontends.servicebus.tokens import Claim, Claims
from queue_runtime_broker.frontends.servicebus.transport import Wire

CONCURRENT_REQUESTS = 16
MAX_LINKS_WITHOUT_TOKEN = 64

_CBS_ADDRESS = Address(CBS, CBS, dead=False, transfer=False, management=False)


class Peer(Wire):
    def __init__(
        self, context: Context, limits: Limits, finished: Callable[["Peer"], None]
    ) -> None:
        mechanisms = {"MSSBCBS": _anyone, "ANONYMOUS": _anyone, "PLAIN": self._plain}
        super().__init__(mechanisms, limits)
        self.context = context
        self.claims = Claims(context.access)
        self.sessions: dict[tuple[str, str], SessionLock] = {}
        """The sessions that this connection holds, by queue and id."""
        self.paced: set[Node[Any]] = set()
        """The nodes that need to hear of this connection's requests."""
        self.replies: dict[str, list[Replies]] = {}
        """By the path that they answer for, in lower case."""
        self.request_turns = asyncio.Semaphore(CONCURRENT_REQUESTS)
        self.requests: set[asyncio.Task[None]] = set()
        self.request_bytes = 0
        self.stopping = False
        self._finished = finished
        self._nodes: dict[Link, Node[Any]] = {}
        self._token_due_at = self.loop.time() + 2 * limits.stall_seconds
        self._claims_due_at = math.inf

    @property
    def broke_off(self) -> bool:
        """The connection ended, and neither the client nor a shutdown asked for that."""
        return self.amqp.error is not None and not self.stopping

    def stop(self) -> None:
        """Hand out no more messages."""
        self.stopping = True
        self.on_writable_changed()

    def check_claims_by(self, expires_at: float) -> None:
        if expires_at < self._claims_due_at:
            self._claims_due_at = expires_at
            self.loop.call_soon(self.tick)

    def on_tick(self) -> float:
        if not self.claims and self.loop.time() >= self._token_due_at:
            self.amqp.close(amqp_error(Unauthorized("no valid token was put on the connection")))
        if time.time() >= self._claims_due_at:
            self._claims_due_at = math.inf
            for node in list(self._nodes.values()):
                node.check_claim()
        return self._claims_due_at - time.time()

    def on_writable_changed(self) -> None:
        for node in self._nodes.values():
            node.on_change()

    def on_finished(self) -> None:
        self._finished(self)

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.LinkRequested):
            self._attach(event.link)
        elif (node := self._nodes.get(event.link)) is None:
            return
        elif isinstance(event, events.Disposed):
            node.on_disposed(event)
        elif isinstance(event, events.Arrived):
            if not isinstance(node, Inbox):
                for paced in self.paced:
                    paced.on_request()
            node.on_arrived(event)
        else:
            if isinstance(event, events.LinkEnded):
                del self._nodes[event.link]
                self.paced.discard(node)
                node.on_ended()
            node.on_change()

    def _plain(self, response: bytes) -> bool:
        try:
            _, name, secret = response.decode().split("\0")
            self.claims.add(Claim(self.context.access.authenticate(name, secret)))
        except (ValueError, Unauthorized):
            return False
        return True

    def _attach(self, link: Link) -> None:
        if not self.claims and self.amqp.link_count > MAX_LINKS_WITHOUT_TOKEN:
            raise AmqpError(errors.UNAUTHORIZED_ACCESS, "too many links before a valid token")
        try:
            node = self._nodes[link] = self._node_for(link)
        except Exception as error:
            link.close(amqp_error(error))
            return
        self.spawn(self._serve(node))

    def _node_for(self, link: Link) -> Node[Any]:
        if isinstance(link.target, p.Coordinator):
            raise no_transactions()
        terminus = link.target if isinstance(link, IncomingLink) else link.request.source
        if not isinstance(terminus, p.Source | p.Target) or not terminus.address:
            raise InvalidArgument("a link needs the address of a queue")
        is_cbs = path_of(terminus.address).lower() == CBS
        address = _CBS_ADDRESS if is_cbs else Address.parse(terminus.address)
        if isinstance(link, OutgoingLink):
            return (Replies if is_cbs or address.management else Outbox)(self, link, address)
        assert isinstance(link, IncomingLink)
        if is_cbs:
            return TokenRequests(self, link, address)
        return (ManagementRequests if address.management else Inbox)(self, link, address)

    async def _serve(self, node: Node[Any]) -> None:
        try:
            await node.serve()
        except Exception as error:
            node.link.close(amqp_error(error))


def _anyone(response: bytes) -> bool:
    """These mechanisms prove nothing; tokens follow on `$cbs`."""
    return True
