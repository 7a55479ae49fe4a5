"""The completions that `complete(wait=False)` accepted, until the provider has confirmed them."""

import asyncio
import contextvars
import logging
from contextlib import suppress
from dataclasses import dataclass, field

from queue_runtime._client.settling import COMPLETE, LINGER_SECONDS, Settle, Unsettled, settle_each
from queue_runtime._model.arguments import Source
from queue_runtime._model.clock import Clock
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import ConnectionFailed, InvalidArgument, LockLost, QueueError

log = logging.getLogger("queue_runtime.client")

MAX_UNCONFIRMED = MAX_BATCH_MESSAGES
"""For each client. So what waits for one source always fits in one batch."""
_LONGEST_OUTAGE_SECONDS = 300


@dataclass(slots=True)
class Failures:
    """The failed completions that no caller has been told of."""

    count: int = 0
    first: QueueError | None = None

    def add(self, count: int, error: QueueError) -> None:
        if not self.count:
            self.first = error
        self.count += count

    def __str__(self) -> str:
        return (
            f"complete(wait=False) failed for {self.count:,} of its messages, "
            f"which may be delivered again: {self.first}"
        )


@dataclass(slots=True)
class _Pending:
    """One source's completions. They go in order, one batch at a time."""

    source: Source
    session_failures: Failures | None
    messages: list[ReceivedMessage] = field(default_factory=list)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once somebody waits for them."""
    task: asyncio.Task[None] = field(init=False)


def _key(source: Source) -> tuple[str, bool, str | None]:
    return source.queue, source.dead_letters, source.session.token if source.session else None


class Unawaited:
    def __init__(self, settle: Settle, clock: Clock) -> None:
        self.count = 0
        self.closed = False
        self._settle = settle
        self._clock = clock
        self._failures = Failures()
        self._pending: dict[tuple[str, bool, str | None], _Pending] = {}
        self._room = asyncio.Event()
        self._exiting = 0

    async def add(
        self, source: Source, message: ReceivedMessage, session_failures: Failures | None
    ) -> None:
        """Waits only while there are too many. A session also keeps its own count of failures."""
        while self.count >= MAX_UNCONFIRMED:
            self._hurry()
            self._room.clear()
            await self._room.wait()
        if self.closed:
            raise InvalidArgument("the client is closed")
        if (pending := self._pending.get(_key(source))) is None:
            pending = self._pending[_key(source)] = _Pending(source, session_failures)
            # A batch belongs to no one caller, so it must not join this one's trace.
            pending.task = asyncio.create_task(self._run(pending), context=contextvars.Context())
            pending.task.add_done_callback(lambda _: self._interrupted(pending))
        pending.messages.append(message)
        self.count += 1

    async def flush(self, source: Source) -> None:
        if (pending := self._pending.get(_key(source))) is not None:
            pending.wanted.set()
            await asyncio.wait([pending.task])

    async def flush_before_exit(self) -> None:
        """Wait for all of them, but not for an outage to end."""
        self._hurry()
        if tasks := [pending.task for pending in self._pending.values()]:
            self._exiting += 1
            try:
                await asyncio.wait(tasks)
            finally:
                self._exiting -= 1

    def raise_failures(self) -> None:
        failures, self._failures = self._failures, Failures()
        if failures.count:
            # Not the cause's own class: if that is transient, it would invite another `close`.
            kind = LockLost if isinstance(failures.first, LockLost) else QueueError
            raise kind(str(failures)) from failures.first

    def reported(self, count: int) -> None:
        """A session has raised that many failures, so closing the client need not."""
        self._failures.count = max(0, self._failures.count - count)

    def _hurry(self) -> None:
        for pending in self._pending.values():
            pending.wanted.set()

    async def _run(self, pending: _Pending) -> None:
        while pending.messages:
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await pending.wanted.wait()
            batch = pending.messages.copy()
            unsettled = await self._complete(pending.source, batch)
            if unsettled and pending.source.session is not None:
                # If later messages went, the failed one would be delivered again after them.
                unsettled += [(later, unsettled[0][1]) for later in pending.messages[len(batch) :]]
                batch = pending.messages.copy()
            self._finish(pending, len(batch), unsettled)
        del self._pending[_key(pending.source)]

    async def _complete(self, source: Source, batch: list[ReceivedMessage]) -> Unsettled:
        locked_until = (source.session or batch[-1]).locked_until
        left = locked_until.timestamp() - self._clock.now() if locked_until else 0
        now = asyncio.get_running_loop().time
        deadline = now() + min(left, _LONGEST_OUTAGE_SECONDS)

        def keep_trying() -> bool:
            return not self._exiting and now() < deadline

        return await settle_each(self._settle, source, batch, COMPLETE, keep_trying)

    def _interrupted(self, pending: _Pending) -> None:
        if not pending.messages:
            return
        del self._pending[_key(pending.source)]
        cause = "the event loop ended first; close the client before that"
        if not pending.task.cancelled():
            cause = repr(pending.task.exception())
        unsettled: Unsettled = [(message, ConnectionFailed(cause)) for message in pending.messages]
        self._finish(pending, len(unsettled), unsettled)

    def _finish(self, pending: _Pending, count: int, unsettled: Unsettled) -> None:
        del pending.messages[:count]
        self.count -= count
        self._room.set()
        for message, error in unsettled:
            self._failures.add(1, error)
            if pending.session_failures is not None:
                pending.session_failures.add(1, error)
            log.error(
                "could not complete message %r, so it may be delivered again: %s",
                message.message_id,
                error,
                extra={
                    "event": "completion_failed",
                    "queue": pending.source.queue,
                    "message_id": message.message_id,
                    "session_id": message.session_id,
                },
            )
