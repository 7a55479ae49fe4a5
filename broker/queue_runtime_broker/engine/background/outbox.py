"""Drains the outbox: sends the messages that applications have committed in their transactions.

Every engine runs a drainer. A send deletes its rows in its own commit, so drainers need not agree
on anything: one that loses a race reads again. Each queue has at most one send under way, which
keeps its order, and a queue that cannot take its rows holds back no other. A node that shares the
queues with others leaves each queue's rows to its owner.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import msgspec

from queue_runtime._model import limits, properties, validation
from queue_runtime.errors import (
    InvalidArgument,
    MessageTooLarge,
    QueueError,
    QueueFull,
    QueueNotFound,
)
from queue_runtime_broker.core.commands import NewMessage, SendFromOutbox, Superseded
from queue_runtime_broker.engine.background.attempts import attempt
from queue_runtime_broker.engine.commit.admission import Admission
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.store.outbox import OUTBOX_LEVEL, OutboxRow

logger = logging.getLogger("queue_runtime.broker")

ACTOR = "outbox"

_BATCH_BYTES = 4 * limits.MIB
_SHORTEST_PAUSE_SECONDS = 0.01
_BUSY_POLL_SECONDS = 0.025
"""For a database that does not announce new rows, while a receiver waits or rows keep coming."""
_IDLE_POLL_SECONDS = 0.25
_BUSY_FOR_SECONDS = 10
_RETRY_SECONDS = 1
_FIRST_DRAIN_SECONDS = 1
_MAX_SKIPPED_QUEUES = 1_000

_NEVER_FITS = (InvalidArgument, MessageTooLarge)


class OutboxDrainer:
    def __init__(
        self, runtime: Runtime, admission: Admission, queue: Callable[[str, str], QueueHandle]
    ) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._admission = admission
        self._queue = queue
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._held_back: set[str] = set()
        """The queues whose last send failed. They are logged once, and not at every retry."""
        self._not_own: list[str] = []
        """Other nodes' queues that have had rows. Reads skip them, so that they crowd out none."""
        self._wake = asyncio.Event()
        self._busy_until = 0.0

    async def start(self) -> None:
        """Send a first batch before returning, as a short-lived client may receive only once."""
        self._store.watch(self._notified)
        if not self._runtime.options.server:
            await attempt(self._read)
            if self._sending:
                await asyncio.wait(self._sending.values(), timeout=_FIRST_DRAIN_SECONDS)
        self._runtime.spawn(self._drain_forever())

    def owners_changed(self) -> None:
        self._not_own = []
        self._wake.set()

    def _notified(self, stream_id: int | None) -> None:
        if stream_id is None and self._store.announces_outbox:
            self._wake.set()

    async def _drain_forever(self) -> None:
        while not self._runtime.closing:
            self._wake.clear()
            if not await attempt(self._read):
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if not self._sending:
                # On SQLite every commit of another process wakes this one.
                await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_seconds()):
                    await self._wake.wait()

    def _poll_seconds(self) -> float:
        if self._store.announces_outbox or self._store.format_level < OUTBOX_LEVEL:
            return self._runtime.options.poll_seconds
        busy = self._admission.long_polls or self._runtime.loop.time() < self._busy_until
        return (_BUSY_POLL_SECONDS if busy else _IDLE_POLL_SECONDS) - _SHORTEST_PAUSE_SECONDS

    async def _read(self) -> None:
        rows = await self._store.read_outbox(
            limits.MAX_BATCH_MESSAGES, _BATCH_BYTES, [*self._sending, *self._not_own]
        )
        by_queue: dict[str, list[OutboxRow]] = defaultdict(list)
        for row in rows:
            by_queue[row.queue].append(row)
        for queue, its_rows in by_queue.items():
            if self._runtime.owns(queue):
                self._sending[queue] = self._runtime.spawn(self._send_or_pause(queue, its_rows))
            else:
                self._not_own.append(queue)
                self._wake.set()
        if not rows and len(self._not_own) > _MAX_SKIPPED_QUEUES:
            self._not_own = []

    async def _send_or_pause(self, queue: str, rows: list[OutboxRow]) -> None:
        """The queue's rows are not read again until this has returned."""
        runtime = self._runtime
        try:
            await self._send(queue, rows)
            self._held_back.discard(queue)
            self._busy_until = runtime.loop.time() + _BUSY_FOR_SECONDS
        except Superseded:
            # Leave the rows to the other drainer for a while, so that the two do not keep racing.
            await self._pause(rows, runtime.options.contention_seconds * runtime.random(1)[0] / 255)
        except Exception as error:
            if not isinstance(error, QueueError):
                runtime.failures.report("draining the outbox", error)
            elif queue not in self._held_back and not runtime.closing:
                logger.warning("the outbox keeps its messages for queue %r: %s", queue, error)
            self._held_back.add(queue)
            await self._pause(rows, _RETRY_SECONDS)
        finally:
            del self._sending[queue]
            self._wake.set()

    async def _pause(self, rows: list[OutboxRow], seconds: float) -> None:
        """These rows may have filled the last read, so read the other queues' rows meanwhile."""
        rows.clear()
        self._wake.set()
        await asyncio.sleep(seconds)

    async def _send(self, queue: str, rows: list[OutboxRow]) -> None:
        """Send the first of the rows, as many as the queue takes, or refuse the very first."""
        messages: list[NewMessage] = []
        for row in rows:
            try:
                messages.append(_new_message(row, self._store.now()))
            except InvalidArgument as error:
                if not messages:
                    return await self._refuse([row], error)
                break
        while True:
            ids = [row.id for row in rows[: len(messages)]]
            try:
                await self._queue(queue, ACTOR).run(SendFromOutbox(messages, outbox_ids=ids))
                return
            except QueueNotFound as error:
                return await self._refuse(rows, error)
            except (QueueFull, *_NEVER_FITS) as error:
                if len(messages) > 1:
                    messages = messages[: len(messages) // 2]
                elif isinstance(error, _NEVER_FITS) or await self._exceeds_queue(queue, *messages):
                    return await self._refuse(rows[:1], error)
                else:
                    raise

    async def _exceeds_queue(self, queue: str, message: NewMessage) -> bool:
        """Whether the message would not fit even if the queue were empty."""
        max_bytes = (await self._queue(queue, ACTOR).settings()).max_bytes
        return max_bytes is not None and message.size > max_bytes

    async def _refuse(self, rows: list[OutboxRow], error: QueueError) -> None:
        if count := await self._store.refuse_outbox([row.id for row in rows], str(error)):
            logger.error(
                "the outbox cannot send %d of its messages to queue %r, and keeps them: %s",
                count,
                rows[0].queue,
                error,
            )


def _new_message(row: OutboxRow, now: int) -> NewMessage:
    """A delay and a TTL count from now, since the time of the application's commit is unknown."""
    for name in ("correlation_id", "content_type", "subject", "reply_to"):
        if (label := getattr(row, name)) is not None:
            validation.text(name, label, limits.MAX_LABEL_LENGTH)
    try:
        document = msgspec.json.decode(row.properties) if row.properties else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise InvalidArgument("its properties are not valid JSON") from None
    content = Content(
        row.body,
        row.message_id,
        row.created_at,
        row.session_id,
        {} if document is None else properties.from_json(document),
        row.correlation_id,
        row.content_type,
        row.subject,
        row.reply_to,
        row.ttl_ms,
        now + row.delay_ms if row.delay_ms else max(0, row.scheduled_for or 0),
    )
    return encode_content(content, delay_ms=row.delay_ms or 0)
