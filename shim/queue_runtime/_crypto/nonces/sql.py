"""Used nonces in SQLite or PostgreSQL, shared by every consumer that is given the database."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.schema import CreateIndex, CreateSchema, CreateTable
from sqlalchemy.util import await_only

from queue_runtime._crypto.errors import NonceStoreUnavailable
from queue_runtime._crypto.nonces.store import NonceClaim
from queue_runtime._support.postgres import schemas
from queue_runtime._support.postgres.address import PostgresAddress, postgres_address

_TIMEOUT = 15
_BATCH_ROWS = 1_000
_SWEEP_SECONDS = 60
_SWEEP_ROWS = 5_000
_SCHEMA_LOCK = 0x7172_746E_6F6E_6365

_NONCES = sql.Table(
    "qrt_nonces_v1",
    sql.MetaData(),
    sql.Column("nonce", sql.LargeBinary, primary_key=True),
    sql.Column("holder", sql.LargeBinary, nullable=False),
    sql.Column("turn", sql.BigInteger, nullable=False),
    sql.Column("next_turn", sql.BigInteger, nullable=False),
    sql.Column("claimed_at", sql.Double, nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False),
)
_BY_EXPIRY = sql.Index("qrt_nonces_v1_expiry", _NONCES.c.expires_at)


class _ClaimBatch:
    """The claims of one transaction."""

    def __init__(self, commit: Callable[["_ClaimBatch"], Coroutine[Any, Any, set[bytes]]]) -> None:
        self.rows: dict[bytes, dict[str, Any]] = {}
        self.now = 0.0
        self.granted = asyncio.create_task(commit(self))
        # Retrieve the exception here, because every caller may have been cancelled.
        self.granted.add_done_callback(lambda task: task.cancelled() or task.exception())

    def has_room_for(self, nonces: set[bytes]) -> bool:
        return len(self.rows) < _BATCH_ROWS and self.rows.keys().isdisjoint(nonces)


class SqlNonceStore:
    def __init__(self, url: str) -> None:
        self._on_postgres = not url.startswith("sqlite:///")
        self._address = (
            postgres_address(url, unknown_are_settings=True) if self._on_postgres else None
        )
        self._engine = _postgres_engine(self._address) if self._address else _sqlite_engine(url)
        self._schema = self._address.schema if self._address else None
        self._upsert = _upsert(self._on_postgres)
        self._sweep_at = -math.inf
        self._committing = asyncio.Lock()
        self._next_batch: _ClaimBatch | None = None
        self._commits: set[asyncio.Task[set[bytes]]] = set()

    async def check(self, now: float) -> None:
        async with self._transaction() as connection:
            # Looking first lets a role without the right to create tables use an existing one.
            schema = self._schema
            if await connection.run_sync(lambda c: sql.inspect(c).has_table(_NONCES.name, schema)):
                return
            if self._on_postgres:
                await connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            if schema and not await connection.run_sync(
                lambda c: sql.inspect(c).has_schema(schema)
            ):
                await connection.execute(CreateSchema(schema, if_not_exists=True))
            await connection.execute(CreateTable(_NONCES, if_not_exists=True))
            await connection.execute(CreateIndex(_BY_EXPIRY, if_not_exists=True))

    async def claim(self, claims: Sequence[NonceClaim], now: float) -> set[bytes]:
        """Claims that arrive while a transaction is running are committed together in the next."""
        nonces = {claim.nonce for claim in claims}
        batch = self._next_batch
        if batch is None or not batch.has_room_for(nonces):
            batch = self._next_batch = _ClaimBatch(self._commit)
            self._commits.add(batch.granted)
            batch.granted.add_done_callback(self._commits.discard)
        batch.rows.update((c.nonce, c._asdict() | {"claimed_at": now}) for c in claims)
        batch.now = now
        return nonces & await asyncio.shield(batch.granted)

    async def _commit(self, batch: "_ClaimBatch") -> set[bytes]:
        async with self._committing:
            if self._next_batch is batch:
                self._next_batch = None
            if batch.now >= self._sweep_at:
                await self._sweep(batch.now)
            # Every consumer locks rows in the same order, so none deadlocks.
            rows = [batch.rows[nonce] for nonce in sorted(batch.rows)]
            async with self._transaction() as connection:
                return set(await connection.scalars(self._upsert, rows))

    async def forget(self, claims: Sequence[NonceClaim]) -> None:
        if self._commits:  # A cancelled caller's claim may still be on its way.
            await asyncio.wait(self._commits)
        granted = sql.tuple_(_NONCES.c.nonce, _NONCES.c.holder, _NONCES.c.turn)
        mine = [(claim.nonce, claim.holder, claim.turn) for claim in claims]
        async with self._transaction() as connection:
            await connection.execute(_NONCES.delete().where(granted.in_(mine)))

    async def close(self) -> None:
        await asyncio.gather(*self._commits, return_exceptions=True)
        await self._engine.dispose()

    async def _sweep(self, now: float) -> None:
        expired = (
            sql.select(_NONCES.c.nonce)
            .where(_NONCES.c.expires_at <= now)
            .limit(_SWEEP_ROWS)
            .with_for_update(skip_locked=True)
        )
        async with self._transaction() as connection:
            swept = await connection.execute(_NONCES.delete().where(_NONCES.c.nonce.in_(expired)))
        if swept.rowcount < _SWEEP_ROWS:
            self._sweep_at = now + _SWEEP_SECONDS

    async def _use_schema(self, connection: AsyncConnection, address: PostgresAddress) -> None:
        """Name the schema in each statement, as a pooler keeps no search path."""
        if self._schema is None:
            survey = await connection.exec_driver_sql(schemas.SURVEY.format(table=_NONCES.name))
            self._schema = address.choose_schema(survey, "the nonces")
        await connection.execution_options(schema_translate_map={None: self._schema})

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[AsyncConnection]:
        try:
            async with asyncio.timeout(_TIMEOUT), self._engine.begin() as connection:
                if self._address and (self._address.schema or self._address.search_path):
                    await self._use_schema(connection, self._address)
                yield connection
        except Exception as error:  # The drivers' connection errors share no base class.
            cause = getattr(error, "orig", None) or error
            # A complaint about the URL could quote its password.
            detail = "its URL is malformed" if isinstance(cause, ValueError) else str(cause)
            raise NonceStoreUnavailable(
                f"cannot use the nonce database: {detail or type(cause).__name__}"
            ) from None


def _upsert(on_postgres: bool) -> sql.Executable:
    """Build the upsert that applies `NonceClaim`'s rule and returns the granted nonces."""
    insert = (postgresql.insert if on_postgres else sqlite.insert)(_NONCES)
    last, new = _NONCES.c, insert.excluded
    return insert.on_conflict_do_update(
        index_elements=[last.nonce],
        set_={column.name: new[column.name] for column in last if not column.primary_key},
        where=(last.expires_at <= new.claimed_at)
        | ((last.holder == new.holder) & (last.next_turn <= new.turn)),
    ).returning(last.nonce)


def _sqlite_engine(url: str) -> AsyncEngine:
    file = sql.URL.create("sqlite+aiosqlite", database=url.removeprefix("sqlite:///"))
    return create_async_engine(file, pool_size=1, max_overflow=0, connect_args={"timeout": 10})


def _postgres_engine(address: PostgresAddress) -> AsyncEngine:
    import asyncpg

    # Unnamed statements leave nothing behind on a pooler's connections.
    unnamed = {"prepared_statement_cache_size": 0, "prepared_statement_name_func": str}
    pooled = address.pooled

    async def open_driver() -> Any:
        nonlocal pooled
        driver = await asyncpg.connect(
            **address.arguments, server_settings=address.settings, statement_cache_size=0
        )
        try:
            # A pooler makes up the process id that it gives to its clients.
            direct = f"SELECT WHERE pg_backend_pid() = {driver.get_server_pid():d}"
            pooled = pooled or await driver.execute(direct) != "SELECT 1"
        except BaseException:
            driver.terminate()
            raise
        return driver

    def connect() -> Any:
        driver = await_only(open_driver())
        return engine.dialect.loaded_dbapi.connect(
            async_creator_fn=lambda: asyncio.sleep(0, driver), **(unnamed if pooled else {})
        )

    engine: AsyncEngine = create_async_engine(
        "postgresql+asyncpg://",
        creator=connect,
        isolation_level="READ COMMITTED",
        pool_size=4,
        max_overflow=0,
    )
    return engine
