"""Two `qrt serve` processes on one database, and the faults that can be done to them."""

import asyncio
import os
import signal
import tempfile
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import queue_runtime as qr
from tests.faults.real.disk import SmallDisk
from tests.faults.real.traffic import read_log
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import PostgresServer
from tests.support.proxy import Proxy
from tests.support.server import ServerProcess

DATABASES = ("sqlite", "postgresql", "pgbouncer")

_CONFIG = """
[history]
max_bytes = 200_000
[cache]
max_bytes = {cache}
[queues.overflow]
"""


class Rig:
    """Clients reach each node through `doors`. Each fault returns once it has been mended."""

    def __init__(self, database, history, chance, *, mount=True):
        self._database = database
        self._history = history
        self._chance = chance
        self._disk = SmallDisk(mount=mount)
        self.faults = [self.kill_node, self.freeze_node, self.cut_clients]

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qrt-")))
            stack.enter_context(self._disk)
            if self._database == "sqlite":
                self.url = url = f"sqlite:///{self._disk.folder}/queues.db"
            else:
                url = await self._start_postgres(stack)
            if self._database == "sqlite" or self._disk.mounted:
                self.faults.append(self.fill_disk)
            self.nodes, self.doors = [], []
            for index, cache in enumerate((0, 2**20)):
                config = _CONFIG.format(cache=cache)
                node = ServerProcess(self._folder / str(index), database=url, config=config)
                self.nodes.append(await asyncio.to_thread(node.start))
                stack.callback(node.kill)
                self.doors.append(await stack.enter_async_context(Proxy(node.port)))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _start_postgres(self, stack):
        self._postgres = server = stack.enter_context(PostgresServer())
        server.sql(f"CREATE TABLESPACE small LOCATION '{self._disk.folder}'")
        server.sql("CREATE DATABASE queues TABLESPACE small")
        self.url = url = server.url("queues")
        if self._database == "pgbouncer":
            url = stack.enter_context(pgbouncer(server))(url)
        self._line = await stack.enter_async_context(Proxy(urlsplit(url).port))
        self.faults += [self.crash_postgres, self.cut_database, self.restore]
        return self._line.route(url)

    async def _a_while(self):
        await asyncio.sleep(self._chance.uniform(0.1, 0.8))

    async def kill_node(self):
        node = self._chance.choice(self.nodes)
        node.kill()
        read_log(node, self._history)
        await asyncio.to_thread(node.start)

    async def freeze_node(self):
        """At times for longer than a lock lasts, and than PostgreSQL lets a transaction idle."""
        with _frozen(self._chance.choice(self.nodes).process):
            await asyncio.sleep(self._chance.choices((0.5, 5, 11), (16, 3, 1))[0])

    async def cut_clients(self):
        await self._cut(self._chance.choice(self.doors))

    async def cut_database(self):
        await self._cut(self._line)

    async def _cut(self, proxy):
        # Replies are held back first, so that work is done which nobody hears of.
        proxy.hold_replies()
        await self._a_while()
        await proxy.cut()
        proxy.pass_replies()
        proxy.requests.clear()

    async def crash_postgres(self):
        await asyncio.to_thread(self._postgres.crash)
        await asyncio.to_thread(self._postgres.start)

    async def restore(self):
        """Swap the database for an earlier dump of itself, while the nodes run on."""
        server, dump = self._postgres, str(self._folder / "dump")
        self._history.rewinds.append(rewind := self._history.begin())
        await asyncio.to_thread(server.run, "pg_dump", "-Fc", "-f", dump, self.url)
        await asyncio.to_thread(server.sql, "CREATE DATABASE restored TABLESPACE small")
        await asyncio.to_thread(server.run, "pg_restore", "-d", server.url("restored"), dump)
        self._line.refusing = True
        await self._line.cut()
        await asyncio.to_thread(server.sql, "DROP DATABASE queues WITH (FORCE)")
        await asyncio.to_thread(server.sql, "ALTER DATABASE restored RENAME TO queues")
        self._history.finish(rewind)
        self._line.refusing = False

    async def fill_disk(self):
        async with qr.connect(self.nodes[0].url, retry=False, circuit_breaker=False) as client:
            overflow = client.queue("overflow")
            with self._disk.full([node.process.pid for node in self.nodes]):
                await self._use_up_free_pages(overflow)
                await self._a_while()
        async with qr.connect(self.nodes[0].url) as client:
            await client.queue("overflow").purge()

    async def _use_up_free_pages(self, queue):
        try:
            for _ in range(4_000):
                await queue.send(qr.Message(os.urandom(500_000)))
            self._history.surprises.append("the disk never filled")
        except qr.TransientError:
            pass
        except qr.PermanentError as error:
            self._history.surprises.append(f"a full disk gave {error!r}")


@contextmanager
def _frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
