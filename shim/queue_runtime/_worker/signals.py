"""Turning SIGTERM into a clean stop, without taking it from a program that handles it."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_stops: list[Callable[[bool], None]] = []


def _stop_all(*_: object) -> None:
    signal.signal(signal.SIGTERM, _stop_all_now)
    for stop in _stops.copy():
        stop(False)


def _stop_all_now(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for stop in _stops.copy():
        stop(True)


def _restore_default() -> None:
    _stops.clear()
    if signal.getsignal(signal.SIGTERM) in (_stop_all, _stop_all_now):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def stop_on_sigterm(stop: Callable[[bool], None]) -> Iterator[None]:
    """The first SIGTERM calls `stop(False)`, the second `stop(True)`, and the third kills."""
    is_free = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _stop_all)
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    _stops.append(stop)
    signal.signal(signal.SIGTERM, _stop_all)
    try:
        yield
    finally:
        if stop in _stops:
            _stops.remove(stop)
        if not _stops:
            _restore_default()


# A process that a handler forks must still be able to be terminated.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_default)
