"""The timer that wakes a queue at its next deadline."""

from collections.abc import Callable

from queue_runtime._model.clock import Clock, Timer

# The event loop's timers stand still while a machine sleeps, so a long wait is made in steps.
_LONGEST_WAIT_SECONDS = 60


class DeadlineTimer:
    """True while it is set. It outlives the replica, so that an evicted queue still expires."""

    __slots__ = ("_timer", "deadline")

    def __init__(self) -> None:
        self.deadline: int | None = None
        self._timer: Timer | None = None

    def __bool__(self) -> bool:
        return self._timer is not None

    def fires_by(self, deadline: int) -> bool:
        return self.deadline is not None and self.deadline <= deadline

    def set(self, deadline: int, now: int, clock: Clock, callback: Callable[[int], None]) -> None:
        """Call `callback(deadline)` at the deadline or earlier. Times are in milliseconds."""

        def fire() -> None:
            self._timer = self.deadline = None
            callback(deadline)

        self.cancel()
        self.deadline = deadline
        delay = min(max(deadline - now, 0) / 1000, _LONGEST_WAIT_SECONDS)
        self._timer = clock.call_later(delay, fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.deadline = None
