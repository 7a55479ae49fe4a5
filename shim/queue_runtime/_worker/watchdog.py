"""Renewing locks while an async handler blocks the worker's event loop.

A thread watches the loop. When the loop is blocked and a renewal is due, the thread
opens a connection of its own and renews through that.
"""

import asyncio
import logging
import threading
from contextlib import suppress
from dataclasses import replace

from queue_runtime._client.connection import BROKER_SCHEMES, Connection
from queue_runtime._client.leases import Lease, Leases
from queue_runtime._model.resilience import RetryPolicy
from queue_runtime.errors import QueueError

log = logging.getLogger("queue_runtime.worker")

_CHECKS_PER_LOCK = 8
_LONGEST_PAUSE_SECONDS = 1


class Watchdog:
    def __init__(self, connection: Connection, leases: Leases) -> None:
        self._options = replace(connection.options, retry=RetryPolicy(max_attempts=1))
        self._leases = leases
        self._worker_loop = asyncio.get_running_loop()
        self._loop_responded = True
        self._warned = False
        self._finished = threading.Event()
        # A cloud lock, or one in memory, can be renewed only by the client that took it.
        self._can_renew = (
            connection.options.scheme in BROKER_SCHEMES and connection.options.scheme != "memory"
        )

    def start(self) -> None:
        if self._options.provider.clock is None:
            threading.Thread(target=self._watch, name="queue-runtime-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._finished.set()

    def _watch(self) -> None:
        pause = min(_LONGEST_PAUSE_SECONDS, (self._leases.lock_duration or 2) / _CHECKS_PER_LOCK)
        while not self._finished.wait(pause):
            if self._loop_responded:
                self._loop_responded = False
                with suppress(RuntimeError):  # The loop is closed.
                    self._worker_loop.call_soon_threadsafe(setattr, self, "_loop_responded", True)
            elif self._due():
                self._warn()
                if self._can_renew:
                    asyncio.run(self._renew_while_blocked(pause))

    def _due(self) -> list[Lease]:
        now = self._leases.now()
        return [lease for lease in self._leases.held.copy() if lease.renew_at <= now]

    async def _renew_while_blocked(self, pause: float) -> None:
        connection = Connection(self._options, None)
        try:
            while not self._loop_responded and not self._finished.is_set():
                await asyncio.gather(*(self._renew(connection, lease) for lease in self._due()))
                await asyncio.sleep(pause)
        finally:
            with suppress(QueueError):
                await connection.close()

    async def _renew(self, connection: Connection, lease: Lease) -> None:
        # The worker's own renewal reports a failure once its loop runs again.
        with suppress(QueueError):
            self._leases.extend(lease, await lease.renew_with(await connection.provider()))

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "the event loop is blocked, %s; write a handler that blocks as a plain function",
                "so a second connection renews the locks" if self._can_renew else "so locks expire",
                extra={"event": "loop_blocked"},
            )
