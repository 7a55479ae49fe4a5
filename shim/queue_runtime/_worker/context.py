"""What a handler is given, and what it can raise."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from queue_runtime._client.receivers import Session
from queue_runtime._model import validation
from queue_runtime._model.limits import MAX_REASON_LENGTH
from queue_runtime._model.validation import Duration
from queue_runtime._worker.leases import Lease
from queue_runtime.errors import InvalidArgument


class Reject(Exception):
    """Raise this in a handler to dead-letter its message at once."""

    __module__ = "queue_runtime"  # Tracebacks show the public name.

    def __init__(self, reason: str, description: str | None = None) -> None:
        super().__init__(reason, description)
        self.reason = _storable(reason) or "Rejected"
        self.description = None if description is None else _storable(description)

    def __str__(self) -> str:
        return self.reason if self.description is None else f"{self.reason}: {self.description}"


def _storable(value: object) -> str:
    # A description often quotes the bad message, and must not stop it being dead-lettered.
    text = str(value).encode(errors="backslashreplace").decode()
    return text.replace("\0", "\\x00")[:MAX_REASON_LENGTH]


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


class LockLostEvent:
    """True once the worker has lost the lock, so that another receiver may get the message."""

    def __init__(self, lease: Lease, loop: asyncio.AbstractEventLoop) -> None:
        self._lease = lease
        self._loop = loop

    def __bool__(self) -> bool:
        return self._lease.lost

    def __repr__(self) -> str:
        return f"<lock_lost {self._lease.lost}>"

    def is_set(self) -> bool:
        return self._lease.lost

    def wait(self, timeout: Duration | None = None) -> Any:
        """Wait for the loss and return True, or False after `timeout`. Async handlers await it."""
        seconds = None if timeout is None else validation.seconds("timeout", timeout)
        return self._awaited(seconds) if _is_running(self._loop) else self._blocking(seconds)

    async def _awaited(self, timeout: float | None) -> bool:
        lost = asyncio.Event()
        self._lease.watchers.append(lost.set)
        try:
            with suppress(TimeoutError):
                return self._lease.lost or await asyncio.wait_for(lost.wait(), timeout)
            return self._lease.lost
        finally:
            self._lease.watchers.remove(lost.set)

    def _blocking(self, timeout: float | None) -> bool:
        lost = threading.Event()
        self._lease.watchers.append(lost.set)
        try:
            return self._lease.lost or lost.wait(timeout)
        finally:
            self._lease.watchers.remove(lost.set)


class Context:
    """A handler's second argument. An async handler awaits its methods; a plain one calls them."""

    def __init__(self, lease: Lease, session: Session | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._session = session
        self.lock_lost = LockLostEvent(lease, self._loop)

    @property
    def session_id(self) -> str | None:
        return None if self._session is None else self._session.session_id

    def get_state(self) -> Any:
        """The session's state: bytes, or None."""
        return self._run(self._held_session().get_state())

    def set_state(self, state: bytes | str | None) -> Any:
        """Write the session's state now. It stays written if the handler then fails."""
        return self._run(self._held_session().set_state(state))

    def _held_session(self) -> Session:
        if self._session is None:
            raise InvalidArgument("only a queue with sessions=True has session state")
        return self._session

    def _run(self, call: Coroutine[Any, Any, Any]) -> Any:
        if _is_running(self._loop):
            return call
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()
