"""Applications that share the broker's database, and send through the outbox in plain SQL."""

import asyncio
import sqlite3
import time
from contextlib import closing

import asyncpg

from queue_runtime_broker.store.urls import sqlite_path
from tests.faults.history import OK, REFUSED
from tests.faults.real.clients import Client


def application_on(url, history, chance):
    kind = SqliteApplication if url.startswith("sqlite") else PostgresApplication
    return kind(url, history, chance)


class _Application(Client):
    """It connects anew for each transaction, and rolls some back."""

    def connect(self, url):
        self.url = url

    def produce(self, queue):
        sends = self.compose(call := self.history.begin(), queue)
        for send in sends:
            send.through_outbox = True
        rows = [(send.queue, send.body, send.message_id, send.session) for send in sends]
        if self.chance.random() < 0.25:
            self.history.finish(call, REFUSED)
            self.transact(rows, "ROLLBACK")
            self.done["rolled back"] += len(rows)
        else:
            self.transact(rows, "COMMIT")
            self.history.finish(call, OK)
            self.done["sent"] += len(rows)

    def close(self):
        pass


class SqliteApplication(_Application):
    def excuses(self, error):
        """The database may be locked by a frozen node, or full."""
        return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname.startswith(
            ("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR")
        )

    def transact(self, rows, ending):
        insert = "INSERT INTO qrt_send (queue, body, message_id, session_id) VALUES (?, ?, ?, ?)"
        with closing(sqlite3.connect(sqlite_path(self.url), 3, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany(insert, rows)
            time.sleep(self.chance.choice((0, 0, 0.02)))
            connection.execute(ending)


class PostgresApplication(_Application):
    def excuses(self, error):
        """The database may be down, full, or in the middle of a restore."""
        return isinstance(
            error,
            OSError
            | asyncpg.InterfaceError
            # asyncpg raises this if the server ends a connection between two statements.
            | asyncpg.InternalClientError
            | asyncpg.PostgresConnectionError
            | asyncpg.OperatorInterventionError
            | asyncpg.InsufficientResourcesError
            | asyncpg.InvalidCatalogNameError,
        )

    def transact(self, rows, ending):
        asyncio.run(self._transact(rows, ending))

    async def _transact(self, rows, ending):
        send = "SELECT qrt_send($1, $2, message_id => $3, session_id => $4)"
        connection = await asyncpg.connect(self.url, timeout=3, command_timeout=10)
        try:
            await connection.execute("BEGIN")
            await connection.executemany(send, rows)
            # Meanwhile the other application commits rows with higher ids.
            await asyncio.sleep(self.chance.choice((0, 0, 0.4)))
            await connection.execute(ending)
        finally:
            connection.terminate()
