"""What is left of our schema after a test harness has emptied or dropped every table."""

from collections.abc import Collection

from sqlalchemy import Connection, text

from queue_runtime_broker.store.sql.schema import VIEWS, format_level
from queue_runtime_migrations import VERSION_TABLE

_VERSION_TABLES = {VERSION_TABLE, format_level.name}
_LIST_FUNCTIONS = text("""
    SELECT CAST(CAST(function.oid AS regprocedure) AS text)
    FROM pg_proc AS function JOIN pg_namespace AS space ON space.oid = pronamespace
    WHERE proname ~ '^qrt_(send|.*_v[0-9]+)$' AND nspname = current_schema()
""")


def were_emptied(connection: Connection, tables: Collection[str]) -> bool:
    """Whether a version row is gone, and no other table has a row to lose."""
    filled = {
        name
        for name in tables
        if connection.exec_driver_sql(f"SELECT 1 FROM {name} LIMIT 1").first()
    }
    return filled < _VERSION_TABLES <= set(tables)


def drop(connection: Connection, tables: Collection[str]) -> None:
    """Drop these tables, and the views and functions that would stop a new set-up."""
    for view in VIEWS:
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {view}")
    if connection.dialect.name == "postgresql":
        for signature in connection.execute(_LIST_FUNCTIONS).scalars().all():
            connection.exec_driver_sql(f"DROP FUNCTION {signature}")
    for name in tables:
        connection.exec_driver_sql(f"DROP TABLE {name}")
