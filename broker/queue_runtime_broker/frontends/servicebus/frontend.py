"""The Service Bus front end's life cycle."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from aiohttp import web

from queue_runtime._protocols.amqp.errors import CONNECTION_FORCED, AmqpError
from queue_runtime_broker.engine.background.attempts import every
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.common.access import WITHDRAWN
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.servicebus import websocket
from queue_runtime_broker.frontends.servicebus.administration import Administration
from queue_runtime_broker.frontends.servicebus.config import ServiceBusSection
from queue_runtime_broker.frontends.servicebus.declared import declare
from queue_runtime_broker.frontends.servicebus.entity_keys import EntityKeys
from queue_runtime_broker.frontends.servicebus.rest import RestApi, Route

if TYPE_CHECKING:
    from queue_runtime_broker.frontends.servicebus.connection import ServiceBusConnection

_CLOSE_SECONDS = 5
_KEY_CHECK_SECONDS = 1
_WEBSOCKET_PATHS = ("/$servicebus/websocket", "/$servicebus/websocket/")


class ServiceBusFrontend(Frontend):
    def __init__(self, context: Context, section: ServiceBusSection) -> None:
        self.limits = Limits()
        self.connections: set[ServiceBusConnection] = set()
        self._context = context
        self._section = section
        self._keys = EntityKeys(context)
        self._checking_keys: asyncio.Task[None] | None = None
        self._administration = Administration(context, section, self._keys)
        self._rest = RestApi(context, self._keys)

    async def start(self) -> None:
        await declare(self._context.engine, self._section)
        self._checking_keys = asyncio.create_task(every(_KEY_CHECK_SECONDS, self._check_keys))

    def claims(self, request: web.BaseRequest) -> bool:
        token = request.headers.get("Authorization", "")
        # Every AWS request passes here, and parsing even an empty query takes time.
        return (
            token.startswith("SharedAccessSignature ")
            or ("?" in request.raw_path and "api-version" in request.query)
            or request.path in _WEBSOCKET_PATHS
            or (token.startswith("Bearer ") and Route.of(request) is not None)
        )

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path in _WEBSOCKET_PATHS:
            return await websocket.serve(request, self.amqp_protocol)
        route = Route.of(request)
        response = None if route is None else await self._rest.handle(request, route)
        return await self._administration.handle(request) if response is None else response

    def amqp_protocol(self) -> asyncio.Protocol:
        # A server with no AMQP clients starts sooner without these modules.
        from queue_runtime_broker.frontends.servicebus.connection import ServiceBusConnection

        connection = ServiceBusConnection(
            self._context, self._keys, self.limits, self.connections.discard
        )
        self.connections.add(connection)
        return connection

    def end_withdrawn(self) -> None:
        for connection in list(self.connections):
            if connection.peer.claims.any_withdrawn():
                # After this condition an SDK connects again, and gets what the key now allows.
                connection.amqp.close(AmqpError(CONNECTION_FORCED, WITHDRAWN))

    async def _check_keys(self) -> None:
        if await self._keys.withdraw_removed():
            self.end_withdrawn()

    async def drain(self) -> None:
        """Answer the calls under way, then close every connection, which frees its sessions."""
        for connection in self.connections:
            connection.stop()
        await _wait_for(self._tasks())
        for connection in self.connections:
            connection.amqp.close(AmqpError(CONNECTION_FORCED, "the broker is shutting down"))
        await asyncio.sleep(0)  # Let the links end, which starts the tasks that free sessions.
        await _wait_for(self._tasks())

    async def close(self) -> None:
        tasks = self._tasks() | ({self._checking_keys} if self._checking_keys else set())
        for task in tasks:
            task.cancel()
        await _wait_for(tasks)

    def _tasks(self) -> set[asyncio.Task[None]]:
        return {task for connection in self.connections for task in connection.tasks}


async def _wait_for(tasks: set[asyncio.Task[None]]) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)
