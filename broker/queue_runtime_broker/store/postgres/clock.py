"""An estimate of the database's clock that needs no query."""

import time

from queue_runtime._model.uptime import uptime

READ_CLOCK = "SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint"


def uptime_ms() -> int:
    """Milliseconds that no change to this machine's clock disturbs."""
    return int(uptime() * 1000)


class DatabaseClock:
    def __init__(self) -> None:
        self._offset = time.time_ns() // 1_000_000 - uptime_ms()

    def now(self) -> int:
        return uptime_ms() + self._offset

    def observe(self, reading: int, asked_at: int) -> None:
        """The reading was made between `asked_at` and now. Move only as far as that requires."""
        self._offset = min(max(self._offset, reading - uptime_ms()), reading - asked_at)
