"""A client's connections: opened when none is free, reused, and closed in the background."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from azure.servicebus import NEXT_AVAILABLE_SESSION, ServiceBusSubQueue

from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.account import Account
from queue_runtime._providers.servicebus.entities import entity_of
from queue_runtime._providers.servicebus.entity_connection import EntityConnection
from queue_runtime._providers.servicebus.failures import translated
from queue_runtime._providers.servicebus.pool import Pool
from queue_runtime._providers.servicebus.receiver_link import ReceiverLink, RequestLink, SessionLink
from queue_runtime._providers.servicebus.sdk_internals import NO_KEEP_ALIVE
from queue_runtime._providers.servicebus.sender_link import SenderLink
from queue_runtime.errors import InvalidArgument, QueueNotFound, Unauthorized

DEAD_LETTERS = "/$DeadLetterQueue"

_NAME = re.compile(r"[A-Za-z0-9](.*[A-Za-z0-9])?")
_SWEEP_SECONDS = 10
_SOCKET_SECONDS = 0.05
"""The SDK holds its socket for this long while it waits to read."""
_SHORTEST_WAIT_SECONDS, _SHORTEST_EMULATOR_WAIT_SECONDS = 0.5, 0.04
_SHORTEST_POOL_WAIT_SECONDS = 1

C = TypeVar("C", bound=EntityConnection)


class LinkPool:
    def __init__(self, account: Account) -> None:
        self.min_wait = (
            _SHORTEST_EMULATOR_WAIT_SECONDS if account.is_emulator else _SHORTEST_WAIT_SECONDS
        )
        """How long the service may need to deliver a message that is ready."""
        self.partitioned: set[str] = set()
        """The paths that have refused a batch because it spanned partitions."""
        self._account = account
        self._client = account.client()
        self._pools: dict[tuple[type[EntityConnection], str], Pool[Any]] = {}
        self._open: set[EntityConnection] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._sweeper: asyncio.TimerHandle | None = None
        self._closed = False

    def path(self, queue: str, *, dead_letters: bool = False) -> str:
        entity = entity_of(queue)
        queue = entity.path
        if not all(map(_NAME.fullmatch, entity.names)):
            raise InvalidArgument(
                f"{queue!r} is not a Service Bus name: it must start and end with a letter or digit"
            )
        only = self._account.only_queue
        if only and only.lower() not in (queue.lower(), entity.names[0].lower()):
            raise Unauthorized(f"the connection string is for {only!r} alone, not {queue!r}")
        return queue + DEAD_LETTERS if dead_letters else queue

    async def sender(self, path: str) -> SenderLink:
        """This and the next two return a connection that no other task is using."""
        return await self._pool(SenderLink, path, self._sdk_sender).free()

    async def requests(self, path: str) -> RequestLink:
        return await self._pool(RequestLink, path, self._sdk_requester).free()

    async def receiver(self, path: str, wait: float) -> ReceiverLink | None:
        """None if every receiver that the pool may have was busy for all of `wait`."""
        while True:
            pool = self._pool(ReceiverLink, path, self._sdk_receiver)
            if link := pool.free_now():
                return link
            with suppress(TimeoutError):
                async with asyncio.timeout(max(wait, _SHORTEST_POOL_WAIT_SECONDS)):
                    return await pool.free()
            if pool.is_full:
                return None
            wait = self._account.options.connect_timeout + _SHORTEST_POOL_WAIT_SECONDS

    async def session(self, path: str, session_id: str | None, wait: float) -> SessionLink:
        """The SDK cannot move a receiver to another session, nor share a connection."""
        wanted = NEXT_AVAILABLE_SESSION if session_id is None else session_id
        wait = max(wait, self.min_wait)
        sdk = self._sdk_receiver(path, session_id=wanted, max_wait_time=wait)
        return await self._connect(SessionLink(sdk, path, self._account.options), wait)

    async def session_ids(self, path: str, state_updated_after: datetime | None) -> set[str]:
        entity, timeout = entity_of(path), self._account.options.operation_timeout
        try:
            async with self._account.client(try_timeout=timeout) as client:
                ids = getattr(client, f"list_{entity.kind}_sessions")
                found = ids(*entity.names, state_updated_after=state_updated_after)
                return {session_id async for session_id in found}
        except Exception as error:
            await (await self.requests(path)).peek(0, 1)  # This says why, if the queue is missing.
            failure = translated(error, path)
            raise failure from failure.__cause__

    async def ping(self) -> None:
        """Authenticate on a queue that is in use, because an access key may cover only one."""
        in_use = (connection.path for connection in self._open if connection.failure is None)
        path = self._account.only_queue or next(in_use, "queue-runtime")
        with suppress(QueueNotFound):
            link = RequestLink(self._sdk_requester(path), path, self._account.options)
            self.discard(await self._connect(link))

    def _sdk_sender(self, path: str) -> Any:
        """The SDK's senders for a queue and for a topic differ only in name."""
        return self._client.get_queue_sender(path, **NO_KEEP_ALIVE)

    def _sdk_requester(self, path: str) -> Any:
        return self._sdk_receiver(path, **NO_KEEP_ALIVE)

    def _sdk_receiver(self, path: str, **options: Any) -> Any:
        entity = entity_of(path.removesuffix(DEAD_LETTERS))
        if path.endswith(DEAD_LETTERS):
            options["sub_queue"] = ServiceBusSubQueue.DEAD_LETTER
        receiver = getattr(self._client, f"get_{entity.kind}_receiver")
        return receiver(*entity.names, socket_timeout=_SOCKET_SECONDS, **options)

    def _pool(self, kind: type[C], path: str, sdk: Callable[[str], Any]) -> Pool[C]:
        if (pool := self._pools.get(key := (kind, path.lower()))) is None:
            pool = self._pools[key] = Pool(
                lambda: self._connect(kind(sdk(path), path, self._account.options)), self.discard
            )
        return pool

    async def _connect(self, connection: C, wait: float = 0) -> C:
        if self._closed:
            raise InvalidArgument("the client is closed")
        self._make_room()
        self._open.add(connection)
        self._sweep_later()
        connection.users += 1
        try:
            await connection.open(wait)
        except BaseException:
            self.discard(connection)
            raise
        finally:
            connection.users -= 1
        return connection

    def _make_room(self) -> None:
        idle = [each for pool in self._pools.values() for each in pool.members if each.is_idle]
        if len(idle) >= limits.CACHED_LINKS:
            self.discard(min(idle, key=lambda connection: connection.used_at))

    def _sweep_later(self) -> None:
        if self._sweeper is None and (self._open or self._pools) and not self._closed:
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._sweeper, now = None, time.monotonic()
        for each in self._open.copy():
            if not each.users and (each.failure or now - each.used_at > each.idle_seconds):
                self.discard(each)
            else:
                each.keep_alive()
        self._pools = {key: pool for key, pool in self._pools.items() if not pool.is_empty}
        self._sweep_later()

    def forget(self, queue: str, *, senders_only: bool = False) -> None:
        """Close the links to a queue that is gone, or whose size limit may have changed."""
        self.partitioned.discard(queue)
        paths = queue.lower(), (queue + DEAD_LETTERS).lower()
        for (kind, path), pool in self._pools.items():
            if path in paths and (kind is SenderLink or not senders_only):
                for connection in pool.members.copy():
                    self.discard(connection)

    def discard(self, connection: EntityConnection) -> None:
        """Close it once the calls that it has are over."""
        if connection in self._open:
            self._open.remove(connection)
            connection.is_closing = True
            closing = asyncio.create_task(connection.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            asyncio.get_running_loop().call_soon(connection.on_change)

    async def close(self) -> None:
        self._closed = True
        if self._sweeper is not None:
            self._sweeper.cancel()
        for connection in self._open.copy():
            self.discard(connection)
        opening = [task for pool in self._pools.values() for task in pool.opening]
        if tasks := [*self._closing, *opening]:
            await asyncio.wait(tasks)  # If the caller is cancelled, these still close the sockets.
        self._pools.clear()
