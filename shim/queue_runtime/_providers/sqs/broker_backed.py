"""The provider for SQS with `state`: SQS takes the sends, and a broker serves the receivers.

No queue semantics live here. Each call makes sure that the broker has the messages it needs,
then passes on to it.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import TypeVar

from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.session_order import SessionReceives
from queue_runtime._model.arguments import Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.definitions import TOPIC_PREFIX, QueueDefinition, QueueStats
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._model.topics import Rule, subscription_path
from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX
from queue_runtime._providers.outcomes import Outcome
from queue_runtime._providers.protocol import Provider
from queue_runtime._providers.sqs import publishing, sending
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.base import SEARCH_SECONDS, SqsBase
from queue_runtime._providers.sqs.capabilities import BROKER_BACKED
from queue_runtime._providers.sqs.layout import Queue, state_name
from queue_runtime._providers.sqs.migration import BrokerBackedTraits
from queue_runtime._providers.sqs.transfer import StateTransfer, TransferContext
from queue_runtime.errors import (
    MessageTooLarge,
    QueueError,
    QueueExists,
    QueueNotFound,
    Unsupported,
)

T = TypeVar("T")

FULL_POLL_SECONDS = 1
"""A short poll asks only some of SQS's servers, so it cannot show that a queue is empty."""

FAILURE_CHECK_SECONDS = 2


class _NextSession(SessionLock):
    """A session accepted without an id. A receive in it fetches only one more batch from SQS.

    If the session has more messages, it is offered again later.
    """

    __slots__ = ()


def _in_state(source: Source) -> Source:
    return Source(state_name(source.queue), source.dead_letters, source.session, source.whole)


def _state_definition(queue: Queue) -> QueueDefinition:
    # The broker must take whatever SQS has taken, from any producer.
    return dataclasses.replace(
        queue.definition,
        name=state_name(queue.definition.name),
        max_message_bytes=2 * limits.MESSAGE_BYTES,
    )


class BrokerBackedSqsProvider(SqsBase):
    capabilities = BROKER_BACKED
    migration_traits = BrokerBackedTraits()

    def __init__(self, api: Api, state: Provider) -> None:
        super().__init__(api, has_state=True)
        self._state = state
        self._in_sessions = SessionReceives(state.receive, state.settle)
        self._context = TransferContext(
            api, self._poller, state, RequestPool(), self._now, self._uptime
        )
        self._transfers: dict[tuple[str, bool], StateTransfer] = {}
        self._mirrored: dict[str, Queue] = {}

    async def create_queue(self, definition: QueueDefinition) -> None:
        await self._catalog.create(definition)
        await self._find(definition.name)

    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        await super().create_queue_with_details(definition, details)
        await self._find(definition.name)

    async def create_subscription(
        self, topic: str, definition: QueueDefinition, rules: Sequence[Rule]
    ) -> None:
        await super().create_subscription(topic, definition, rules)
        await self._find(subscription_path(topic, definition.name))

    async def update_queue(self, definition: QueueDefinition) -> None:
        await self._catalog.update(definition)
        await self._find(definition.name)

    async def _delete(self, found: Queue) -> None:
        queue = found.definition.name
        for key in [key for key in self._transfers if key[0] in (found.url, found.dead_letter_url)]:
            await self._transfers.pop(key).forget()
        with contextlib.suppress(QueueNotFound):
            in_state = await self._state.get_queue(state_name(queue))
            if in_state.sessions == found.fifo:  # Otherwise it belongs to the other spelling.
                await self._state.delete_queue(in_state.name)
        self._mirrored = {k: q for k, q in self._mirrored.items() if q.url != found.url}
        await self._catalog.delete(found)

    async def _stats(self, queue: str) -> QueueStats:
        await self._find(queue)
        in_sqs = await self._catalog.stats(queue)
        moved = await self._state.stats(state_name(queue))
        waiting = in_sqs.active + (in_sqs.locked or 0)
        return dataclasses.replace(
            moved,
            active=moved.active + waiting,
            scheduled=moved.scheduled + in_sqs.scheduled,
            dead_lettered=moved.dead_lettered + in_sqs.dead_lettered,
            sessions=None if waiting and in_sqs.sessions is None else moved.sessions,
        )

    async def _send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None,
    ) -> list[SendResult]:
        """Relayed and scheduled messages go straight to the broker.

        SQS cannot restore a relayed message's state, or give a number to cancel a scheduled one by.
        """
        found = await self._catalog.find(queue)
        now = self._now()
        for message in messages:
            sending.check(found, message, relayed=relays is not None)
            sending.due_time(message, now)
        if relays is not None:
            await self._find(queue)
            return await self._state.send(state_name(queue), messages, request, relays)
        later = {n: m for n, m in enumerate(messages) if m.delay or m.scheduled_for}
        batch = {
            n: sending.prepare(found, message, (request, n), None, now)
            for n, message in enumerate(messages)
            if n not in later
        }
        sent = await self._sender.send(list(batch.values()), request)
        outcomes = dict(zip(batch, sent, strict=True))
        if later:
            scheduled = await self._schedule(queue, list(later.values()), request, after=sent)
            outcomes.update(zip(later, scheduled, strict=True))
        ordered = [outcomes[n] for n in range(len(messages))]
        return self._sender.finish_request(ordered, request)

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> None:
        if queue.startswith(TOPIC_PREFIX):
            raise Unsupported(publishing.NO_SCHEDULING)
        await self._find(queue)
        await self._state.cancel_scheduled(state_name(queue), sequence_numbers, request)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        there = _in_state(source)
        receive = self._state.receive if source.session is None else self._in_sessions.receive
        return await self._serve(
            source, max_messages, wait, lambda w: receive(there, max_messages, w, request)
        )

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        there = state_name(queue)
        if session_id is not None:
            await self._find(queue)
            return await self._state.accept_session(there, session_id, wait, request)
        lock = await self._serve(
            Source(queue), 1, wait, lambda w: self._state.accept_session(there, None, w, request)
        )
        return lock and _NextSession(lock.session_id, lock.token, lock.locked_until)

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        await self._find(source.queue)
        return await self._state.receive_deferred(_in_state(source), sequence_numbers, request)

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        if source.queue.startswith(TOPIC_PREFIX):
            return []
        transfer = await self._transfer_for(source)
        clock = asyncio.get_running_loop().time
        end = clock() + SEARCH_SECONDS
        while True:
            page = await self._state.peek(_in_state(source), max_messages, from_sequence_number)
            if len(page) == max_messages or (page and clock() > end):
                return page
            wanted = max_messages - len(page)
            if not await _fetch(transfer, wanted) and (
                page or not await _fetch(transfer, wanted, FULL_POLL_SECONDS)
            ):
                return page

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        await self._state.settle(_in_state(source), messages, settlement, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        return await self._state.renew(_in_state(source), message)

    async def renew_session(self, source: Source) -> datetime:
        return await self._state.renew_session(_in_state(source))

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        await self._state.close_session(_in_state(source), failed, request)
        self._in_sessions.forget(source)

    async def get_session_state(self, source: Source) -> bytes | None:
        return await self._state.get_session_state(_in_state(source))

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> None:
        most = (await self._catalog.find(source.queue)).definition.max_message_bytes
        if state is not None and len(state) > most:
            raise MessageTooLarge(
                f"the session state is {len(state):,} bytes; "
                f"the queue's max_message_bytes is {most:,}"
            )
        await self._state.set_session_state(_in_state(source), state, request)

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        transfer = await self._transfer_for(Source(queue))
        if transfer is not None and after is None:
            await transfer.catch_up(FULL_POLL_SECONDS)
        return await self._state.list_sessions(state_name(queue), after, limit)

    async def purge(self, source: Source) -> None:
        await self._catalog.find_to_change(source.queue)
        if transfer := await self._transfer_for(source):
            await self._purge(transfer.url)
            await transfer.forget()
        await self._state.purge(_in_state(source))

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        await self._catalog.find_to_change(queue)
        if transfer := await self._transfer_for(Source(queue, dead_letters=True)):
            await transfer.catch_up(FULL_POLL_SECONDS)
        return await self._state.redrive(state_name(queue), message_ids)

    async def ping(self) -> None:
        await super().ping()
        await self._state.ping()

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as closing:
            closing.push_async_callback(self._state.close)
            closing.push_async_callback(super().close)
            for transfer in self._transfers.values():
                closing.push_async_callback(transfer.close)

    async def _schedule(
        self, queue: str, messages: list[Message], request: Request, after: list[Outcome]
    ) -> Sequence[Outcome]:
        try:
            found = await self._find(queue)
            if found.fifo:
                # Once due, a message must not overtake what its session sent before it.
                if error := next((o for o in after if isinstance(o, QueueError)), None):
                    raise error
                await self._transfer(found, found.url).catch_up(FULL_POLL_SECONDS)
            return await self._state.send(state_name(queue), messages, request)
        except QueueError as error:
            return [error] * len(messages)

    async def _serve(
        self, source: Source, wanted: int, wait: float, ask: Callable[[float], Awaitable[T]]
    ) -> T:
        """Ask the broker, and fetch from SQS only while it has nothing to give.

        The broker does not record an empty result, so the same request id can be used again.
        """
        clock = asyncio.get_running_loop().time
        end = clock() + wait
        await self._find(source.queue)
        if answer := await ask(0):
            return answer
        transfer = await self._transfer_for(source)
        if transfer is None:
            return await ask(wait)
        while clock() < end + SEARCH_SECONDS and await _fetch(transfer, wanted):
            if answer := await ask(0):
                return answer
            if isinstance(source.session, _NextSession):
                break
        if clock() < end:
            with transfer.following():
                while (remaining := end - clock()) > 0:
                    if answer := await ask(min(remaining, FAILURE_CHECK_SECONDS)):
                        return answer
                    transfer.raise_if_failing()
        # Another task's fetch may have committed messages while this one found nothing.
        return await ask(0)

    async def _find(self, name: str) -> Queue:
        """Find the SQS queue, and create or update the matching queue in the broker."""
        queue = await self._catalog.find(name)
        if self._mirrored.get(name) is not queue:
            await self._mirror(queue)
            self._mirrored[name] = queue
        return queue

    async def _mirror(self, queue: Queue) -> None:
        """Look first, so that a consumer needs no right to manage the broker's queues."""
        wanted = _state_definition(queue)
        try:
            found = await self._state.get_queue(wanted.name)
        except QueueNotFound:
            with contextlib.suppress(QueueExists):
                await self._state.create_queue(wanted)
            return
        if found.sessions != wanted.sessions:
            name = wanted.name.removeprefix(state_name(""))
            raise QueueExists(
                f"{name!r} and {name + FIFO_SUFFIX!r} cannot share one `state` broker, and its "
                f"queue {wanted.name!r} is the other's: use another broker, or delete that queue"
            )
        if found != wanted and queue.described:
            await self._state.update_queue(wanted)

    async def _transfer_for(self, source: Source) -> StateTransfer | None:
        """None if SQS has no dead-letter queue for the source, or shares it with other queues."""
        queue = await self._find(source.queue)
        if not source.dead_letters:
            return self._transfer(queue, queue.url)
        if queue.dead_letter_url and not await self._catalog.others_sharing_dead_letters(queue):
            return self._transfer(queue, queue.dead_letter_url)
        return None

    def _transfer(self, queue: Queue, url: str) -> StateTransfer:
        dead = url != queue.url
        target = _state_definition(queue)
        if (url, dead) not in self._transfers:
            self._transfers[url, dead] = StateTransfer(self._context, url, target, dead=dead)
        transfer = self._transfers[url, dead]
        transfer.target = target
        return transfer


async def _fetch(transfer: StateTransfer | None, wanted: int, wait: float = 0) -> bool:
    """Move about `wanted` messages, and say whether the broker may have more than before."""
    count = 0
    while transfer and count < wanted and (moved := await transfer.move(wait)) is not None:
        count += len(moved) or wanted
        wait = 0
    return count > 0
