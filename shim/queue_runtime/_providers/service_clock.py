"""A cloud service's clock, by which it judges schedules and stamps messages."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime

from queue_runtime._model.clock import Clock, SystemClock, Timer
from queue_runtime._model.uptime import uptime_of

log = logging.getLogger("queue_runtime")

_DATE_RESOLUTION_SECONDS = 1
_TOLERANCE_SECONDS = 1
_SLOWEST_USEFUL_REPLY_SECONDS = 30


class ServiceClock:
    """A `Clock` that learns from the `Date` of the service's HTTP replies, on any thread.

    A date is only good to a second, so the local clock is used for as long as it agrees.
    """

    def __init__(self, local: Clock | None) -> None:
        self.local = local or SystemClock()
        self.uptime = uptime_of(local)
        self._bounds: tuple[float, float] | None = None
        """The least and the most that the service's time can be ahead of uptime."""
        self._warned = False

    def now(self) -> float:
        return self.local.now() + self._lead()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return self.local.call_later(delay, callback)

    def to_local(self, time: datetime) -> datetime:
        """What the local clock will show at that time of the service's."""
        return time - timedelta(seconds=self._lead())

    def _lead(self) -> float:
        if (bounds := self._bounds) is None:
            return 0
        own = self.local.now() - self.uptime()
        if bounds[0] - _TOLERANCE_SECONDS <= own <= bounds[1] + _TOLERANCE_SECONDS:
            return 0
        # The latest time that it can be, so that a delay is never cut short.
        return bounds[1] - own

    def observe(self, date: str | None, asked_at: float) -> None:
        """`date` is from the reply to a request that was made at the uptime `asked_at`."""
        try:
            stated = parsedate_to_datetime(date or "").timestamp()
        except ValueError:
            return
        answered_at = self.uptime()
        if answered_at - asked_at > _SLOWEST_USEFUL_REPLY_SECONDS:
            return
        least, most = stated - answered_at, stated + _DATE_RESOLUTION_SECONDS - asked_at
        if (known := self._bounds) and known[0] <= most and least <= known[1]:
            least, most = max(least, known[0]), min(most, known[1])
        self._bounds = least, most
        if (lead := self._lead()) and not self._warned:
            self._warned = True
            log.warning(
                "this machine's clock is %.0f s %s the service's; delays go by the service's",
                abs(lead),
                "behind" if lead > 0 else "ahead of",
                extra={"event": "clock_differs"},
            )
