"""Clocks. Tests inject one that they can move.

A clock governs what is stored: locks, TTLs, schedules and windows. How long a call waits
(`wait=`, timeouts) is always the event loop's time.
"""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

from queue_runtime._model import validation


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the Unix epoch."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        """Run `callback` on the running event loop once `delay` seconds have passed."""


class SystemClock:
    def now(self) -> float:
        return time.time()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later(delay, callback)


class _ManualTimer:
    def __init__(self, due: float, callback: Callable[[], None], pending: set["_ManualTimer"]):
        self.due = due
        self.loop = asyncio.get_running_loop()
        self._callback: Callable[[], None] | None = callback
        self._pending = pending

    def fire(self) -> None:
        callback = self._callback
        self.cancel()
        if callback is not None:
            callback()

    def cancel(self) -> None:
        self._callback = None
        self._pending.discard(self)


class ManualClock:
    """A clock that stands still until `advance` is called, from any thread."""

    def __init__(self, start: float | None = None) -> None:
        self._now = float(int(time.time())) if start is None else start
        self._pending: set[_ManualTimer] = set()

    def now(self) -> float:
        return self._now

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        timer = _ManualTimer(self._now + delay, callback, self._pending)
        self._pending.add(timer)
        self._fire_if_due(timer)
        return timer

    def advance(self, duration: float | timedelta) -> None:
        self._now += validation.seconds("duration", duration)
        for timer in sorted(self._pending.copy(), key=lambda timer: timer.due):
            self._fire_if_due(timer)

    def _fire_if_due(self, timer: _ManualTimer) -> None:
        # The allowance absorbs float rounding; stored times are whole milliseconds.
        if timer.due <= self._now + 1e-4 and not timer.loop.is_closed():
            timer.loop.call_soon_threadsafe(timer.fire)


async def sleep(clock: Clock, delay: float) -> None:
    """Wait until `clock` has moved on by `delay` seconds."""
    passed = asyncio.Event()
    timer = clock.call_later(delay, passed.set)
    try:
        await passed.wait()
    finally:
        timer.cancel()
