"""A bound on what a front end has in hand, over all its connections."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from queue_runtime.errors import Throttled

SMALL_REPLY_BYTES = 16 * 1024


class Allowance:
    """A count with a ceiling. Taking from it never waits: past the ceiling, callers retry."""

    __slots__ = ("_limit", "_setting", "used")

    def __init__(self, setting: str, limit: int) -> None:
        self._setting = setting
        self._limit = limit
        self.used = 0

    def take(self, amount: int = 1, held: int = 0) -> None:
        """`held` is what the same taker has already."""
        # Something larger than the ceiling may go alone, or retrying could never succeed.
        if self.used + amount > self._limit and self.used > held and amount:
            raise self._refusal()
        self.used += amount

    def check_reply(self, size: int) -> None:
        """For calls that were let in before unread replies had passed the ceiling."""
        if self.used > self._limit and size > SMALL_REPLY_BYTES:
            raise self._refusal()

    def _refusal(self) -> Throttled:
        return Throttled(f"the broker is at its limit of {self._limit:,} ({self._setting})")

    def give(self, amount: int = 1) -> None:
        self.used -= amount

    @contextmanager
    def overdraft(self, amount: int) -> Iterator[None]:
        """Count what is already held, and so can no longer be refused."""
        self.used += amount
        try:
            yield
        finally:
            self.give(amount)

    @contextmanager
    def lease(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes more. All of it is given back at the end."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            self.take(amount, held)
            held += amount

        try:
            yield take
        finally:
            self.give(held)
