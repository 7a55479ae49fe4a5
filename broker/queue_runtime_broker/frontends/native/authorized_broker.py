"""The table of operations, as one access key may use it."""

from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from queue_runtime._model.arguments import Request, SessionLock, Source
from queue_runtime._model.definitions import QueueDefinition, checked_destination, settings_of
from queue_runtime._model.history import ReplayQuery, ReplayStep
from queue_runtime._model.messages import ReceivedMessage, SendResult
from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime._model.steps import CancelStep, SendStep, Step
from queue_runtime._protocols.native.operation import Arguments
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.frontends.native.long_polls import LongPolls
from queue_runtime_broker.operations import decoding
from queue_runtime_broker.operations.entries import ENTRIES, TableEntry
from queue_runtime_broker.operations.table import BrokerOperations

RIGHTS = {name: Right(entry.right) if entry.right else None for name, entry in ENTRIES.items()}
"""By the name of the operation."""

_MAX_CACHED_CHECKS = 1_000


class AuthorizedBroker(BrokerOperations):
    """`call` checks an operation's right. HTTP checks it earlier, before it reads the request."""

    def __init__(self, engine: Engine, key: Key, long_polls: LongPolls, reply_quota: Quota) -> None:
        super().__init__(engine, f"native:{key.name}", reply_quota)
        self._key = key
        self._long_polls = long_polls
        self._allowed: set[tuple[Right | None, str]] = set()

    def call(self, entry: TableEntry, arguments: Arguments) -> Awaitable[Any]:
        operation = entry.operation
        if (queue := operation.queue_of(arguments)) is not None:
            self.require(RIGHTS[operation.name], queue)
        else:
            self._key.require(RIGHTS[operation.name], None)
        result: Awaitable[Any] = getattr(self, entry.method.__name__)(*arguments)
        return result

    def covers(self, queue: str) -> bool:
        return self._key.covers(queue)

    def may_manage(self, queue: str) -> bool:
        return self._key.allows(Right.MANAGE, queue)

    def require(self, right: Right | None, queue: str) -> None:
        """Check the queue's name and the key's right on it. None stands for any right."""
        if (right, queue) not in self._allowed:
            self._key.require(right, checked_destination(queue))
            if len(self._allowed) < _MAX_CACHED_CHECKS:
                self._allowed.add((right, queue))

    async def max_message_bytes(self, right: Right | None, queue: str, wanted: int) -> int:
        """The queue's limit. If below `wanted` it is read anew, in case a node has raised it."""
        self.require(right, queue)
        handle = await self.queue(queue)
        if (limit := (await handle.settings()).max_message_bytes) >= wanted:
            return limit
        return (await handle.run(Describe())).settings.max_message_bytes

    async def list_queues(self) -> list[QueueDefinition]:
        return [queue for queue in await super().list_queues() if self._key.covers(queue.name)]

    async def update_queue(self, definition: QueueDefinition) -> None:
        """Only a client of the first release calls this, so keep the settings that it lacks."""
        await self.change_queue(definition.name, settings_of(definition))

    async def transact(self, steps: Sequence[Step], request: Request | None) -> list[SendResult]:
        for step in steps:
            sends = isinstance(step, SendStep | CancelStep)
            self.require(Right.SEND if sends else Right.LISTEN, step.queue)
        return await super().transact(steps, request)

    async def outbox_health(self) -> list[OutboxHealth]:
        return [each for each in await super().outbox_health() if self._key.covers(each.queue)]

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        self.require(Right.SEND, query.to or queue)
        return await super().replay(queue, query)

    def receive(
        self, source: Source, max_messages: int, wait: float, request: Request | None
    ) -> Coroutine[Any, Any, list[ReceivedMessage]]:
        decoding.check_count("max_messages", max_messages)
        decoding.check_wait(wait)
        poll = super().receive(source, max_messages, wait, request)
        return self._long_polls.run(poll) if wait else poll

    def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request | None
    ) -> Coroutine[Any, Any, SessionLock | None]:
        poll = super().accept_session(queue, session_id, wait, request)
        return self._long_polls.run(poll) if wait else poll
