"""The state that all links of one client's connection share."""

import math
from collections.abc import Callable

from queue_runtime_broker.core.commands import SessionLock
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.servicebus.entity_keys import EntityKeys
from queue_runtime_broker.frontends.servicebus.sdks import Sdk, sdk_of
from queue_runtime_broker.frontends.servicebus.tokens import Claims
from queue_runtime_broker.frontends.servicebus.transactions import Transactions
from queue_runtime_broker.frontends.servicebus.transport import AmqpTransport


class Peer:
    def __init__(self, context: Context, keys: EntityKeys, transport: AmqpTransport) -> None:
        self.context = context
        self.keys = keys
        self.transport = transport
        self.claims = Claims(context.access)
        self.claims_due_at = math.inf
        """When the first token that a link relies on expires."""
        self.sessions: dict[tuple[str, str], SessionLock] = {}
        """The sessions that this connection holds, by queue and id."""
        self.request_listeners: set[Callable[[], None]] = set()
        """Each is called whenever the client makes a `$cbs` or `$management` request."""
        self.transactions = Transactions(context.engine, transport.amqp.limits)
        self.stopping = context.stopping.is_set()

    @property
    def sdk(self) -> Sdk:
        return sdk_of(self.transport.amqp.peer_properties)

    @property
    def ended_abruptly(self) -> bool:
        """Whether the connection ended although neither the client nor a shutdown closed it."""
        return self.transport.amqp.error is not None and not self.stopping

    def check_claims_by(self, expires_at: float) -> None:
        if expires_at < self.claims_due_at:
            self.claims_due_at = expires_at
            self.transport.loop.call_soon(self.transport.tick)
