"""Repeating the receives of a worker or a stream through outages and past damaged messages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from queue_runtime._model.resilience import RetryPolicy
from queue_runtime.errors import DataDamaged, QueueDisabled, TransientError

log = logging.getLogger("queue_runtime.worker")

T = TypeVar("T")

OUTAGE_ERRORS = (TransientError, QueueDisabled)
"""A worker waits these out. An administrator who turns a queue off will turn it on again."""

RECONNECT = RetryPolicy(initial_delay=0.1, max_delay=2)
_SAME_DAMAGE_LIMIT = 3


async def retry_past_damage(queue: str, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a receive that met a damaged body, which the broker then dead-letters.

    The error names the message, so its text differs each time. If the same text recurs, the queue
    itself is damaged, and the error is raised.
    """
    last, repeats = "", 0
    while True:
        try:
            return await call()
        except DataDamaged as error:
            last, repeats = str(error), repeats + 1 if str(error) == last else 1
            if repeats == _SAME_DAMAGE_LIMIT:
                raise
            if repeats == 1:
                about = {"event": "damage_met", "queue": queue}
                log.error("a receive from %r met damage: %s", queue, error, extra=about)
            else:
                await asyncio.sleep(RECONNECT.delay(repeats))


async def retry_through_outages(queue: str, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call` for as long as it fails with one of `OUTAGE_ERRORS`."""
    failures = 0
    while True:
        try:
            result = await retry_past_damage(queue, call)
        except OUTAGE_ERRORS as error:
            failures += 1
            level = logging.WARNING if failures == 1 else logging.DEBUG
            about = {"event": "worker_waiting", "queue": queue}
            log.log(
                level, "cannot receive from %r, and keeps trying: %s", queue, error, extra=about
            )
            await asyncio.sleep(RECONNECT.delay(failures))
        else:
            if failures:
                about = {"event": "worker_resumed", "queue": queue}
                log.info("receiving from %r again", queue, extra=about)
            return result
