"""Noticing that a server has vanished, and following the primary among several hosts."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from queue_runtime.errors import ConnectionFailed, QueueError
from queue_runtime_broker.store.postgres import errors
from queue_runtime_broker.store.urls import PostgresAddress

Host = dict[str, Any]
"""The arguments of `asyncpg.connect` that name one server."""

SLOW_SECONDS = 2.0
SEARCH_EVERY_SECONDS = 30.0
_ROUND_SECONDS = 0.5

# A live host's kernel answers however slow a statement is, so this limit can be short.
_SILENCE_LIMITS = {
    "TCP_KEEPIDLE": 4,
    "TCP_KEEPINTVL": 2,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 10_000,
}


class ToPrimary(Protocol):
    """A connection to a server that can be written to."""

    timeline: int
    """Each promotion raises it."""
    waiting_since: float | None
    """When the statement that is under way was sent."""

    def drop(self) -> None: ...


C = TypeVar("C", bound=ToPrimary)


def limit_silence(transport: asyncio.Transport) -> None:
    """Have the connection fail once the server's host has not answered for 10 s."""
    connected = transport.get_extra_info("socket")
    if connected is None or connected.family not in (socket.AF_INET, socket.AF_INET6):
        return
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _SILENCE_LIMITS.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def several_hosts(address: PostgresAddress) -> list[Host]:
    """Empty if the address has only one."""
    names = address.arguments["host"] or os.environ.get("PGHOST", "").split(",")
    ports = address.arguments["port"] or os.environ.get("PGPORT", "").split(",")
    if len(ports) == 1:
        ports = ports * len(names)
    # The driver refuses lists of different lengths, and says why.
    if len(names) == 1 or len(names) != len(ports):
        return []
    return [{"host": name, "port": port or None} for name, port in zip(names, ports, strict=True)]


class PrimaryFinder(Generic[C]):
    """Connects to whichever host is the primary, and drops the connections to a former one.

    A former primary that nothing has demoted still answers, but its commits wait for a replica that
    has left it. So the host on the latest timeline is the primary, and the hosts are asked again
    whenever a statement is slow. They are also asked now and then, for a process that only reads.
    """

    def __init__(
        self,
        address: PostgresAddress,
        hosts: Sequence[Host],
        connect_to: Callable[[Host], Coroutine[Any, Any, C]],
    ) -> None:
        self._address = address
        self._hosts = hosts
        self._connect_to = connect_to
        self.primary = hosts[0]
        """The host that was last found to be it."""
        self._timeline = 0
        self._found_at = time.monotonic()
        self._connections: WeakSet[C] = WeakSet()
        self._watcher = asyncio.create_task(self._watch_forever())

    async def connect(self) -> C:
        self.primary, connection = await self._search()
        self._timeline, self._found_at = connection.timeline, time.monotonic()
        for other in list(self._connections):
            if other.timeline < connection.timeline:
                other.drop()
        self._connections.add(connection)
        return connection

    def close(self) -> None:
        self._watcher.cancel()

    async def _watch_forever(self) -> None:
        while True:
            await asyncio.sleep(SLOW_SECONDS / 2)
            now = time.monotonic()
            slow = any(now - (c.waiting_since or now) > SLOW_SECONDS for c in self._connections)
            if slow or now - self._found_at > SEARCH_EVERY_SECONDS:
                with suppress(QueueError):
                    (await self.connect()).drop()

    async def _search(self) -> tuple[Host, C]:
        """Ask all the hosts at once, so that a silent one holds up no other.

        While one is silent, those that refused are asked again, as one of them may be promoted.
        A timeline before the last one seen is taken only once no answer is outstanding.
        """
        deadline = time.monotonic() + self._address.arguments["timeout"]
        attempts: dict[int, asyncio.Task[C]] = {}
        found: dict[int, C] = {}
        failures: dict[int, QueueError] = {}
        try:
            while True:
                for index, host in enumerate(self._hosts):
                    if index not in attempts and index not in found:
                        attempts[index] = asyncio.create_task(self._connect_to(host))
                await asyncio.wait(attempts.values(), timeout=_ROUND_SECONDS)
                for index in [index for index, attempt in attempts.items() if attempt.done()]:
                    try:
                        found[index] = attempts.pop(index).result()
                    except QueueError as error:
                        failures[index] = error
                is_last_round = not attempts or time.monotonic() >= deadline
                if found:
                    best = max(sorted(found), key=lambda index: found[index].timeline)
                    if is_last_round or found[best].timeline >= self._timeline:
                        return self._hosts[best], found.pop(best)
                elif is_last_round:
                    raise self._most_telling(list(failures.values()))
        finally:
            for connection in found.values():
                connection.drop()
            for attempt in attempts.values():
                attempt.cancel()
                attempt.add_done_callback(_drop_unwanted)

    def _most_telling(self, failures: list[QueueError]) -> QueueError:
        """A refused login says more than a host that is down."""
        silence = errors.from_connecting(TimeoutError(), self._address.label, several_hosts=True)
        return min([*failures, silence], key=lambda error: isinstance(error, ConnectionFailed))


def _drop_unwanted(attempt: "asyncio.Task[C]") -> None:
    if not attempt.cancelled() and attempt.exception() is None:
        attempt.result().drop()
