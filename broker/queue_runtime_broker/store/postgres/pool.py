"""Connections to PostgreSQL: opened on demand, with time limits, and dropped after a failure."""

import asyncio
import os
import time
from collections.abc import Awaitable, Collection
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime._support.postgres.schemas import quoted
from queue_runtime.errors import ConnectionFailed, StorageError, Throttled
from queue_runtime_broker.store import common
from queue_runtime_broker.store.postgres import errors, failover
from queue_runtime_broker.store.sql.queries import Rows, T
from queue_runtime_broker.store.urls import PostgresAddress

if TYPE_CHECKING:
    Driver = asyncpg.Connection[asyncpg.Record]
else:
    Driver = asyncpg.Connection

ANSWER_SECONDS = 30.0
APPEND_CONNECTIONS = 2
_CLOSING_SECONDS = 1.0
_SLOWEST_BYTES_PER_SECOND = 1_000_000
# A firewall may forget a quiet connection without telling either end.
_MAX_IDLE_SECONDS = 60.0

_SESSION_SETTINGS = {
    "default_transaction_isolation": "read committed",
    # Only a warning tells that a commit has stopped waiting for the replica.
    "client_min_messages": "warning",
    # Tables grow faster than their statistics, and every query here has an index made for it.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
}
_ARRAY_TYPES = ("bigint", "integer", "bytea", "text", "name")
_DESCRIBE_SERVER = """
    SELECT pg_is_in_recovery(), current_setting('transaction_read_only') = 'on',
           current_setting('server_encoding')
"""
_READ_WAL_FILE = "SELECT pg_walfile_name(pg_current_wal_lsn())"

_transports: "WeakKeyDictionary[Driver, asyncio.Transport]" = WeakKeyDictionary()


class _TrackedDriver(Driver):
    def __init__(self, protocol: Any, transport: Any, *arguments: Any) -> None:
        super().__init__(protocol, transport, *arguments)
        _transports[self] = transport
        failover.limit_silence(transport)


class Connection:
    """Each call has a time limit and raises only the product's errors."""

    def __init__(self, driver: Driver, label: str) -> None:
        self.driver = driver
        self.idle_since = 0.0
        self.waiting_since: float | None = None
        self.timeline = 0
        """The server's, if the URL has several hosts."""
        self._label = label
        self._timed_out = False
        self._warnings = errors.Warnings()
        driver.add_log_listener(self._warnings.hear)
        self._deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    def fetch(
        self, sql: str, *values: Any, size: int = 0, commits: bool = False
    ) -> Awaitable[Rows]:
        """`size` is about how many bytes go either way."""
        return self._await_reply(self.driver.fetch(sql, *values), size, commits)

    def execute(self, script: str, *, commits: bool = False) -> Awaitable[str]:
        """Any number of statements without parameters, in one round trip."""
        return self._await_reply(self.driver.execute(script), 0, commits)

    async def read_timeline(self) -> None:
        self.timeline = await self._await_reply(_timeline_of(self.driver), 0, False)

    @property
    def in_transaction(self) -> bool:
        return not self.driver.is_closed() and self.driver.is_in_transaction()

    def drop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.driver.terminate()

    async def _await_reply(self, request: Awaitable[T], size: int, commits: bool) -> T:
        self.waiting_since = now = time.monotonic()
        self._deadline = now + ANSWER_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        # An earlier timer is kept and re-armed when it fires, which is cheaper than one per call.
        if self._timer is None or self._deadline < self._timer_at:
            self._set_timer(self._deadline)
        try:
            reply = await request
        except errors.FAILURES as error:
            cause = TimeoutError() if self._timed_out else error
            failure = errors.translated(cause, self._label, committing=commits)
            # After a failover, the next connection may reach a server that can be written to.
            if isinstance(failure, ConnectionFailed | StorageError):
                self.drop()
            raise failure from error
        except BaseException:
            self.drop()
            raise
        finally:
            self._deadline = self.waiting_since = None
        if self._warnings.wait_cancelled:
            self.drop()
            raise errors.not_replicated(self._label, committing=commits)
        return reply

    def _set_timer(self, at: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = at
        self._timer = asyncio.get_running_loop().call_later(
            at - time.monotonic(), self._check_deadline
        )

    def _check_deadline(self) -> None:
        self._timer = None
        if self._deadline is not None and self._deadline > self._timer_at:
            self._set_timer(self._deadline)
        elif self._deadline is not None:
            self._timed_out = True
            self.drop()


async def _timeline_of(driver: Driver) -> int:
    try:
        return int((await driver.fetchval(_READ_WAL_FILE))[:8], 16)
    except errors.NOT_OFFERED:
        # A hosted service may hide its WAL. It then has its own way to stop a former primary.
        return 0


async def _learn_array_types(connection: Connection) -> None:
    """asyncpg looks a type up on first use, turning JIT off meanwhile. Outside a transaction a
    pooler sends those steps to different sessions: the look-up then takes up to a second to
    compile, and the setting stays behind for others."""
    await connection.execute("BEGIN")
    arrays = ", ".join(f"${n}::{name}[]" for n, name in enumerate(_ARRAY_TYPES, 1))
    await connection.fetch(f"SELECT {arrays}", *[[]] * len(_ARRAY_TYPES))
    await connection.execute("ROLLBACK")


async def _keeps_settings(driver: Driver, settings: Collection[str], seconds: float) -> bool:
    """Whether the session got its settings from us. If not, the connection is closed."""
    names = ", ".join(f"'{name}'" for name in settings)
    kept = False
    try:
        # `execute` prepares no statement, which would stay behind on a pooler's connection.
        status = await driver.execute(
            f"SELECT FROM pg_settings WHERE source = 'client' AND name IN ({names})",
            timeout=seconds,
        )
        kept = status == f"SELECT {len(settings)}"
        return kept
    finally:
        if not kept:
            driver.terminate()


class Pool:
    """Appends, reads and lock waits each have a connection limit, so none starves another."""

    def __init__(self, address: PostgresAddress) -> None:
        self.address = address
        self.pooled = address.pooled
        self.schema = address.schema
        """The only schema that statements may see. With None, the server's default path holds."""
        self.appending = asyncio.Semaphore(APPEND_CONNECTIONS)
        self.reading = asyncio.Semaphore(4)
        self.locking = asyncio.Semaphore(8)
        self.process = os.getpid()
        self.closed = False
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._opening: set[asyncio.Task[Driver]] = set()
        hosts = failover.several_hosts(address)
        self._finder = failover.PrimaryFinder(address, hosts, self._connect_to) if hosts else None

    def use_schema(self, schema: str) -> None:
        """Call this before the pool is in use."""
        self.schema = schema
        self._drop_idle()

    def begin(self, statement: str = "BEGIN") -> str:
        """Starts a transaction in our schema. Behind a pooler, no setting outlasts one."""
        if self.schema is None or not self.pooled:
            return statement
        return f"{statement}; SET LOCAL search_path = {quoted(self.schema)}"

    async def acquire(self, limit: asyncio.Semaphore) -> Connection:
        common.check_usable(self.closed, self.process)
        if limit.locked():
            await self._wait_for(limit)
        else:
            await limit.acquire()
        try:
            connection = self._take_idle() or await self.connect()
        except BaseException:
            limit.release()
            raise
        self._busy.add(connection)
        return connection

    def release(self, connection: Connection, limit: asyncio.Semaphore) -> None:
        limit.release()
        self._busy.discard(connection)
        if connection.driver.is_closed():
            # Whatever ended it has probably ended the others.
            self._drop_idle()
        elif self.closed or connection.in_transaction:
            connection.drop()
        else:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)

    async def read(self, sql: str, *values: Any) -> Rows:
        """Tried twice, as the first connection may have died while it was idle."""
        retried = False
        while True:
            connection = await self.acquire(self.reading)
            try:
                if self.schema is None or not self.pooled:
                    return await connection.fetch(sql, *values)
                await connection.execute(self.begin())
                rows = await connection.fetch(sql, *values)
                await connection.execute("COMMIT")
                return rows
            except ConnectionFailed:
                if retried:
                    raise
                retried = True
            finally:
                self.release(connection, self.reading)

    async def connect(self) -> Connection:
        """A connection to a server that can be written to. It counts against no limit."""
        common.check_usable(self.closed, self.process)
        return await (self._finder.connect() if self._finder else self._connect_to({}))

    async def _connect_to(self, host: failover.Host) -> Connection:
        label = self.address.label
        connection = Connection(await self._open_shielded(host), label)
        try:
            ((standby, read_only, encoding),) = await connection.fetch(_DESCRIBE_SERVER)
            common.check_usable(self.closed, self.process)
            if standby:
                raise errors.standby(label)
            if read_only:
                raise errors.read_only(label)
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StorageError(f"the database on {label} is in {encoding}, and must be in UTF8")
            if self.pooled:
                await _learn_array_types(connection)
            if self._finder:
                await connection.read_timeline()
        except BaseException:
            connection.drop()
            raise
        return connection

    async def open_driver(self, host: failover.Host | None = None) -> Driver:
        """To `host`, or else to the last primary. A server that refuses or ignores the session's
        settings is taken to be a pooler."""
        if host is None:
            host = self._finder.primary if self._finder else {}
        pooled, arguments = self.pooled, self.address.arguments | host
        session = {} if pooled else dict(_SESSION_SETTINGS)
        if self.schema is not None and not pooled:
            session["search_path"] = quoted(self.schema)
        try:
            driver = await asyncpg.connect(
                **arguments,
                connection_class=_TrackedDriver,
                server_settings=self.address.settings | session,
                statement_cache_size=0 if pooled else 100,
                max_cached_statement_lifetime=0,
            )
            if pooled or await _keeps_settings(driver, session, arguments["timeout"]):
                return driver
        except (*errors.FAILURES, ValueError) as error:
            # Those are PgBouncer's words.
            if pooled or "unsupported startup parameter" not in str(error):
                label, several = self.address.label, self._finder is not None
                raise errors.from_connecting(error, label, several_hosts=several) from None
        self.pooled = True
        return await self.open_driver(host)

    def close(self) -> None:
        self.closed = True
        if self._finder:
            self._finder.close()
        self._drop_idle()
        for connection in list(self._busy):
            connection.drop()

    async def wait_closed(self) -> None:
        if self._opening:
            await asyncio.wait(self._opening, timeout=_CLOSING_SECONDS)
        for task in self._opening:
            task.cancel()

    async def _open_shielded(self, host: failover.Host) -> Driver:
        """A handshake that is cut short leaves a complaint in our log and in the server's."""
        task = asyncio.create_task(self.open_driver(host))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_drop_unwanted)
            raise

    async def _wait_for(self, limit: asyncio.Semaphore) -> None:
        try:
            await common.acquire_in_time(limit)
        except Throttled:
            raise Throttled(f"every connection to {self.address.label} is busy") from None

    def _take_idle(self) -> Connection | None:
        too_old = time.monotonic() - _MAX_IDLE_SECONDS
        while self._idle and self._idle[0].idle_since < too_old:
            self._idle.pop(0).drop()
        while self._idle:
            connection = self._idle.pop()
            if not connection.driver.is_closed():
                return connection
        return None

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().drop()


def _drop_unwanted(opening: "asyncio.Task[Driver]") -> None:
    if not opening.cancelled() and opening.exception() is None:
        opening.result().terminate()


def _detach_sockets_in_child() -> None:
    """Point inherited sockets at nothing, or a finalizer here would end the parent's sessions."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for transport in list(_transports.values()):
        if not transport.is_closing() and (socket := transport.get_extra_info("socket")):
            os.dup2(nothing, socket.fileno(), inheritable=False)
    os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_sockets_in_child)
