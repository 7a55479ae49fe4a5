"""Checking a PostgreSQL database, and giving it our schema."""

import asyncio
import logging

from sqlalchemy import Connection, NullPool, func, inspect, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateSchema

from queue_runtime._support.postgres import schemas
from queue_runtime.errors import StorageError
from queue_runtime_broker.store.postgres import errors
from queue_runtime_broker.store.postgres.pool import Pool
from queue_runtime_broker.store.sql import versions
from queue_runtime_broker.store.urls import PostgresAddress
from queue_runtime_migrations import VERSION_TABLE

log = logging.getLogger("queue_runtime.broker")

_SETUP_SECONDS = 120

# An advisory lock on two integers cannot collide with a stream's. The first is "qrt" in ASCII.
_LOCK_SCHEMA = """
    SELECT set_config('lock_timeout', '60s', true),
           set_config('idle_in_transaction_session_timeout', '45s', true),
           set_config('synchronous_commit', 'on', true),
           pg_advisory_xact_lock(7434868, 1)
"""
_LIST_TABLES = (
    "SELECT relname FROM pg_class WHERE relname = ANY($1::name[]) AND pg_table_is_visible(oid)"
)
_SURVEY = schemas.SURVEY.format(table=VERSION_TABLE)


async def prepare(pool: Pool, *, upgrading: bool = False) -> versions.Upgrade:
    tables = await _find_tables(pool)
    rows = await pool.read(versions.READ_REVISION) if VERSION_TABLE in tables else []
    revision = rows[0][0] if rows else None
    if revision is not None:
        # An upgrade may have committed since the tables were listed.
        tables = await _find_tables(pool)
    versions.check_revision(tables, revision, upgrading=upgrading)
    if not upgrading and revision is not None:
        done = versions.Upgrade(revision, revision)
    else:
        if revision is None and pool.schema is not None:
            await _warn_of_other_schemas(pool)
        # Alembic blocks, so it gets a thread and an event loop of its own.
        done = await asyncio.to_thread(lambda: asyncio.run(_migrate(pool, upgrading)))
    ((level,),) = await pool.read("SELECT max(level) FROM qrt_format")
    versions.checked_level(level)
    return done


async def check_writable(pool: Pool) -> None:
    ((allowed,),) = await pool.read("SELECT has_table_privilege('qrt_log', 'INSERT')")
    if not allowed:
        raise StorageError(
            f"{pool.address.label} is read-only for this role, which may not insert into qrt_log"
        )


async def is_set_up(address: PostgresAddress) -> bool:
    pool = Pool(address)
    try:
        return bool(await _find_tables(pool))
    finally:
        pool.close()


async def upgrade(address: PostgresAddress) -> versions.Upgrade:
    pool = Pool(address)
    try:
        return await prepare(pool, upgrading=True)
    finally:
        pool.close()


async def _find_tables(pool: Pool) -> list[str]:
    """Choose the schema, and list our tables in it."""
    if pool.schema is None and pool.address.search_path:
        pool.use_schema(pool.address.choose_schema(await pool.read(_SURVEY), "the queues"))
    return [name for (name,) in await pool.read(_LIST_TABLES, list(versions.OUR_TABLES))]


async def _warn_of_other_schemas(pool: Pool) -> None:
    """Warn if another schema has queues, in case the URL was meant to reach those."""
    for name, _, _, holds in await pool.read(_SURVEY):
        if holds and name != pool.schema:
            log.warning(
                "setting up the schema %r with no queues; those in %r are not used from this URL",
                pool.schema,
                name,
            )
            return


def _enter_schema(connection: Connection, schema: str) -> None:
    # IF NOT EXISTS alone would need the right to create schemas even when this one is there.
    if not inspect(connection).has_schema(schema):
        connection.execute(CreateSchema(schema, if_not_exists=True))
    connection.execute(select(func.set_config("search_path", schemas.quoted(schema), True)))


async def _migrate(pool: Pool, upgrading: bool) -> versions.Upgrade:
    from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

    driver = await pool.open_driver()
    if not upgrading:
        asyncio.get_running_loop().call_later(_SETUP_SECONDS, driver.terminate)
    engine: AsyncEngine = create_async_engine(
        "postgresql+asyncpg://",
        creator=lambda: engine.dialect.loaded_dbapi.connect(
            async_creator_fn=lambda: asyncio.sleep(0, driver),
            # Unnamed statements leave nothing behind on a pooler's connections.
            prepared_statement_cache_size=0,
            prepared_statement_name_func=str,
        ),
        poolclass=NullPool,
        isolation_level="READ COMMITTED",
    )
    try:
        async with engine.begin() as connection:
            await connection.exec_driver_sql(_LOCK_SCHEMA)
            if pool.schema is not None:
                await connection.run_sync(_enter_schema, pool.schema)
            return await connection.run_sync(versions.migrate, upgrading=upgrading)
    except (DBAPIError, *errors.FAILURES) as error:
        cause: BaseException = error
        while not isinstance(cause, errors.FAILURES) and cause.__cause__:
            cause = cause.__cause__
        raise errors.translated(cause, pool.address.label) from error
    finally:
        driver.terminate()
