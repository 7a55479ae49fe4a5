"""The store on PostgreSQL. An append is one call to an SQL function, in one round trip."""

import math
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, cast

from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg

from queue_runtime._model.clock import Clock
from queue_runtime.errors import ConnectionFailed, QueueError, StorageError
from queue_runtime_broker.store import common
from queue_runtime_broker.store.postgres import errors, setup
from queue_runtime_broker.store.postgres.appends import statement_for
from queue_runtime_broker.store.postgres.arrays import statement_for_insert
from queue_runtime_broker.store.postgres.clock import READ_CLOCK, DatabaseClock, uptime_ms
from queue_runtime_broker.store.postgres.outbox import OutboxPoller
from queue_runtime_broker.store.postgres.pool import APPEND_CONNECTIONS, Connection, Pool
from queue_runtime_broker.store.postgres.replication import ConfirmedHeads
from queue_runtime_broker.store.postgres.wakeups import Wakeups
from queue_runtime_broker.store.protocol import (
    Append,
    CatalogChange,
    Head,
    LogRow,
    Transaction,
    Verdict,
)
from queue_runtime_broker.store.sql import indexing, procedures
from queue_runtime_broker.store.sql.base import SqlStore
from queue_runtime_broker.store.sql.queries import BoundQuery, Insert, Procedure, Rows, T
from queue_runtime_broker.store.urls import PostgresAddress
from queue_runtime_broker.store.verdicts import check_level, level_needed, screened, worst_of_links

IDLE_HOLDER_SECONDS = 10.0
"""The server ends a session that holds locks and is idle this long. A lock wait lasts longer."""

_MAX_AHEAD_MS = 5_000
_MAX_BEHIND_MS = 30_000
_BYTES_PER_MILLISECOND = 1_000

_DIALECT = cast(Any, PGDialect_asyncpg)(paramstyle="numeric_dollar")
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_VERDICTS = (Verdict.ACCEPTED, Verdict.CONFLICT, Verdict.BUSY, Verdict.CLOCK)
_SHARE_LOCKS = """
    SELECT stream FROM unnest($1::bigint[]) AS stream
    WHERE NOT pg_try_advisory_xact_lock_shared(stream)
"""
_READ_LOG = (
    "SELECT * FROM qrt_read_log_v1"
    f"($1, $2, $3, {common.MIN_LOG_ROWS_PER_READ}, {common.MAX_LOG_ROWS_PER_READ})"
)


class PostgresStore(SqlStore):
    has_own_clock = True
    concurrent_appends = APPEND_CONNECTIONS
    announces_outbox = False

    def __init__(self, pool: Pool, clock: Clock | None) -> None:
        self._pool = pool
        self._clock = clock
        self._database_clock = DatabaseClock()
        self._wakeups = Wakeups(pool, self._database_clock)
        self._outbox = OutboxPoller(pool)
        self._confirmed = ConfirmedHeads()
        self._needs_explicit_begin = False
        self.append_seconds = math.inf
        self._appends_begun = self._appends_ended = 0

    @classmethod
    async def open(
        cls, address: PostgresAddress, clock: Clock | None = None, *, writing: bool = True
    ) -> Self:
        store = cls(Pool(address), clock)
        try:
            await setup.prepare(store._pool)
            if writing:
                await setup.check_writable(store._pool)
            await store._read_level()
            await store.ping()
        except BaseException:
            await store.close()
            raise
        return store

    async def close(self) -> None:
        if self._pool.closed or os.getpid() != self._pool.process:
            return
        try:
            await self._wakeups.close()
        finally:
            self._pool.close()
        await self._pool.wait_closed()

    async def ping(self) -> None:
        asked_at = uptime_ms()
        ((reading,),) = await self._pool.read(READ_CLOCK)
        self._database_clock.observe(reading, asked_at)

    def now(self) -> int:
        if self._clock is None:
            return self._database_clock.now()
        return common.milliseconds(self._clock)

    def watch(self, changed: common.Watcher) -> None:
        self._wakeups.watch(changed)

    def join_nodes(self, is_own: Callable[[int], bool]) -> None:
        self._wakeups.join_nodes(is_own)

    async def append(self, appends: Sequence[Append]) -> list[Verdict]:
        writes = any(append.writes for append in appends)
        started, earlier = time.perf_counter(), self._appends_ended
        self._appends_begun += 1
        try:
            verdicts = await self._append(appends, may_retry=not writes)
        finally:
            self._appends_ended += 1
        alone = self._appends_begun == earlier + 1
        if alone and writes and verdicts[0] is Verdict.ACCEPTED:
            # It rises slowly, because a busy event loop makes any one append look slow.
            self.append_seconds = min(time.perf_counter() - started, self.append_seconds * 1.05)
        return verdicts

    async def _append(self, appends: Sequence[Append], *, may_retry: bool) -> list[Verdict]:
        if level_needed(appends) > self.format_level:
            await self._read_level()
        while True:
            connection = await self._pool.acquire(self._pool.appending)
            level = self.format_level
            try:
                verdicts = await self._append_unlocked(connection, screened(appends, level), level)
                heads = self._confirmed.after_append(appends, verdicts)
                waited = heads and await self._confirmed.confirm(connection, heads)
                # A pooler may have moved to a new primary in between, so compare again.
                if not (waited and self._pool.pooled):
                    break
            except errors.NotReadCommitted:
                if self._needs_explicit_begin:
                    raise
                self._needs_explicit_begin = True
            except ConnectionFailed:
                if not may_retry:
                    raise
                may_retry = False
            except StorageError:
                # Nothing was written. After an upgrade or a restore, go on at the new level.
                if await self._read_level() == level:
                    raise
            finally:
                self._pool.release(connection, self._pool.appending)
        self._announce(appends, verdicts)
        return verdicts

    @asynccontextmanager
    async def locked(self, streams: Sequence[int]) -> AsyncIterator[Transaction]:
        async with self._holding(streams) as (connection, level):
            yield (transaction := _PostgresTransaction(self, connection, level))
            if heads := self._confirmed.unconfirmed(transaction.heads_read):
                await self._confirmed.confirm(connection, heads)

    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        return [LogRow(*row) for row in await self._pool.read(_READ_LOG, stream, start, max_bytes)]

    async def heads(self, streams: Sequence[int]) -> dict[int, Head]:
        rows = await self._pool.read("SELECT * FROM qrt_heads_v1($1)", list(streams))
        return {stream: Head(position, checksum) for stream, position, checksum in rows}

    async def _read(self, query: BoundQuery) -> Rows:
        sql, values = query.render(_DIALECT)
        return await self._pool.read(sql, *values)

    async def _write(self, stream: int | None, procedure: Procedure[T]) -> T:
        locks = [] if stream is None else [stream, indexing.lock_of(stream)]
        async with self._holding(locks) as (connection, _):
            result = await _run(connection, procedure)
            await connection.execute("COMMIT", commits=True)
            return result

    async def _poll_outbox(self, max_rows: int, held_back: Collection[str]) -> Rows:
        return await self._outbox.poll(max_rows, held_back)

    async def _append_unlocked(
        self, connection: Connection, appends: Sequence[Append], level: int
    ) -> list[Verdict]:
        if level == 1 and any(append.link for append in appends):
            return await self._append_linked_at_level_1(connection, appends)
        writes = any(append.writes for append in appends)
        if not self._needs_explicit_begin:
            return await self._call_append(connection, appends, level, commits=writes)
        # Through a pooler, a session's default isolation level cannot be overridden.
        await connection.execute(_BEGIN)
        verdicts = await self._call_append(connection, appends, level, commits=False)
        await connection.execute("COMMIT", commits=writes)
        return verdicts

    async def _append_linked_at_level_1(
        self, connection: Connection, appends: Sequence[Append]
    ) -> list[Verdict]:
        """The function knows no links. If it writes part of one, roll back and leave that out."""
        final = [Verdict.ACCEPTED] * len(appends)
        while left := [i for i, verdict in enumerate(final) if verdict is Verdict.ACCEPTED]:
            batch = [appends[index] for index in left]
            await connection.execute(_BEGIN)
            busy: set[int] = set()
            if compared := [each.stream for each in batch if each.link and each.row is None]:
                busy = {stream for (stream,) in await connection.fetch(_SHARE_LOCKS, compared)}
            answers = await self._call_append(connection, batch, 1, commits=False)
            own = [
                Verdict.BUSY if append.link and append.stream in busy else answer
                for append, answer in zip(batch, answers, strict=True)
            ]
            for index, verdict in zip(left, worst_of_links(batch, own), strict=True):
                final[index] = verdict
            written = [
                index
                for index, answer in zip(left, answers, strict=True)
                if answer is Verdict.ACCEPTED and appends[index].writes
            ]
            if all(final[index] is Verdict.ACCEPTED for index in written):
                await connection.execute("COMMIT", commits=bool(written))
                break
            await connection.execute("ROLLBACK")
        return final

    async def _call_append(
        self, connection: Connection, appends: Sequence[Append], level: int, *, commits: bool
    ) -> list[Verdict]:
        sql, values, size = statement_for(appends, level, self._pool)
        skews = [append.skew for append in appends if append.row is not None] or [0]
        ahead = _MAX_AHEAD_MS + max(skews)
        behind = _MAX_BEHIND_MS + size // _BYTES_PER_MILLISECOND - min(skews)
        tolerances = (ahead, behind) if self._clock is None else (None, None)
        asked_at = uptime_ms()
        rows = await connection.fetch(sql, level, *tolerances, *values, size=size, commits=commits)
        *codes, reading = rows[0][0]
        self._database_clock.observe(reading, asked_at)
        return [_VERDICTS[code] for code in codes]

    def _announce(self, appends: Sequence[Append], verdicts: Sequence[Verdict]) -> None:
        self._wakeups.announce(
            append.stream
            for append, verdict in zip(appends, verdicts, strict=True)
            if verdict is Verdict.ACCEPTED and append.row is not None
        )

    @asynccontextmanager
    async def _holding(self, streams: Sequence[int]) -> AsyncIterator[tuple[Connection, int]]:
        connection, level = await self._lock(streams)
        try:
            yield connection, level
            await _roll_back(connection)
        except Exception:
            await _roll_back(connection)
            raise
        finally:
            self._pool.release(connection, self._pool.locking)

    async def _lock(self, streams: Sequence[int]) -> tuple[Connection, int]:
        """Also returns the format level, which no upgrade can change until the transaction ends."""
        retried = False
        while True:
            connection = await self._pool.acquire(self._pool.locking)
            level = self.format_level
            try:
                await connection.execute(f"{self._pool.begin(_BEGIN)}; {_locking(streams, level)}")
                return connection, level
            except BaseException as error:
                self._pool.release(connection, self._pool.locking)
                if isinstance(error, StorageError) and await self._read_level() != level:
                    continue
                if retried or not isinstance(error, ConnectionFailed):
                    raise
                retried = True


class _PostgresTransaction:
    def __init__(self, store: PostgresStore, connection: Connection, level: int) -> None:
        self._store = store
        self._level = level
        self._connection = connection
        self.heads_read: dict[int, bytes] = {}
        """The checksum of the last row read from each stream, until a commit is tried."""

    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        fetched = await self._connection.fetch(_READ_LOG, stream, start, max_bytes)
        rows = [LogRow(*row) for row in fetched]
        if rows:
            self.heads_read[stream] = rows[-1].checksum
        return rows

    async def commit(
        self, appends: Sequence[Append], catalog: Sequence[CatalogChange] = ()
    ) -> Verdict:
        self.heads_read.clear()
        level = self._level
        check_level(level, level_needed(appends), "this write")
        appends = screened(appends, level)
        verdicts = await self._store._call_append(self._connection, appends, level, commits=False)
        for verdict in verdicts:
            if verdict is not Verdict.ACCEPTED:
                return verdict
        for change in catalog:
            if change.guard:
                # This lock comes last and its holder waits for no other, so there is no deadlock.
                await self._connection.execute(_locking([change.guard.lock], level))
            try:
                await _run(self._connection, procedures.change_catalog([change]))
            except errors.NameRace:
                raise common.name_taken(change.row.name) from None
        await self._connection.execute("COMMIT", commits=True)
        self._store._confirmed.after_append(appends, verdicts)
        self._store._announce(appends, verdicts)
        return Verdict.ACCEPTED


def _locking(streams: Sequence[int], level: int) -> str:
    # Everyone locks in one order, so there is no deadlock.
    ordered = ",".join(f"{stream:d}" for stream in sorted(set(streams)))
    return (
        f"SELECT qrt_lock_v1({level:d}, '{{{ordered}}}', "
        f"{common.LOCK_WAIT_SECONDS * 1000:.0f}, {IDLE_HOLDER_SECONDS * 1000:.0f})"
    )


async def _roll_back(connection: Connection) -> None:
    if connection.in_transaction:
        with suppress(QueueError):
            await connection.execute("ROLLBACK")


async def _run(connection: Connection, procedure: Procedure[T]) -> T:
    try:
        query = next(procedure)
        while True:
            if isinstance(query, Insert):
                sql, values = statement_for_insert(query)
            else:
                sql, values = query.render(_DIALECT)
            query = procedure.send(await connection.fetch(sql, *values))
    except StopIteration as finished:
        return cast(T, finished.value)
