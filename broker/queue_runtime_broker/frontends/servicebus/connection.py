"""One client's AMQP connection: it authenticates, and routes events to each link's handler."""

import math
import time
from collections.abc import Callable
from typing import Any

from queue_runtime._protocols.amqp import errors
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime.errors import InvalidArgument, Unauthorized
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import (
    Arrived,
    Disposed,
    Event,
    IncomingLink,
    Link,
    LinkEnded,
    LinkRequested,
    OutgoingLink,
)
from queue_runtime_broker.frontends.common import request_log
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.servicebus.addresses import CBS, Address, path_of
from queue_runtime_broker.frontends.servicebus.coordinator import CoordinatorLink
from queue_runtime_broker.frontends.servicebus.entity_keys import EntityKeys
from queue_runtime_broker.frontends.servicebus.errors import amqp_error
from queue_runtime_broker.frontends.servicebus.link_handler import LinkHandler
from queue_runtime_broker.frontends.servicebus.peer import Peer
from queue_runtime_broker.frontends.servicebus.receiving import ConsumerLink
from queue_runtime_broker.frontends.servicebus.requests import (
    ManagementLink,
    PendingRequests,
    ReplyLink,
    TokenLink,
)
from queue_runtime_broker.frontends.servicebus.sending import ProducerLink
from queue_runtime_broker.frontends.servicebus.tokens import Claim
from queue_runtime_broker.frontends.servicebus.transport import AmqpTransport

MAX_LINKS_WITHOUT_TOKEN = 64

_CBS_ADDRESS = Address(CBS, CBS, dead=False, transfer=False, management=False)
_NO_ADDRESS = Address("", "", dead=False, transfer=False, management=False)


class ServiceBusConnection(AmqpTransport):
    def __init__(
        self,
        context: Context,
        keys: EntityKeys,
        limits: Limits,
        finished: Callable[["ServiceBusConnection"], None],
    ) -> None:
        mechanisms = {
            "MSSBCBS": _accept_anyone,
            "ANONYMOUS": _accept_anyone,
            "PLAIN": self._check_plain,
        }
        super().__init__(mechanisms, limits)
        self.peer = Peer(context, keys, self)
        self._requests = PendingRequests()
        self._finished = finished
        self._handlers: dict[Link, LinkHandler[Any]] = {}
        self._token_due_at = self.loop.time() + 2 * limits.stall_seconds

    def stop(self) -> None:
        """Hand out no more messages."""
        self.peer.stopping = True
        self.end_idle_tasks()
        self.on_writable_changed()

    def on_tick(self) -> float:
        if not self.peer.claims and self.loop.time() >= self._token_due_at:
            self.amqp.close(amqp_error(Unauthorized("no valid token was put on the connection")))
        if time.time() >= self.peer.claims_due_at:
            self.peer.claims_due_at = math.inf
            for handler in list(self._handlers.values()):
                handler.check_claim()
        return self.peer.claims_due_at - time.time()

    def on_writable_changed(self) -> None:
        for handler in self._handlers.values():
            handler.on_change()

    def on_finished(self) -> None:
        self._finished(self)

    def on_event(self, event: Event) -> None:
        if isinstance(event, LinkRequested):
            self._attach(event.link)
        elif (handler := self._handlers.get(event.link)) is None:
            return
        elif isinstance(event, Disposed):
            handler.on_disposed(event)
        elif isinstance(event, Arrived):
            handler.on_arrived(event)
        else:
            if isinstance(event, LinkEnded):
                del self._handlers[event.link]
                handler.on_ended()
            handler.on_change()

    def _check_plain(self, response: bytes) -> bool:
        try:
            _, name, secret = response.decode().split("\0")
            self.peer.claims.add(Claim(self.peer.context.access.authenticate(name, secret)))
        except (ValueError, Unauthorized):
            return False
        return True

    def _attach(self, link: Link) -> None:
        if not self.peer.claims and self.amqp.link_count > MAX_LINKS_WITHOUT_TOKEN:
            raise AmqpError(errors.UNAUTHORIZED_ACCESS, "too many links before a valid token")
        try:
            handler = self._handlers[link] = self._handler_for(link)
        except Exception as error:
            link.close(refusal := amqp_error(error))
            request_log.record("amqp", "attach", path_of(_address_of(link)), refusal.condition)
            return
        self.spawn(self._serve(handler))

    def _handler_for(self, link: Link) -> LinkHandler[Any]:
        if isinstance(link, IncomingLink) and isinstance(link.target, p.Coordinator):
            return CoordinatorLink(self.peer, link, _NO_ADDRESS)
        if not (uri := _address_of(link)):
            raise InvalidArgument("a link needs the address of a queue, topic or subscription")
        is_cbs = path_of(uri).lower() == CBS
        address = _CBS_ADDRESS if is_cbs else Address.parse(uri)
        if isinstance(link, OutgoingLink):
            if is_cbs or address.management:
                return ReplyLink(self.peer, link, address, self._requests)
            return ConsumerLink(self.peer, link, address)
        assert isinstance(link, IncomingLink)
        if is_cbs:
            return TokenLink(self.peer, link, address, self._requests)
        if address.management:
            return ManagementLink(self.peer, link, address, self._requests)
        return ProducerLink(self.peer, link, address)

    async def _serve(self, handler: LinkHandler[Any]) -> None:
        try:
            await handler.serve()
        except Exception as error:
            refusal = amqp_error(error)
            handler.log("detach" if handler.link.attached else "attach", refusal)
            handler.link.close(refusal)


def _address_of(link: Link) -> str:
    terminus = link.target if isinstance(link, IncomingLink) else link.request.source
    return (terminus.address or "") if isinstance(terminus, p.Source | p.Target) else ""


def _accept_anyone(response: bytes) -> bool:
    """With these mechanisms the client authenticates later, by putting tokens on `$cbs`."""
    return True
