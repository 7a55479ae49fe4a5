"""Where code from outside this package can change a server. Only the test controls do."""

import asyncio

from queue_runtime._model.clock import Clock
from queue_runtime_broker.engine.cluster.engine import ClusterEngine
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.server.settings import ServerSettings
from queue_runtime_broker.store.protocol import Store


class Extension:
    """This one changes nothing."""

    def engine(
        self, store: Store, options: EngineOptions, clock: Clock | None, node: NodeOptions | None
    ) -> Engine:
        if node is None:
            return Engine(store, options, clock)
        return ClusterEngine(store, options, clock, node=node)

    async def frontends(self, context: Context, settings: ServerSettings) -> list[Frontend]:
        """More front ends, which get the first claim on requests. Declared queues exist by now."""
        return []

    def protocol(self, protocol: asyncio.Protocol) -> asyncio.Protocol:
        """What serves a new HTTP or AMQP connection, given the usual protocol."""
        return protocol
