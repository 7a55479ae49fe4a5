"""What a handler is given, and what it can raise."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from queue_runtime._client import blocking
from queue_runtime._client.client import Client
from queue_runtime._client.leases import Lease
from queue_runtime._client.loop_thread import is_running
from queue_runtime._client.receivers import Session, state_bytes
from queue_runtime._client.transaction import BUFFERED, Destination
from queue_runtime._model import validation
from queue_runtime._model.failures import storable
from queue_runtime._model.messages import Message
from queue_runtime._model.validation import Duration
from queue_runtime._worker.outgoing import Outgoing
from queue_runtime.errors import InvalidArgument


class Reject(Exception):
    """Raise this in a handler to dead-letter its message at once."""

    __module__ = "queue_runtime"  # Tracebacks show the public name.

    def __init__(self, reason: str, description: str | None = None) -> None:
        super().__init__(reason, description)
        self.reason = storable(reason) or "Rejected"
        self.description = None if description is None else storable(description)

    def __str__(self) -> str:
        return self.reason if self.description is None else f"{self.reason}: {self.description}"


class Retry(Exception):
    """Raise this in a handler to have its message again after `delay`. It uses up a delivery."""

    __module__ = "queue_runtime"

    def __init__(self, delay: Duration, reason: str | None = None) -> None:
        super().__init__(delay, reason)
        self.delay = validation.seconds("delay", delay)
        self.reason = None if reason is None else storable(reason)

    def __str__(self) -> str:
        return self.reason or f"again in {self.delay:g} s"


class LockLostEvent:
    """True once the lock is lost or given up, so that another receiver may get the message."""

    def __init__(self, lease: Lease, loop: asyncio.AbstractEventLoop) -> None:
        self._lease = lease
        self._loop = loop
        self._given_up = False

    def __bool__(self) -> bool:
        return self.is_set()

    def __repr__(self) -> str:
        return f"<lock_lost {self.is_set()}>"

    def is_set(self) -> bool:
        return self._lease.lost or self._given_up

    def _set(self) -> None:
        self._given_up = True
        self._lease.notify()

    def wait(self, timeout: Duration | None = None) -> Any:
        """Wait for the loss and return True, or False after `timeout`. Async handlers await it."""
        seconds = None if timeout is None else validation.seconds("timeout", timeout)
        return self._awaited(seconds) if is_running(self._loop) else self._blocking(seconds)

    async def _awaited(self, timeout: float | None) -> bool:
        lost = asyncio.Event()
        self._lease.watchers.append(lost.set)
        try:
            with suppress(TimeoutError):
                return self.is_set() or await asyncio.wait_for(lost.wait(), timeout)
            return self.is_set()
        finally:
            self._lease.watchers.remove(lost.set)

    def _blocking(self, timeout: float | None) -> bool:
        lost = threading.Event()
        self._lease.watchers.append(lost.set)
        try:
            return self.is_set() or lost.wait(timeout)
        finally:
            self._lease.watchers.remove(lost.set)


class Context:
    """A handler's second argument. An async handler awaits its methods, except `send`."""

    def __init__(self, lease: Lease, session: Session | None, outgoing: Outgoing) -> None:
        self._outgoing = outgoing
        self._loop = asyncio.get_running_loop()
        self._session = session
        self.lock_lost = LockLostEvent(lease, self._loop)

    @property
    def session_id(self) -> str | None:
        return None if self._session is None else self._session.session_id

    @property
    def client(self) -> Any:
        """The worker's client: a `Client` in an async handler, a `sync.Client` in a plain one."""
        client = Client(self._outgoing.connection)
        return client if is_running(self._loop) else blocking.Client(client)

    def send(self, queue: Destination, message: Message | bytes | str) -> object:
        """Send a message with this one's completion, so only if the handler returns."""
        self._outgoing.send(queue, message)
        return BUFFERED

    def get_state(self) -> Any:
        """The session's state as this handler last set it: bytes, or None."""
        session, pending = self._held_session(), self._outgoing.state
        return self._run(session.get_state()) if pending is None else self._done(pending.state)

    def set_state(self, state: bytes | str | None, *, with_completion: bool = False) -> Any:
        """Write the session's state now, or else with the completion, as `send` does."""
        session = self._held_session()
        if validation.flag("with_completion", with_completion):
            self._outgoing.connection.capabilities.require("session_state")
            self._outgoing.set_state(state_bytes(state))
            return self._done(None)
        self._outgoing.state = None
        return self._run(session.set_state(state))

    def _done(self, result: object) -> Any:
        if not is_running(self._loop):
            return result
        future = self._loop.create_future()
        future.set_result(result)
        return future

    def _held_session(self) -> Session:
        if self._session is None:
            raise InvalidArgument("only a queue with sessions=True has session state")
        return self._session

    def _run(self, call: Coroutine[Any, Any, Any]) -> Any:
        if is_running(self._loop):
            return call
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()
