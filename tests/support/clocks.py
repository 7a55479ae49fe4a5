"""Clocks that can be set wrong."""

import asyncio
import time

from queue_runtime._model.clock import ManualClock

HOUR = 3600


class SteppingClock(ManualClock):
    """A machine's clock: `advance` is elapsed time, and `step` moves the wall clock alone."""

    def __init__(self):
        super().__init__()
        self._error = 0
        self._boots = 1
        self._booted_at = super().now()

    def now(self):
        return super().now() + self._error

    def uptime(self):
        return super().now() - self._booted_at

    def boot_id(self):
        return f"boot {self._boots}"

    def step(self, seconds):
        self._error += seconds

    def reboot(self):
        self._boots += 1
        self._booted_at = super().now()


class WrongClock:
    """Runs with `clock`, or with this machine's, but is `error` seconds ahead of it."""

    def __init__(self, error, clock=None):
        self.error = error
        self._true_now = time.time if clock is None else clock.now
        self._clock = clock

    def now(self):
        return self._true_now() + self.error

    def uptime(self):
        return self._true_now()

    def boot_id(self):
        return None

    def call_later(self, delay, callback):
        return (self._clock or asyncio.get_running_loop()).call_later(delay, callback)
