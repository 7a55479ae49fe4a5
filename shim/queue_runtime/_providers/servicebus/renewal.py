"""Keeping a lock for longer than it lasts."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from queue_runtime._model import clock as clocks
from queue_runtime._model.clock import Clock
from queue_runtime.errors import TransientError

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.25, 10


def renewal_interval(clock: Clock, locked_until: datetime | None) -> float:
    """Bounded both ways, as the service's clock and this one may disagree."""
    left = locked_until.timestamp() - clock.now() if locked_until else 0
    return max(_SHORTEST_SECONDS, min(left / 2, _LONGEST_SECONDS))


async def keep_locked(
    clock: Clock,
    until: float,
    locked_until: datetime | None,
    renew: Callable[[], Awaitable[datetime]],
) -> None:
    while (left := until - clock.now()) > 0:
        await clocks.sleep(clock, min(left, renewal_interval(clock, locked_until)))
        if until > clock.now():
            with suppress(TransientError):
                locked_until = await renew()
