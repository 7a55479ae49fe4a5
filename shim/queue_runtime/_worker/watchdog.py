"""Renewing locks while an async handler blocks the worker's event loop.

A thread watches the loop. When the loop has stopped turning and a renewal is due, the thread
opens a connection of its own and renews through that.
"""

import asyncio
import logging
import threading
from contextlib import suppress
from dataclasses import replace

from queue_runtime._client.connection import BROKER_SCHEMES, Connection
from queue_runtime._middleware.resilience import RetryPolicy
from queue_runtime._worker.leases import Lease, Leases
from queue_runtime.errors import QueueError

log = logging.getLogger("queue_runtime.worker")

_LOOKS_PER_LOCK = 8
_LONGEST_PAUSE_SECONDS = 1


class Standby:
    def __init__(self, connection: Connection, leases: Leases) -> None:
        self._options = replace(connection.options, retry=RetryPolicy(max_attempts=1))
        self._leases = leases
        self._watched = asyncio.get_running_loop()
        self._turned = True
        self._warned = False
        self._finished = threading.Event()
        # A cloud lock, or one in memory, can be renewed only by the client that took it.
        self._can_renew = (
            connection.options.scheme in BROKER_SCHEMES and connection.options.scheme != "memory"
        )

    def start(self) -> None:
        if self._options.provider.clock is None:
            threading.Thread(target=self._watch, name="queue-runtime-standby", daemon=True).start()

    def stop(self) -> None:
        self._finished.set()

    def _watch(self) -> None:
        pause = min(_LONGEST_PAUSE_SECONDS, (self._leases.lock_duration or 2) / _LOOKS_PER_LOCK)
        while not self._finished.wait(pause):
            if self._turned:
                self._turned = False
                with suppress(RuntimeError):  # The loop is closed.
                    self._watched.call_soon_threadsafe(setattr, self, "_turned", True)
            elif self._due():
                self._warn()
                if self._can_renew:
                    asyncio.run(self._stand_in(pause))

    def _due(self) -> list[Lease]:
        now = self._leases.now()
        return [lease for lease in self._leases.held.copy() if lease.renew_at <= now]

    async def _stand_in(self, pause: float) -> None:
        connection = Connection(self._options, None)
        try:
            while not self._turned and not self._finished.is_set():
                await asyncio.gather(*(self._renew(connection, lease) for lease in self._due()))
                await asyncio.sleep(pause)
        finally:
            with suppress(QueueError):
                await connection.close()

    async def _renew(self, connection: Connection, lease: Lease) -> None:
        # The worker's own renewal reports a failure once its loop turns again.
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
