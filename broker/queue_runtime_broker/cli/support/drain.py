"""Moves messages from a queue to standard output, for `qrt receive`.

Each round receives a batch, writes it, and only then completes it, so no message is lost. The
batch size doubles while rounds are quick and small. If sessions hold few messages, a round takes
several sessions at once.
"""

import asyncio
import os
import stat
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from queue_runtime import Queue, ReceivedMessage, Receiver, Session
from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MIB
from queue_runtime.errors import QueueError
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import in_daemon_thread, uninterrupted

T = TypeVar("T")
Held = Sequence[tuple[Receiver, list[ReceivedMessage]]]

FIRST_ROUND_MESSAGES = 100
ROUND_BYTES = 16 * MIB
ROUND_SECONDS = 1
MAX_SESSIONS = 128
SESSION_POLL_SECONDS = 2
# A cloud provider may keep offering a session that has no message available yet.
MAX_EMPTY_ROUNDS = 5


class Drain:
    def __init__(
        self,
        render: Callable[[Sequence[ReceivedMessage]], bytes],
        advance: Callable[[int], None],
        *,
        count: int | None,
        wait: float,
        follow: bool,
    ) -> None:
        self.done = 0
        self._render = render
        self._advance = advance
        self._count = count
        self._wait = wait
        self._follow = follow
        self._round_size = FIRST_ROUND_MESSAGES

    @property
    def _wanted(self) -> int:
        if self._count is None:
            return self._round_size
        return min(self._round_size, self._count - self.done)

    async def messages(self, receiver: Receiver) -> None:
        while self._wanted:
            if batch := await receiver.receive(self._wanted, self._wait):
                await self._print_and_complete([(receiver, batch)])
            elif not self._follow:
                return

    async def one_session(self, queue: Queue, session_id: str) -> None:
        if session := await queue.accept_session(session_id):
            renewing = asyncio.create_task(_renew_locks([(session, [])]))
            try:
                await self.messages(session)
            finally:
                renewing.cancel()
                await _close([session])

    async def sessions(self, queue: Queue) -> None:
        session_count, empty_rounds = 1, 0
        while self._wanted:
            held: list[Session] = []
            try:
                await self._accept(queue, min(session_count, self._wanted), held)
                taken = await self._drain_round(held) if held else 0
            finally:
                await _close(held)
            empty_rounds = 0 if taken else empty_rounds + 1
            if not self._follow and (not held or empty_rounds == MAX_EMPTY_ROUNDS):
                return
            # Aim for as many sessions as would fill a round.
            filling = self._round_size * len(held) // max(1, taken)
            session_count = max(1, min(filling, 2 * len(held), MAX_SESSIONS))

    async def _accept(self, queue: Queue, limit: int, held: list[Session]) -> None:
        async def accept(wait: float) -> None:
            if session := await queue.accept_session(wait=wait):
                held.append(session)

        await accept(self._wait)
        if held:
            await _gather_all(accept(0) for _ in range(limit - 1))

    async def _drain_round(self, sessions: list[Session]) -> int:
        share = self._wanted // len(sessions)
        wait = min(self._wait, SESSION_POLL_SECONDS)
        batches = await _gather_all(session.receive(share, wait) for session in sessions)
        if any(batches):
            await self._print_and_complete(list(zip(sessions, batches, strict=True)))
        return sum(map(len, batches))

    async def _print_and_complete(self, held: Held) -> None:
        messages = [message for _, batch in held for message in batch]
        data = self._render(messages)
        started = time.monotonic()
        await uninterrupted(self._write_then_complete(data, held))
        self._resize(len(messages), len(data), time.monotonic() - started)

    async def _write_then_complete(self, data: bytes, held: Held) -> None:
        renewing = asyncio.create_task(_renew_locks(held))
        try:
            await in_daemon_thread(_write_durably, data)
        except OSError:
            await _release(held)
            raise
        finally:
            renewing.cancel()
        try:
            await _gather_all(receiver.complete_batch(batch) for receiver, batch in held)
        except QueueError as error:
            raise output.Failure(
                f"{output.sentence(error)} The last messages printed may be delivered again."
            ) from error
        count = sum(len(batch) for _, batch in held)
        self.done += count
        self._advance(count)

    def _resize(self, messages: int, size: int, seconds: float) -> None:
        fitting = messages * ROUND_BYTES // size
        in_time = self._round_size // 2 if seconds > ROUND_SECONDS else self._round_size * 2
        self._round_size = max(1, min(fitting, in_time, MAX_BATCH_MESSAGES))


async def _gather_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but a failure is raised only once every call has ended."""
    results = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


def _write_durably(data: bytes) -> None:
    """The messages are completed next, so a regular file is synced to disk first."""
    descriptor = sys.stdout.fileno()
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.fsync(descriptor)


async def _renew_locks(held: Held) -> None:
    """Renew the locks until cancelled, since a slow reader can block a write for a long time."""
    receiver, batch = held[0]
    # A failed renewal shows when the messages are completed.
    with suppress(QueueError):
        while until := (receiver if isinstance(receiver, Session) else batch[0]).locked_until:
            left = (until - datetime.now(UTC)).total_seconds()
            await asyncio.sleep(min(max(left / 3, 0.1), 10))
            await _gather_all(call for entry in held for call in _renewals(*entry))


def _renewals(receiver: Receiver, batch: list[ReceivedMessage]) -> list[Awaitable[datetime]]:
    if isinstance(receiver, Session):
        return [receiver.renew_lock()]
    return [receiver.renew(message) for message in batch]


async def _release(held: Held) -> None:
    # If this fails too, the locks expire and the messages come back by themselves.
    for receiver, batch in held:
        if not isinstance(receiver, Session):
            with suppress(QueueError):
                await _gather_all(map(receiver.release, batch))


async def _close(sessions: list[Session]) -> None:
    await asyncio.gather(*(session.close() for session in sessions), return_exceptions=True)
