"""Sending inside the application's own SQL transaction, on a database that it shares with a broker.

The message is sent if the transaction commits, and never if it rolls back. These functions only
add a row through the caller's connection; any broker on that database then takes it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from queue_runtime._client.loop_thread import wait_for
from queue_runtime._outbox import drivers
from queue_runtime._outbox.failures import translated_errors
from queue_runtime._outbox.outgoing import Outgoing

if TYPE_CHECKING:
    from queue_runtime._crypto.config import CryptoConfig
    from queue_runtime._model.messages import Message

__all__ = ["include_name", "send", "send_async"]


def send(
    connection: object,
    queue: str,
    message: Message | str | bytes,
    *,
    schema: str | None = None,
    prefix: str | None = None,
    crypto: CryptoConfig | Literal[False] | None = None,
) -> str:
    """Send `message` when the transaction of `connection` commits, and return its message id.

    `connection` is a SQLAlchemy connection or session, or a connection of psycopg, psycopg2,
    sqlite3 or Django. `schema`, `prefix` and `crypto` default to what `connect()` would take from
    the environment.
    """
    driver = drivers.driver_for(connection, is_async=False)
    outgoing = Outgoing(queue, message, schema, prefix, crypto)
    if outgoing.crypto is not None:
        wait_for(outgoing.encrypt())
    with translated_errors(outgoing):
        driver.execute(connection, outgoing)
    return outgoing.message_id


async def send_async(
    connection: object,
    queue: str,
    message: Message | str | bytes,
    *,
    schema: str | None = None,
    prefix: str | None = None,
    crypto: CryptoConfig | Literal[False] | None = None,
) -> str:
    """Like `send`, for asyncpg, aiosqlite, and the async classes of SQLAlchemy and psycopg."""
    driver = drivers.driver_for(connection, is_async=True)
    outgoing = Outgoing(queue, message, schema, prefix, crypto)
    await outgoing.encrypt()
    with translated_errors(outgoing):
        await driver.execute(connection, outgoing)
    return outgoing.message_id


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Alembic's `include_name` hook. It keeps autogenerate from dropping the broker's tables."""
    return not (type_ == "table" and name is not None and name.startswith("qrt_"))
