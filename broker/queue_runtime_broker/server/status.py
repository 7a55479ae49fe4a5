"""Where the probes and `/metrics` get the server's own state."""

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import Protocol

from msgspec import Struct

from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.server.credentials import Credentials
from queue_runtime_broker.server.metrics.report import Report, process_figures
from queue_runtime_broker.server.metrics.traffic import Traffic

READY_SECONDS = 3

_log = logging.getLogger("queue_runtime.server")


class Readiness(Struct):
    ready: bool
    status: str
    workers: dict[str, int] | None = None
    """How many are `serving`, and how many are `configured`."""


class Status(Protocol):
    """It covers one process, or all the workers of a server."""

    async def readiness(self) -> Readiness: ...

    async def report(self) -> Report: ...

    async def forget(self, queues: Collection[str]) -> None:
        """Drop the traffic figures of queues that have been deleted."""


class ProcessStatus(Status):
    """Make it before the front ends, so that it counts all that they do."""

    def __init__(
        self, engine: Engine, credentials: Credentials, connections: Callable[[], int]
    ) -> None:
        self._engine = engine
        self._credentials = credentials
        self._connections = connections
        self._pinging: asyncio.Task[bool] | None = None
        self._traffic = Traffic()
        engine.observe(self._traffic)

    async def readiness(self) -> Readiness:
        # Anyone may send a probe, so concurrent probes share one database query.
        if self._pinging is None or self._pinging.done():
            self._pinging = asyncio.create_task(self._database_answers())
        if not await asyncio.shield(self._pinging):
            return Readiness(False, "the database does not answer")
        # A node with a full disk stays ready, since consumers must reach it to drain it.
        return Readiness(True, "the disk is full" if self._engine.disk.full else "ok")

    async def _database_answers(self) -> bool:
        try:
            async with asyncio.timeout(READY_SECONDS):
                await self._engine.ping()
        except (QueueError, TimeoutError) as error:
            _log.warning("Not ready: %s", str(error) or "the database did not answer in time")
            return False
        return True

    async def report(self) -> Report:
        return Report(
            await self._traffic.snapshot(),
            process_figures(),
            self._connections(),
            self._credentials.certificate_expiry,
            dict(self._credentials.failed),
        )

    async def forget(self, queues: Collection[str]) -> None:
        self._traffic.forget(queues)
