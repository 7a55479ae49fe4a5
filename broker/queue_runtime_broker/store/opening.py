"""From a URL to a store. Each database's libraries are imported only when it is used."""

import asyncio
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from queue_runtime._model.clock import Clock
from queue_runtime._model.resilience import RetryPolicy
from queue_runtime.errors import InvalidArgument, TransientError
from queue_runtime_broker.store.common import NotReady
from queue_runtime_broker.store.protocol import Store
from queue_runtime_broker.store.urls import database_kind, postgres_address, sqlite_path

if TYPE_CHECKING:
    from queue_runtime_broker.store.sql.versions import Upgrade

log = logging.getLogger("queue_runtime.broker")

_BACKOFF = RetryPolicy(initial_delay=0.1, max_delay=2)


async def open_store(
    url: str, clock: Clock | None = None, *, writing: bool = True, relaxed: bool = False
) -> Store:
    """Connect, and set the database up if it is empty.

    Without `writing`, a PostgreSQL role that may only read will do. With `relaxed`, SQLite does
    not wait for the disk at each commit.
    """
    kind = database_kind(url)
    if kind == "sqlite":
        from queue_runtime_broker.store.sqlite.store import SqliteStore

        return await SqliteStore.open(sqlite_path(url), clock, relaxed=relaxed)
    if kind == "postgresql":
        if relaxed:
            raise InvalidArgument("relaxed durability is only for SQLite, not for PostgreSQL")
        from queue_runtime_broker.store.postgres.store import PostgresStore

        return await PostgresStore.open(postgres_address(url), clock, writing=writing)
    from queue_runtime_broker.store.memory import MemoryStore

    return MemoryStore(clock)


async def open_store_when_ready(
    url: str, clock: Clock | None = None, *, relaxed: bool = False
) -> Store:
    """Wait for a database that is there but not ready, also if it restarts meanwhile.

    If the database has never answered, the address is probably wrong, so that error is raised.
    """
    failures, reported = 0, ""
    while True:
        try:
            return await open_store(url, clock, relaxed=relaxed)
        except TransientError as error:
            if not failures and not isinstance(error, NotReady):
                raise
            failures += 1
            if str(error) != reported:
                reported = str(error)
                log.warning("Waiting for the database: %s", error)
            await asyncio.sleep(_BACKOFF.delay(failures))


async def is_set_up(url: str) -> bool:
    """Whether a SQLite or PostgreSQL database holds anything of ours. It is left as it is."""
    if database_kind(url) == "sqlite":
        from queue_runtime_broker.store.sqlite import setup as sqlite_setup

        return await sqlite_setup.is_set_up(sqlite_path(url))
    from queue_runtime_broker.store.postgres import setup as postgres_setup

    return await postgres_setup.is_set_up(postgres_address(url))


async def upgrade_database(url: str) -> "Upgrade":
    """Bring the schema up to this release's, in one transaction."""
    kind = database_kind(url)
    if kind == "sqlite":
        from queue_runtime_broker.store.sqlite import setup as sqlite_setup

        return await sqlite_setup.prepare(sqlite_path(url), upgrading=True)
    if kind == "postgresql":
        from queue_runtime_broker.store.postgres import setup as postgres_setup

        return await postgres_setup.upgrade(postgres_address(url))
    raise InvalidArgument("memory:// keeps nothing, so it has nothing to upgrade")


async def backup_sqlite(url: str, file: Path | str) -> None:
    """Copy the database as of one instant to a new file, while brokers go on using it."""
    if database_kind(url) != "sqlite":
        raise InvalidArgument("only a sqlite:// database can be copied; on PostgreSQL use pg_dump")
    from queue_runtime_broker.store.sqlite.backup import back_up

    await back_up(sqlite_path(url), Path(file))
