"""A handle on one topic."""

from collections.abc import Iterable
from datetime import datetime

from queue_runtime._client.connection import Connection
from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import SequenceNumbers
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueStats
from queue_runtime._model.history import HistoryEvent, HistoryPage
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.routes import Route
from queue_runtime._model.topics import subscription_path
from queue_runtime.strategies import SessionStrategy


class Topic:
    """What `client.topic(name)` returns. Safe to share between tasks."""

    def __init__(
        self, connection: Connection, name: str, session_strategy: SessionStrategy | None
    ) -> None:
        connection.capabilities.require("topics")
        self._connection = connection
        # A provider takes a topic's prefixed name wherever it takes a queue's.
        self._as_queue = Queue(connection, name, session_strategy, TOPIC_PREFIX)

    def __repr__(self) -> str:
        return f"<Topic {self._connection.full_name(self.name)!r}>"

    @property
    def name(self) -> str:
        """The name without the client's prefix."""
        return self._as_queue.name

    def subscription(self, name: str) -> Queue:
        """The subscription's own queue, which cannot be sent to."""
        return Queue(self._connection, subscription_path(self.name, name), None)

    async def send(self, message: Message | bytes | str) -> SendResult:
        """Publish one message. Once this returns, every matching subscription has its copy.

        A scheduled message waits in the topic, and is matched when it falls due.
        """
        return await self._as_queue.send(message)

    async def send_batch(
        self, messages: Iterable[Message | bytes | str], atomic: bool | None = None
    ) -> list[SendResult]:
        """Publish messages in order, all or none."""
        return await self._as_queue.send_batch(messages, atomic)

    async def test(self, message: Message | bytes | str) -> list[Route]:
        """Say which subscriptions would get the message now, and why. Nothing is sent."""
        sample, provider = self._as_queue._prepared(message), await self._connection.provider()
        return await provider.try_routes(self._connection.full_name(self.name), sample)

    async def cancel_scheduled(self, sequence_numbers: SequenceNumbers) -> None:
        """Withdraw messages that are not yet due, by sequence number or by `send`'s result."""
        await self._as_queue.cancel_scheduled(sequence_numbers)

    async def peek(
        self, max_messages: int = 1, from_sequence_number: int = 0
    ) -> list[ReceivedMessage]:
        """Look at the scheduled messages, which are all that a topic holds."""
        return await self._as_queue.peek(max_messages, from_sequence_number)

    async def erase(self, *, message_id: str | None = None, session_id: str | None = None) -> int:
        """Erase a published message or a session for good, with its copies."""
        return await self._as_queue.erase(message_id=message_id, session_id=session_id)

    async def stats(self) -> QueueStats:
        """A topic holds only its scheduled messages. Each subscription counts its own copies."""
        return await self._as_queue.stats()

    async def history(
        self,
        message_id: str | None = None,
        *,
        session_id: str | None = None,
        since: datetime | None = None,
    ) -> list[HistoryEvent]:
        """When a message, or a session's messages, were published and where they went."""
        return await self._as_queue.history(message_id, session_id=session_id, since=since)

    async def log(self, *, since: datetime | None = None, cursor: str | None = None) -> HistoryPage:
        """One page of the topic's events. A page's `cursor` leads to the next, now or later."""
        return await self._as_queue.log(since=since, cursor=cursor)
