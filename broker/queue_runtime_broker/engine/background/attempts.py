"""Running background work, whose failures have no caller to go to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from queue_runtime.errors import QueueError, QueueNotFound, TransientError

logger = logging.getLogger("queue_runtime.broker")

Work = Callable[[], Awaitable[object]]

_RETRY_SECONDS = 2


async def attempt(work: Work) -> bool:
    """False if it is worth trying again."""
    try:
        await work()
    except QueueNotFound:
        pass
    except QueueError as error:
        logger.warning("upkeep is put off: %s", error)
        return not isinstance(error, TransientError)
    except Exception:
        logger.exception("upkeep failed unexpectedly")
    return True


async def insist_on(work: Work) -> None:
    while not await attempt(work):
        await asyncio.sleep(_RETRY_SECONDS)


async def every(seconds: float, work: Work) -> None:
    while True:
        await asyncio.sleep(seconds)
        await attempt(work)
