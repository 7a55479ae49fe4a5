"""Committing what a handler sent, and waiting for as long as a refusal may pass."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from queue_runtime._client.connection import Connection
from queue_runtime._client.leases import Lease, Leases
from queue_runtime._client.outages import OUTAGE_ERRORS, RECONNECT
from queue_runtime._model.arguments import Request
from queue_runtime._model.steps import SendStep, StateStep, Step
from queue_runtime._worker.stopping import StopRequest
from queue_runtime.errors import QueueDisabled, QueueFull

log = logging.getLogger("queue_runtime.worker")


class Committer:
    def __init__(self, connection: Connection, leases: Leases, stopping: StopRequest) -> None:
        self._connection = connection
        self._leases = leases
        self._stopping = stopping

    async def commit(self, steps: Sequence[Step], lease: Lease) -> bool:
        """Take `Outgoing`'s steps. False if the completion, which is the first, is still to do."""
        capabilities = self._connection.capabilities
        capabilities.require("worker_send")
        provider = await self._connection.provider()
        if capabilities.supports("transactions"):
            lease.settling = True
            await self._persist(partial(provider.transact, steps), lease)
            return True
        for step in steps:
            if isinstance(step, SendStep):
                await self._persist(partial(provider.send, step.queue, step.messages), lease)
            elif isinstance(step, StateStep):
                call = partial(provider.set_session_state, step.source, step.state)
                await self._persist(call, lease)
        return False

    async def _persist(self, call: Callable[[Request], Awaitable[object]], lease: Lease) -> None:
        """Repeat one request while the lock lasts, so that waiting uses up no delivery."""
        failures, queue = 0, lease.source.queue
        with self._connection.requests.borrow() as request:
            while True:
                try:
                    await call(request)
                    return
                except OUTAGE_ERRORS as error:
                    # The lock is renewed while a destination refuses, so only a stop ends that.
                    refused = isinstance(error, QueueFull | QueueDisabled)
                    expired = lease.lost or self._leases.now() >= lease.expires_at
                    if expired or (refused and self._stopping.requested):
                        raise
                    failures += 1
                    log.log(
                        logging.WARNING if failures == 1 else logging.DEBUG,
                        "cannot commit what a handler of %r sent, and keeps trying: %s",
                        queue,
                        error,
                        extra={"event": "commit_waiting", "queue": queue},
                    )
                await asyncio.sleep(RECONNECT.delay(failures))
