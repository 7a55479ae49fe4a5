"""The Service Bus front end's life cycle."""

import asyncio

from aiohttp import web

from queue_runtime_broker.frontends.amqp.errors import CONNECTION_FORCED, AmqpError
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.servicebus.administration import Administration
from queue_runtime_broker.frontends.servicebus.config import ServiceBusSection
from queue_runtime_broker.frontends.servicebus.connection import Peer

_CLOSE_SECONDS = 5


class ServiceBusFrontend(Frontend):
    def __init__(self, context: Context, section: ServiceBusSection) -> None:
        self.limits = Limits()
        self.peers: set[Peer] = set()
        self._context = context
        self._administration = Administration(context, section)

    async def start(self) -> None:
        await self._administration.declare_queues()

    def claims(self, request: web.BaseRequest) -> bool:
        signed = request.headers.get("Authorization", "").startswith("SharedAccessSignature ")
        return signed or "api-version" in request.query

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._administration.handle(request)

    def amqp_protocol(self) -> asyncio.Protocol:
        peer = Peer(self._context, self.limits, self.peers.discard)
        peer.stopping = self._context.stopping.is_set()
        self.peers.add(peer)
        return peer

    async def drain(self) -> None:
        """Answer the calls under way, receives too, then hang up, which frees held sessions."""
        for peer in self.peers:
            peer.stop()
        await _finish(self._tasks())
        for peer in self.peers:
            peer.amqp.close(AmqpError(CONNECTION_FORCED, "the broker is shutting down"))
        await asyncio.sleep(0)  # for the links to end, which starts the tasks that free sessions
        await _finish(self._tasks())

    async def close(self) -> None:
        for task in self._tasks():
            task.cancel()
        await _finish(self._tasks())

    def _tasks(self) -> set[asyncio.Task[None]]:
        return {task for peer in self.peers for task in peer.tasks}


async def _finish(tasks: set[asyncio.Task[None]]) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)
