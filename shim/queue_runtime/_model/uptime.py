"""Elapsed time, which no change to the wall clock disturbs."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, runtime_checkable

from queue_runtime._model.clock import Clock, SystemClock


@runtime_checkable
class ClockWithUptime(Protocol):
    """An injected clock with its own uptime, so that a test can step `now` in either direction."""

    def uptime(self) -> float: ...

    def boot_id(self) -> str | None: ...


def uptime() -> float:
    """Seconds since some fixed moment. Unlike `time.monotonic`, it counts a suspend."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    elif sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    else:
        return time.monotonic()


def is_system(clock: Clock | None) -> bool:
    return clock is None or type(clock) is SystemClock


def uptime_of(clock: Clock | None) -> Callable[[], float]:
    if isinstance(clock, ClockWithUptime):
        return clock.uptime
    return uptime if clock is None or is_system(clock) else _ForwardOnly(clock).read


def boot_id_of(clock: Clock | None) -> str | None:
    """Processes with the same id read the same uptime. None where that cannot be known."""
    if isinstance(clock, ClockWithUptime):
        return clock.boot_id()
    if not is_system(clock):
        return None
    try:
        # Tools such as libfaketime give one process a false uptime, which it must not share.
        if abs(float(Path("/proc/uptime").read_text().split()[0]) - uptime()) > 1:
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        # A container can have an uptime of its own.
        offsets = Path("/proc/self/timens_offsets")
        return " ".join((boot + (offsets.read_text() if offsets.exists() else "")).split())
    except OSError:
        return None


class _ForwardOnly:
    """Derives an uptime from an injected clock, by counting only its moves forwards."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last = clock.now()
        self._set_back = 0.0

    def read(self) -> float:
        now = self._clock.now()
        self._set_back += max(0, self._last - now)
        self._last = now
        return now + self._set_back
