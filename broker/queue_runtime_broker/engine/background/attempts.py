"""Running background work, whose failures have no caller to go to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from queue_runtime.errors import QueueError, QueueNotFound, TransientError

logger = logging.getLogger("queue_runtime.broker")

Work = Callable[[], Awaitable[object]]

_RETRY_SECONDS = 2


async def attempt(work: Work) -> bool:
    """Run the work once and log any failure. Return False if it is worth trying again."""
    try:
        await work()
    except QueueNotFound:
        pass
    except QueueError as error:
        logger.warning("background work is put off: %s", error)
        return not isinstance(error, TransientError)
    except Exception:
        logger.exception("background work failed unexpectedly")
    return True


async def retry_until_done(work: Work) -> None:
    while not await attempt(work):
        await asyncio.sleep(_RETRY_SECONDS)


async def every(seconds: float, work: Work) -> None:
    while True:
        await asyncio.sleep(seconds)
        await attempt(work)
