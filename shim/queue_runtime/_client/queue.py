"""A handle on one queue."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime

from queue_runtime._client.connection import Connection
from queue_runtime._client.receivers import (
    DeadLetters,
    Receiver,
    SequenceNumbers,
    Session,
    batch_of,
    sequence_numbers_of,
)
from queue_runtime._model import properties, validation
from queue_runtime._model.arguments import Source
from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.history import (
    HistoryEvent,
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
    pages,
    replay_steps,
)
from queue_runtime._model.limits import MAX_BATCH_BYTES, MAX_ID_LENGTH, MAX_WAIT_SECONDS
from queue_runtime._model.messages import Message, SendResult, new_message_id
from queue_runtime._model.validation import Duration
from queue_runtime._providers.outcomes import must_be_atomic
from queue_runtime.errors import InvalidArgument, MessageTooLarge
from queue_runtime.strategies import SessionStrategy, session_id_for


class Queue(Receiver):
    """What `client.queue(name)` returns. Safe to share between tasks."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        session_strategy: SessionStrategy | None,
        kind_prefix: str = "",
    ) -> None:
        super().__init__(connection, Source(kind_prefix + connection.full_name(name)))
        if session_strategy is not None and not callable(session_strategy):
            raise InvalidArgument(
                f"session_strategy must be callable, not {type(session_strategy).__name__}"
            )
        self._name = name
        self._session_strategy = session_strategy

    def __repr__(self) -> str:
        return f"<Queue {self._source.queue!r}>"

    @property
    def name(self) -> str:
        """The name without the client's prefix."""
        return self._name

    @property
    def dead_letters(self) -> DeadLetters:
        return DeadLetters(self._connection, Source(self._source.queue, dead_letters=True))

    async def send(self, message: Message | bytes | str) -> SendResult:
        """Send one message. Once this returns, the message is durable."""
        batch = [self._prepared(message)]
        provider = await self._connection.provider()
        with self._connection.requests.borrow() as request:
            return (await provider.send(self._source.queue, batch, request))[0]

    async def send_batch(
        self, messages: Iterable[Message | bytes | str], atomic: bool | None = None
    ) -> list[SendResult]:
        """Send messages in order: all or none, wherever the provider can promise that.

        `atomic=True` raises `Unsupported` where it cannot.
        """
        if atomic is not None and validation.flag("atomic", atomic):
            self._connection.capabilities.require("atomic_batch")
        if not (batch := self._prepared_batch(messages)):
            return []
        provider = await self._connection.provider()
        token = must_be_atomic.set(bool(atomic))
        try:
            with self._connection.requests.borrow() as request:
                return await provider.send(self._source.queue, batch, request)
        finally:
            must_be_atomic.reset(token)

    async def cancel_scheduled(self, sequence_numbers: SequenceNumbers) -> None:
        """Withdraw messages that are not yet due, by sequence number or by `send`'s result."""
        self._connection.capabilities.require("cancel_scheduled")
        if numbers := sequence_numbers_of(sequence_numbers):
            provider = await self._connection.provider()
            with self._connection.requests.borrow() as request:
                await provider.cancel_scheduled(self._source.queue, numbers, request)

    async def accept_session(
        self, session_id: str | None = None, wait: Duration = 0
    ) -> Session | None:
        """Take the named session, or the one that has waited longest; None if none is free."""
        if session_id is not None:
            validation.text("session_id", session_id, MAX_ID_LENGTH)
        wait = validation.seconds("wait", wait, 0, MAX_WAIT_SECONDS)
        provider = await self._connection.provider()
        with self._connection.requests.borrow() as request:
            lock = await provider.accept_session(self._source.queue, session_id, wait, request)
        return None if lock is None else Session(self._connection, self._source.queue, lock)

    async def purge(self, state: str | None = None) -> int | None:
        """Remove every message but the dead letters. Returns how many, if the provider knows.

        `state` limits it to the `active`, `locked`, `scheduled` or `deferred` ones.
        """
        if state is None:
            return await (await self._connection.provider()).purge(self._source)
        validation.message_state(state)
        return await (await self._connection.provider()).purge_state(self._source.queue, state)

    async def erase(self, *, message_id: str | None = None, session_id: str | None = None) -> int:
        """Erase a message or a session for good, settled or not, with its copies in other queues.

        Returns how many stored messages that was. If it fails, call it again.
        """
        validation.one_id(message_id, session_id)
        provider = await self._connection.unencrypted()
        return await provider.erase(self._source.queue, message_id, session_id)

    async def stats(self) -> QueueStats:
        return await (await self._connection.provider()).stats(self._source.queue)

    async def history(
        self,
        message_id: str | None = None,
        *,
        session_id: str | None = None,
        since: datetime | None = None,
    ) -> list[HistoryEvent]:
        """All that is known to have happened to one message, or in one session, oldest first."""
        if message_id is None and session_id is None:
            raise InvalidArgument("give message_id or session_id; log() reads the whole queue")
        query = HistoryQuery(message_id, session_id, since)
        found = pages(await self._connection.unencrypted(), self._source.queue, query)
        return [event async for page in found for event in page.events]

    async def log(self, *, since: datetime | None = None, cursor: str | None = None) -> HistoryPage:
        """One page of the queue's events. A page's `cursor` leads to the next, now or later."""
        query = HistoryQuery(since=since, cursor=cursor)
        return await (await self._connection.unencrypted()).read_history(self._source.queue, query)

    async def at(self, time: datetime) -> PastQueue:
        """The queue's settings and counts as they were."""
        validation.aware_time("time", time)
        past = await (await self._connection.unencrypted()).queue_at(self._source.queue, time)
        return replace(past, definition=replace(past.definition, name=self._name))

    async def replay(
        self,
        since: datetime,
        until: datetime | None = None,
        *,
        session_id: str | None = None,
        to: str | None = None,
        from_sequence_number: int = 0,
        dry_run: bool = False,
        on_progress: Callable[[ReplayStep], object] | None = None,
    ) -> int:
        """Send the messages completed in that time again, in order, and return how many.

        `on_progress` is called after each batch, also in a dry run.
        """
        target = None if to is None else self._connection.full_name(to)
        query = ReplayQuery(since, until, session_id, target, dry_run, from_sequence_number)
        steps = replay_steps(await self._connection.provider(), self._source.queue, query)
        count = 0
        async for step in steps:
            count += len(step.messages)
            if on_progress is not None:
                on_progress(step)
        return count

    def _prepared_batch(self, messages: Iterable[Message | bytes | str]) -> list[Message]:
        batch, size = [], 0
        for index, given in enumerate(batch_of("messages", messages)):
            try:
                message = self._prepared(given)
            except InvalidArgument as error:
                raise InvalidArgument(f"messages[{index}]: {error}") from error.__cause__
            batch.append(message)
            size += len(message.body)
            if message.properties:
                size += properties.size_of(message.properties)
        if size > MAX_BATCH_BYTES:
            raise MessageTooLarge(
                f"a batch of {size:,} bytes is over the limit of {MAX_BATCH_BYTES:,}"
            )
        return batch

    def _prepared(self, given: Message | bytes | str, default_id: str | None = None) -> Message:
        message = Message._copy_of(given) if isinstance(given, Message) else Message(given)
        if message.message_id is None:
            message.message_id = default_id or new_message_id()
        if self._session_strategy is not None and message.session_id is None:
            message.session_id = session_id_for(message, self._session_strategy)
        return message
