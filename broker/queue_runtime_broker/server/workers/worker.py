"""A worker's view of the server that it is part of."""

import asyncio
import os
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from queue_runtime.errors import Throttled
from queue_runtime_broker.frontends.common.context import Endpoint
from queue_runtime_broker.frontends.common.declarations import Declaration
from queue_runtime_broker.server.credentials import Credentials
from queue_runtime_broker.server.listener import Balance
from queue_runtime_broker.server.metrics.report import Report
from queue_runtime_broker.server.status import READY_SECONDS, Readiness, Status
from queue_runtime_broker.server.workers.balance import ConnectionCounts
from queue_runtime_broker.server.workers.channel import (
    Channel,
    Forget,
    GetReadiness,
    GetReport,
    Request,
    Started,
)
from queue_runtime_broker.server.workers.plan import Role

_SUPERVISOR_SECONDS = READY_SECONDS + 2


@dataclass(frozen=True, slots=True)
class Shared:
    """What the supervisor makes once, and every worker inherits."""

    sockets: list[socket.socket]
    endpoint: Endpoint
    credentials: Credentials
    declarations: Sequence[Declaration]
    connections: ConnectionCounts


class Worker(Status, Balance):
    """As a `Status`, it covers all the workers by asking the supervisor."""

    channel: Channel

    def __init__(self, shared: Shared, role: Role) -> None:
        self.shared = shared
        self.role = role
        self.sockets = shared.sockets if role.takes_clients else []
        self._own: Status | None = None
        self._connections: int | None = None

    async def connect(self, end: socket.socket) -> None:
        self.channel = await Channel.over(end, self._answer)
        self.channel.closed.add_done_callback(_end_without_supervisor)

    async def wait_for_others(self, own: Status) -> None:
        """Otherwise the first to start would get all the clients that were waiting."""
        self._own = own
        await self.channel.tell(Started())

    async def _answer(self, request: Request) -> object:
        match request, self._own:
            case GetReadiness(), own if own:
                return await own.readiness()
            case GetReport(), own if own:
                return await own.report()
            case Forget(queues), own if own:
                await own.forget(queues)
            case _:
                # If this worker missed some pings, the supervisor has left its count out.
                self.show(self._connections)
        return None

    def show(self, connections: int | None) -> None:
        self._connections = connections
        if self.role.takes_clients:
            self.shared.connections.show(self.role.number - 1, connections)

    def is_ahead(self, connections: int) -> bool:
        return self.shared.connections.is_ahead(connections)

    async def readiness(self) -> Readiness:
        try:
            async with asyncio.timeout(_SUPERVISOR_SECONDS):
                return await self.channel.call(GetReadiness(), Readiness)
        except TimeoutError:
            return Readiness(False, "the supervisor does not answer")

    async def report(self) -> Report:
        try:
            async with asyncio.timeout(_SUPERVISOR_SECONDS):
                return await self.channel.call(GetReport(), Report)
        except TimeoutError:
            raise Throttled("the workers' supervisor does not answer") from None

    async def forget(self, queues: Collection[str]) -> None:
        await self.channel.tell(Forget(set(queues)))


def _end_without_supervisor(closed: asyncio.Task[None]) -> None:
    # Whoever killed the supervisor meant the server. Everything acknowledged is already durable.
    if not closed.cancelled():
        os._exit(1)
