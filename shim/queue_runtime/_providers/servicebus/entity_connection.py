"""One of the SDK's senders or receivers. Each has its own connection, and takes one call at a time.

The SDK is not safe to share between tasks, nor to cancel in the middle of a request. So calls take
turns, and a cancelled one ends the connection. A call that must not do that runs in its own task.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.failures import in_doubt, translated, unanswered
from queue_runtime._providers.servicebus.sdk_internals import Internals
from queue_runtime.errors import (
    ConnectionFailed,
    LockLost,
    MessageNotFound,
    MessageTooLarge,
    QueueError,
    QueueFull,
    Throttled,
)

T = TypeVar("T")

_CLOSE_SECONDS = 5
_CANCEL_AGAIN_SECONDS = 0.02
_HARMLESS = (LockLost, MessageNotFound, MessageTooLarge, QueueFull, Throttled)
"""After any other error, a subclass of these included, the SDK closes the connection."""


class EntityConnection:
    has_link = True
    idle_seconds: float = limits.IDLE_SECONDS

    def __init__(self, sdk: Any, path: str, options: ProviderOptions) -> None:
        self.path = path
        self.failure: QueueError | None = None
        self.is_unreachable = False
        """Whether the failure was the network's, and not a refusal."""
        self.is_closing = False
        self.users = 0
        """The calls that are running or waiting for their turn."""
        self.used_at = time.monotonic()
        self.on_change: Callable[[], None] = lambda: None
        """Called when it has no more users, or has failed."""
        self._sdk = sdk
        self._internals = Internals(sdk, has_link=self.has_link)
        self._options = options
        self._turn = asyncio.Lock()
        self._opening: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    @property
    def is_usable(self) -> bool:
        return self.failure is None and not self.is_closing

    @property
    def is_idle(self) -> bool:
        """Whether closing it would cost nobody anything."""
        return not self.users

    def keep_alive(self) -> None:
        """Called every few seconds. Only a receiver stays open for long enough to need it."""

    async def open(self, wait: float = 0) -> None:
        """The caller must call `close` afterwards, even if this fails."""
        opening = self._opening = start(self._open())
        await asyncio.wait([opening], timeout=wait + self._options.connect_timeout)
        self.check()
        if error := opening.exception() if opening.done() else TimeoutError():
            failure = translated(error, self.path)
            raise failure from failure.__cause__
        self.used_at = time.monotonic()

    async def _open(self) -> None:
        await self._sdk.__aenter__()

    def check(self) -> None:
        if not self.is_usable:
            raise translated(self.failure or ConnectionError("the link was closed"), self.path)

    async def call(self, action: Callable[[], Awaitable[T]], *, changes: bool = True) -> T:
        """With `changes`, a lost connection leaves the outcome unknown."""
        self._interrupt()
        self.check()
        self.users += 1
        return await self._in_turn(action, changes, 0)

    def _interrupt(self) -> None:
        """Make a call that is only waiting for messages give up its turn."""

    def _start(
        self,
        action: Callable[[], Awaitable[T]],
        *,
        changes: bool,
        wait: float = 0,
        is_use: bool = True,
    ) -> asyncio.Task[T]:
        self.check()
        self.users += 1
        task = start(self._in_turn(action, changes, wait, is_use))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return task

    async def _in_turn(
        self, action: Callable[[], Awaitable[T]], changes: bool, wait: float, is_use: bool = True
    ) -> T:
        try:
            async with self._turn:
                if self.failure is not None:
                    self.check()
                try:
                    with Interruptible(wait + self._options.operation_timeout) as limit:
                        result = await action()
                        if limit.is_cancelled:  # The SDK has swallowed it; see `stop`.
                            raise asyncio.CancelledError
                        return result
                    raise TimeoutError
                except asyncio.CancelledError:
                    self._note(ConnectionError("a call was cancelled"), changes=False)
                    self.is_unreachable = False
                    raise
                except Exception as error:
                    failure = self._note(error, changes=changes)
                    raise failure from failure.__cause__
        finally:
            self.users -= 1
            if is_use:
                self.used_at = time.monotonic()
            if not self.users or self.failure is not None:
                self.on_change()

    def _note(self, error: Exception, *, changes: bool) -> QueueError:
        """Return our error for the SDK's, and note whether the connection has survived it."""
        ours = translated(error, self.path)
        if type(ours) in _HARMLESS and self._internals.is_attached:
            return ours
        if (reason := self._internals.link_error) not in str(ours):
            ours.args = (f"{ours} The service ended the link: {reason}",)
        self.failure = ConnectionFailed(*ours.args)
        self.failure.__cause__ = ours.__cause__
        self.is_unreachable = isinstance(ours, ConnectionFailed)
        if not changes:
            return ours
        # If the link ends during a settlement, the SDK repeats it, and may find its own work done.
        return unanswered(ours) if type(ours) in (LockLost, Throttled) else in_doubt(ours)

    async def close(self) -> None:
        self.is_closing = True
        self._interrupt()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                if self._calls:
                    await asyncio.wait(self._calls)
                async with self._turn:
                    pass
        self.failure = self.failure or translated(ConnectionError("the link was closed"), self.path)
        for task in filter(None, [self._opening, *self._calls]):
            await stop(task)
        # Each of these writes, and so would wait for ever on a service that has stopped reading.
        for close in (self._sdk.close, self._internals.close_socket):
            await asyncio.wait([closing := start(close())], timeout=_CLOSE_SECONDS)
            await stop(closing)


class Interruptible:
    """A block that ends quietly after some seconds. Like `stop`, it cancels until that works."""

    def __init__(self, seconds: float) -> None:
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._loop = asyncio.get_running_loop()
        self._earlier, self._cancellations = self._task.cancelling(), 0
        self._ends_at = time.monotonic() + seconds
        self._timer = self._loop.call_later(seconds, self._cancel)

    @property
    def is_cancelled(self) -> bool:
        """Whether something else has cancelled the task since the block began."""
        return self._task.cancelling() > self._earlier + self._cancellations

    def end_within(self, seconds: float) -> None:
        if (ends_at := time.monotonic() + seconds) < self._ends_at:
            self._timer.cancel()
            self._ends_at, self._timer = ends_at, self._loop.call_later(seconds, self._cancel)

    def _cancel(self) -> None:
        self._cancellations += self._task.cancel()
        self._timer = self._loop.call_later(_CANCEL_AGAIN_SECONDS, self._cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._timer.cancel()
        if not self._cancellations:
            return False
        is_ours = not self.is_cancelled
        for _each in range(self._cancellations):
            self._task.uncancel()
        return kind is asyncio.CancelledError and is_ours


def start(work: Any) -> asyncio.Task[Any]:
    """A task whose error is not logged if nobody is left to hear it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def stop(task: asyncio.Task[Any]) -> None:
    """The SDK reads with `asyncio.wait_for`, which can swallow a cancellation."""
    while task.cancel():
        await asyncio.wait([task], timeout=_CANCEL_AGAIN_SECONDS)


async def result_of(task: asyncio.Task[T], path: str) -> T:
    await asyncio.wait([task])
    if task.cancelled():
        raise in_doubt(translated(ConnectionError("the link was closed"), path))
    return task.result()
