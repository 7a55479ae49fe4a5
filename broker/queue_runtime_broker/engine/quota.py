"""The bound on work in progress, used by the engine and by every front end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from queue_runtime.errors import Throttled

SMALL_REPLY_BYTES = 16 * 1024


class Quota:
    """A count of calls or bytes, with a limit. Nothing waits for a quota: at the limit its owner
    refuses the call with `Throttled`, or stops reading from the client while it is `full`.

    `refusal` is the text of that error, and may mention `{used}`.
    """

    __slots__ = ("_refusal", "limit", "used")

    def __init__(self, limit: int, refusal: str = "the broker is overloaded") -> None:
        self.limit = limit
        self.used = 0
        self._refusal = refusal

    @classmethod
    def for_setting(cls, setting: str, limit: int) -> "Quota":
        """A quota whose error names the configuration key that sets it."""
        return cls(limit, f"the broker is at its limit of {limit:,} ({setting})")

    @property
    def full(self) -> bool:
        return self.used >= self.limit

    def refusal(self) -> Throttled:
        return Throttled(self._refusal.format(used=self.used))

    def check(self, amount: int = 1, held: int = 0) -> None:
        """Raise unless `amount` fits. `held` is what the same request has taken already."""
        # A request larger than the limit is admitted when alone, or no retry could succeed.
        if self.used + amount > self.limit and self.used > held and amount:
            raise self.refusal()

    def check_reply(self, size: int) -> None:
        """Refuse a large reply if the limit has been passed since its call was admitted."""
        if self.used > self.limit and size > SMALL_REPLY_BYTES:
            raise self.refusal()

    def take(self, amount: int = 1, held: int = 0) -> None:
        if self.used + amount > self.limit:
            self.check(amount, held)
        self.used += amount

    def add(self, amount: int) -> None:
        """Count something that has been checked already, or that can no longer be refused."""
        self.used += amount

    def give(self, amount: int = 1) -> None:
        """Give back what `take` or `add` counted."""
        self.used -= amount

    @contextmanager
    def overdraft(self, amount: int) -> Iterator[None]:
        """Count `amount` until the block ends, even if that passes the limit."""
        self.add(amount)
        try:
            yield
        finally:
            self.give(amount)

    def lease(self) -> "Lease":
        return Lease(self)


class Lease:
    """Entering gives a function that takes more of a quota. All of it is given back at the end."""

    __slots__ = ("_held", "_quota")

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._held = 0

    def __enter__(self) -> Callable[[int], None]:
        return self._take

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._quota.give(self._held)

    def _take(self, amount: int) -> None:
        self._quota.take(amount, self._held)
        self._held += amount
