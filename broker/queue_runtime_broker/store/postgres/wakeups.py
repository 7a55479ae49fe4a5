"""Notifying other processes of this one's commits, and listening for theirs.

NOTIFY holds a cluster-wide lock through its commit, so it is sent apart from the write, for many
commits at once. Listeners send heartbeats, and a writer that hears none notifies less often.
Nothing here is needed for correctness: a lost notice only delays a receiver.

A notice is `<sender> <payload>`. The payload is stream ids, `*` for any stream, `hello` from a new
listener, or `here`, which is both the heartbeat and the answer to `hello`.

Nodes pass each other calls, so they have little use for each other's notices, whose number would
grow with the square of theirs. A node is quick only with a commit to another node's queue, or while
some listener is not a node.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from queue_runtime.errors import QueueError
from queue_runtime_broker.store import common
from queue_runtime_broker.store.postgres import errors
from queue_runtime_broker.store.postgres.clock import READ_CLOCK, DatabaseClock, uptime_ms
from queue_runtime_broker.store.postgres.pool import ANSWER_SECONDS, Connection, Pool

_CHANNEL = "qrt_commits"
_NOTIFY = f"{READ_CLOCK}, pg_notify('{_CHANNEL}', $1)"
_MAX_STREAMS_PER_NOTICE = 300
_NODE_PREFIX = "node-"

_PAUSE_SECONDS_WITH_PEERS = 0.005
_PAUSE_SECONDS_ALONE = 0.25
_HEARTBEAT_SECONDS = 10.0
_RECONNECT_SECONDS = 0.5
_POOLED_POLL_SECONDS = 0.1
_FINAL_NOTICE_SECONDS = 1.0


class Wakeups:
    def __init__(self, pool: Pool, clock: DatabaseClock) -> None:
        self._pool = pool
        self._clock = clock
        self._name = secrets.token_hex(8)
        self._watchers: list[common.Watcher] = []
        self._unannounced: set[int] = set()
        self._sending: set[int] = set()
        self._has_unannounced = asyncio.Event()
        self._listening = False
        self._heartbeat_due = asyncio.Event()
        self._peers_until = 0.0
        self._is_own: Callable[[int], bool] | None = None
        self._urgent = asyncio.Event()
        self._tasks = [asyncio.create_task(self._announce_forever())]

    def watch(self, changed: common.Watcher) -> None:
        if not self._watchers:
            watching = self._poll_forever if self._pool.pooled else self._listen_forever
            self._tasks.append(asyncio.create_task(watching()))
        self._watchers.append(changed)

    def join_nodes(self, is_own: Callable[[int], bool]) -> None:
        self._name, self._is_own = _NODE_PREFIX + self._name, is_own

    def announce(self, streams: Iterable[int]) -> None:
        if self._is_own is not None:
            streams = list(streams)
            if not all(map(self._is_own, streams)):
                self._urgent.set()
        self._unannounced.update(streams)
        if self._unannounced:
            self._has_unannounced.set()

    async def close(self) -> None:
        self._unannounced |= self._sending
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        # A program that sends one message and exits must still wake the receivers.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_NOTICE_SECONDS):
                await self._send_notice()

    async def _announce_forever(self) -> None:
        while True:
            await self._has_unannounced.wait()
            self._has_unannounced.clear()
            self._urgent.clear()
            await self._send_notice()
            await asyncio.sleep(_PAUSE_SECONDS_WITH_PEERS)
            if self._listening and time.monotonic() > self._peers_until:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PAUSE_SECONDS_ALONE - _PAUSE_SECONDS_WITH_PEERS):
                        await self._urgent.wait()

    async def _send_notice(self) -> None:
        self._sending, self._unannounced = self._unannounced, set()
        if self._sending:
            few = len(self._sending) <= _MAX_STREAMS_PER_NOTICE
            payload = " ".join(map(str, self._sending)) if few else "*"
            with suppress(QueueError):
                await self._pool.read(_NOTIFY, f"{self._name} {payload}")
        self._sending = set()

    async def _poll_forever(self) -> None:
        """LISTEN does not work through a pooler that shares connections between transactions."""
        while True:
            await asyncio.sleep(_POOLED_POLL_SECONDS)
            self._wake(None)

    async def _listen_forever(self) -> None:
        while True:
            with suppress(QueueError, *errors.FAILURES):
                connection = await self._pool.connect()
                try:
                    await self._listen(connection)
                finally:
                    self._listening = False
                    connection.drop()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _listen(self, connection: Connection) -> None:
        async with asyncio.timeout(ANSWER_SECONDS):
            await connection.driver.add_listener(_CHANNEL, self._on_notice)
        connection.driver.add_termination_listener(lambda _: self._heartbeat_due.set())
        self._listening = True
        self._wake(None)
        word = "hello"
        while True:
            self._heartbeat_due.clear()
            asked_at = uptime_ms()
            ((reading, _),) = await connection.fetch(_NOTIFY, f"{self._name} {word}")
            self._clock.observe(reading, asked_at)
            word = "here"
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await self._heartbeat_due.wait()

    def _on_notice(self, _connection: object, _process: int, _channel: str, notice: object) -> None:
        sender, _, payload = str(notice).partition(" ")
        if sender == self._name:
            return
        if self._is_own is None or not sender.startswith(_NODE_PREFIX):
            self._peers_until = time.monotonic() + 3 * _HEARTBEAT_SECONDS
        if payload == "hello":
            self._heartbeat_due.set()
        elif payload != "here":
            for word in payload.split():
                self._wake(int(word) if word.isdecimal() else None)

    def _wake(self, stream: int | None) -> None:
        for changed in self._watchers:
            asyncio.get_running_loop().call_soon(changed, stream)
