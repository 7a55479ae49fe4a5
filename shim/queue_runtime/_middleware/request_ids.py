"""The slots that name a call across its retries."""

import asyncio
import secrets
from collections.abc import Callable

from queue_runtime._model.arguments import Request


class Slot:
    """Use as `with pool.borrow() as request:` around one call and all of its retries."""

    __slots__ = ("_free", "_name", "_number")

    def __init__(self, free: list["Slot"], name: str) -> None:
        self._free = free
        self._name = name
        self._number = 0

    def next_request(self) -> Request:
        self._number += 1
        return Request(self._name, self._number)

    def free(self) -> None:
        self._free.append(self)

    __enter__ = next_request

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A cancelled call may still reach the broker, so no later call may use its slot.
        if kind is not asyncio.CancelledError:
            self._free.append(self)


def _random_name() -> str:
    return secrets.token_urlsafe(16)


class RequestPool:
    """Grows to one slot for each concurrent call."""

    def __init__(self, new_name: Callable[[], str] = _random_name) -> None:
        self._new_name = new_name
        self._free: list[Slot] = []

    def borrow(self) -> Slot:
        return self._free.pop() if self._free else Slot(self._free, self._new_name())
