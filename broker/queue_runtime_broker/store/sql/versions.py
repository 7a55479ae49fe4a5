"""Whether this release may use a database, and bringing one up to date."""

import threading
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, inspect

import queue_runtime_migrations
from queue_runtime.errors import StorageError
from queue_runtime_broker.store.protocol import FORMAT_LEVEL
from queue_runtime_broker.store.sql import leftovers
from queue_runtime_broker.store.sql.schema import (
    VIEWS,
    blobs,
    ids,
    indexed,
    metadata,
    outbox,
    refused,
    shared,
)
from queue_runtime_migrations import REVISIONS, VERSION_TABLE

OUR_TABLES = frozenset({VERSION_TABLE, *VIEWS, *metadata.tables})
READ_REVISION = f"SELECT * FROM {VERSION_TABLE}"

_TABLES_NOT_YET_IN = {
    "0001": {outbox.name, refused.name, blobs.name, shared.name, ids.name, indexed.name}
}

# Alembic keeps the running migration in module globals.
_alembic_lock = threading.Lock()


class Upgrade(NamedTuple):
    before: str | None
    """None if the database was empty."""
    after: str


def check_revision(tables: Collection[str], revision: object, *, upgrading: bool = False) -> None:
    """Pass an empty database, or a whole one at any revision that this release knows."""
    ours = OUR_TABLES.intersection(tables)
    if revision is None:
        if VERSION_TABLE in ours and "qrt_format" in ours:
            if not upgrading:
                raise _emptied(VERSION_TABLE)
        # SQLite keeps a view whose tables were dropped.
        elif ours := ours - VIEWS:
            raise StorageError(
                f"the database has a table named {min(ours)} but no queue-runtime schema version, "
                "so it is not ours or was only partly restored"
            )
    elif revision not in REVISIONS:
        raise StorageError(
            f"the database's schema ({revision!r}) is newer than this release's "
            f"({REVISIONS[-1]!r}): upgrade queue-runtime"
        )
    elif lost := metadata.tables.keys() - ours - _TABLES_NOT_YET_IN.get(str(revision), set()):
        raise StorageError(f"the database has lost its table {min(lost)}: restore it from a backup")


def _emptied(table: str) -> StorageError:
    return StorageError(
        f"the table {table} is empty, as after a partial restore or a test harness that empties "
        f"every table: have the harness skip {VERSION_TABLE} and qrt_format. If all the qrt_ "
        "tables are empty, `qrt db upgrade` sets them up again; if not, restore a backup"
    )


def checked_level(level: int | None) -> int:
    if not level or level > FORMAT_LEVEL:
        raise wrong_format_level(level)
    return level


def wrong_format_level(level: int | None) -> StorageError:
    if not level:
        return _emptied("qrt_format")
    if level <= FORMAT_LEVEL:
        return StorageError(f"the database's format level changed to {level} during a write")
    return StorageError(
        f"the database is at format level {level} and this release writes at most {FORMAT_LEVEL}: "
        "upgrade queue-runtime"
    )


def migrate(connection: Connection, *, upgrading: bool) -> Upgrade:
    """Run the missing revisions, in a transaction that already holds the lock on the schema."""
    from alembic import command
    from alembic.config import Config

    inspector = inspect(connection)
    tables = [*inspector.get_table_names(), *inspector.get_view_names()]
    before = connection.exec_driver_sql(READ_REVISION).scalar() if VERSION_TABLE in tables else None
    check_revision(tables, before, upgrading=upgrading)
    ours = OUR_TABLES.intersection(tables) - VIEWS
    if not ours or (upgrading and leftovers.were_emptied(connection, ours)):
        leftovers.drop(connection, ours)
        before = None
    elif before is None:
        raise _emptied(VERSION_TABLE)
    elif not upgrading:
        # Another process set it up meanwhile, and may be of an older release.
        return Upgrade(before, before)
    config = Config(attributes={"connection": connection})
    folder = Path(queue_runtime_migrations.__file__).parent
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    with _alembic_lock:
        command.upgrade(config, "head")
    return Upgrade(before, REVISIONS[-1])
