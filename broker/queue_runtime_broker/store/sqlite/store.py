"""The store on SQLite: one writer thread, and a second connection for reading.

SQLite has one writer at a time, so the lock of any stream is the lock of all of them.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Self, cast

import aiosqlite

from queue_runtime._model.clock import Clock
from queue_runtime.errors import Throttled
from queue_runtime_broker.store import common, verdicts
from queue_runtime_broker.store.outbox import share_of
from queue_runtime_broker.store.protocol import (
    Append,
    CatalogChange,
    Head,
    LogRow,
    Space,
    Transaction,
    Verdict,
)
from queue_runtime_broker.store.sql import procedures
from queue_runtime_broker.store.sql.base import SqlStore
from queue_runtime_broker.store.sql.queries import BoundQuery, Procedure, Rows, T
from queue_runtime_broker.store.sqlite import setup, space, statements
from queue_runtime_broker.store.sqlite.handle import ForkSafeConnection
from queue_runtime_broker.store.sqlite.writer import Writer

_READER_POLL_SECONDS = 0.05


class SqliteStore(SqlStore):
    has_own_clock = False
    concurrent_appends = 1
    append_seconds = 0.0
    announces_outbox = True

    def __init__(self, writer: Writer, reader: aiosqlite.Connection, clock: Clock | None) -> None:
        self._writer = writer
        self._reader = reader
        self._clock = clock
        self._write_lock = asyncio.Lock()
        self._waiting_to_write = 0
        self._process = os.getpid()
        self._closed = False

    @classmethod
    async def open(cls, path: Path, clock: Clock | None = None, *, relaxed: bool = False) -> Self:
        await setup.prepare(path)
        writer = Writer(path, relaxed=relaxed)
        try:
            handle = cast(Connection, ForkSafeConnection(path))
            # Made on the writer's thread, aiosqlite's own thread is a daemon too.
            reader = await writer.run(lambda: aiosqlite.Connection(lambda: handle, 64))
            await writer.run(writer.poll_for_changes)
            store = cls(writer, await reader, clock)
        except BaseException:
            writer.close()
            raise
        try:
            await store._read_level()
        except BaseException:
            await store.close()
            raise
        return store

    async def close(self) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        stopped = self._writer.close()
        await self._reader.close()
        await stopped

    async def ping(self) -> None:
        self._open_writer().check_file()
        await self._fetch("SELECT level FROM qrt_format")

    async def space(self) -> Space:
        writer = self._open_writer()
        ((used,),) = await self._fetch(space.BYTES_IN_USE)
        return space.measure(writer.handle.path, used)

    async def scrub(self) -> None:
        """`secure_delete` is not enough: when SQLite moves a row between pages, it can leave a copy
        in the unused part of a page that stays in use. Only a rewrite removes those."""
        writer = self._open_writer()
        ((used,),) = await self._fetch(space.BYTES_IN_USE)
        space.check_room_to_rewrite(writer.handle.path, used)
        await self._run_alone(writer.rewrite_file)
        now = asyncio.get_running_loop().time
        deadline = now() + common.LOCK_WAIT_SECONDS
        while not await self._run_alone(writer.empty_log):
            if now() > deadline:
                raise Throttled("a long read, such as a backup, keeps the write-ahead log in use")
            await asyncio.sleep(_READER_POLL_SECONDS)

    async def _run_alone(self, job: Callable[[], T]) -> T:
        await self._acquire_write_lock()
        try:
            return await self._open_writer().run(job)
        finally:
            self._write_lock.release()

    def now(self) -> int:
        return common.milliseconds(self._clock)

    def watch(self, changed: common.Watcher) -> None:
        self._writer.watchers.append(changed)

    def join_nodes(self, is_own: Callable[[int], bool]) -> None:
        """Telling the others of a commit costs nothing here."""

    async def append(self, appends: Sequence[Append]) -> list[Verdict]:
        if not appends:
            return []
        if not any(append.writes for append in appends):
            streams = statements.as_json([append.stream for append in appends])
            heads = await self._fetch(statements.HEADS, streams)
            self.format_level, own = statements.compare_heads(heads, appends)
            return verdicts.worst_of_links(appends, own)

        def write(connection: Connection) -> list[Verdict]:
            level, final = statements.check_appends(connection, appends)
            self.format_level = level
            checked = zip(appends, final, strict=True)
            statements.insert(connection, [a for a, v in checked if v is Verdict.ACCEPTED], level)
            return final

        return await self._transact(write)

    @asynccontextmanager
    async def locked(self, streams: Sequence[int]) -> AsyncIterator[Transaction]:
        await self._acquire_write_lock()
        try:
            await self._open_writer().run(self._writer.lock.acquire)
            yield _SqliteTransaction(self)
        finally:
            self._writer.run_detached(self._writer.lock.release)
            self._write_lock.release()

    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        rows = await self._fetch(statements.READ_LOG, stream, start, max_bytes)
        return [LogRow(*row) for row in rows]

    async def heads(self, streams: Sequence[int]) -> dict[int, Head]:
        rows = await self._fetch(statements.HEADS, statements.as_json(streams))
        return statements.heads_from(rows)

    async def _read(self, query: BoundQuery) -> Rows:
        sql, values = statements.render(query)
        return await self._fetch(sql, *values)

    async def _write(self, stream: int | None, procedure: Procedure[T]) -> T:
        def write(connection: Connection) -> T:
            self.format_level = statements.read_level(connection)
            return statements.run(connection, procedure)

        return await self._transact(write)

    async def _poll_outbox(self, max_rows: int, held_back: Collection[str]) -> Rows:
        waiting = await self._fetch(statements.WAITING_QUEUES)
        queues = [queue for (queue,) in waiting if queue not in held_back]
        if not queues:
            return []
        share = share_of(max_rows, len(queues))
        return await self._fetch(statements.FIRST_WAITING, statements.as_json(queues), share)

    async def _fetch(self, sql: str, *values: Any) -> Rows:
        common.check_usable(self._closed, self._process)
        return cast(Rows, await self._reader.execute_fetchall(sql, values))

    async def _transact(self, work: Callable[[Connection], T]) -> T:
        await self._acquire_write_lock()
        try:
            return await self._open_writer().write(work)
        finally:
            self._write_lock.release()

    async def _acquire_write_lock(self) -> None:
        common.check_usable(self._closed, self._process)
        if not (self._write_lock.locked() or self._waiting_to_write):
            # This returns at once, so a commit need not pay for a timer.
            await self._write_lock.acquire()
            return
        self._waiting_to_write += 1
        try:
            await common.acquire_in_time(self._write_lock)
        finally:
            self._waiting_to_write -= 1

    def _open_writer(self) -> Writer:
        common.check_usable(self._closed, self._process)
        return self._writer


class _SqliteTransaction:
    """Holds the lock file only. SQLite's own transaction begins and ends within `commit`."""

    def __init__(self, store: SqliteStore) -> None:
        self._store = store

    async def read_log(self, stream: int, start: int, max_bytes: int) -> list[LogRow]:
        # On the writer's connection, so that no long read keeps the lock held.
        writer = self._store._open_writer()
        values = stream, start, max_bytes
        rows = await writer.run(lambda: writer.handle.execute(statements.READ_LOG, values))
        return [LogRow(*row) for row in rows]

    async def commit(
        self, appends: Sequence[Append], catalog: Sequence[CatalogChange] = ()
    ) -> Verdict:
        def write(connection: Connection) -> Verdict:
            level, final = statements.check_appends(connection, appends)
            self._store.format_level = level
            verdicts.check_level(level, verdicts.level_needed(appends), "this write")
            if Verdict.CONFLICT in final:
                return Verdict.CONFLICT
            if catalog:
                statements.run(connection, procedures.change_catalog(catalog))
            statements.insert(connection, appends, level)
            return Verdict.ACCEPTED

        return await self._store._open_writer().write(write)
