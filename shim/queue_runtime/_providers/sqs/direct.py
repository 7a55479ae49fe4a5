"""The provider for SQS without `state`."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NoReturn

from queue_runtime._model.arguments import Action, Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._providers.sqs import sending
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.arrivals import EXPIRED, MAX_DELIVERIES, UNREADABLE, Arrival
from queue_runtime._providers.sqs.base import SEARCH_SECONDS, SqsBase
from queue_runtime._providers.sqs.capabilities import DIRECT
from queue_runtime._providers.sqs.catalog import require_possible_without_state
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime._providers.sqs.locks import Lock, Locks
from queue_runtime._providers.sqs.migration import DirectTraits
from queue_runtime._providers.sqs.redrive import SqsRedrive
from queue_runtime._providers.sqs.settling import Settler
from queue_runtime.errors import InvalidArgument, LockLost, QueueError, SessionLockLost

log = logging.getLogger("queue_runtime.sqs")

_NOT_DUE = "not due"


class DirectSqsProvider(SqsBase):
    capabilities = DIRECT

    def __init__(self, api: Api) -> None:
        super().__init__(api, has_state=False)
        self._locks = Locks(self._uptime)
        self._settler = Settler(api, self._uptime)

    @property
    def migration_traits(self) -> DirectTraits:
        return DirectTraits(self._api, self._catalog, self._poller)

    async def create_queue(self, definition: QueueDefinition) -> None:
        await self._catalog.create(definition)

    async def update_queue(self, definition: QueueDefinition) -> None:
        await self._catalog.update(definition)

    async def _send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None,
    ) -> list[SendResult]:
        found = await self._catalog.find(queue)
        now = self._now()
        batch = [
            sending.prepare(found, message, (request, n), relays[n] if relays else None, now)
            for n, message in enumerate(messages)
        ]
        return self._sender.finish_request(await self._sender.send(batch, request), request)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        if source.session is not None:
            return await self._receive_in_session(source)
        queue = await self._catalog.find(source.queue)
        if source.dead_letters:
            url = queue.require_dead_letters()
            lock_duration = queue.definition.lock_duration
            arrivals = await self._poller.poll(url, max_messages, wait, lock_duration)
        elif queue.fifo:
            raise InvalidArgument("this queue has sessions: receive through accept_session")
        else:
            url, arrivals = queue.url, await self._take(queue, max_messages, wait)
        return [self._message(self._locks.add(queue, url, arrival)) for arrival in arrivals]

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        locks = [self._locks.of_message(source, message, request) for message in messages]
        await self._settler.settle(locks, settlement, request)
        if source.session is None:
            for lock in locks:
                self._locks.remove(lock)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        lock = self._locks.of_message(source, message)
        await self._settler.renew(lock)
        return self._locked_until(lock)

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request
    ) -> SessionLock | None:
        """Receive one message, which locks its group against other consumers.

        Taking more would raise the counts of messages that wait behind a failing one.
        """
        if session_id is not None:
            _refuse("named_sessions")
        found = await self._catalog.find(queue)
        if not found.fifo:
            raise InvalidArgument("this queue has no sessions")
        for arrival in await self._take(found, 1, wait):
            lock = self._locks.add(found, found.url, arrival)
            lock.unseen = self._message(lock)
            return SessionLock(lock.unseen.session_id or "", lock.receipt, self._locked_until(lock))
        return None

    async def renew_session(self, source: Source) -> datetime:
        lock = self._locks.of_session(source)
        try:
            await self._settler.renew(lock)
        except LockLost as error:
            if lock.settled_by is None and not lock.busy:
                raise SessionLockLost(str(error)) from error
        return self._locked_until(lock)

    async def close_session(self, source: Source, failed: bool, request: Request) -> None:
        with contextlib.suppress(LockLost):
            lock = self._locks.of_session(source)
            if lock.settled_by is None:
                action = Action.ABANDON if failed and lock.unseen is None else Action.RELEASE
                with contextlib.suppress(LockLost):
                    await self._settler.settle([lock], Settlement(action), request)
            self._locks.remove(lock)

    async def purge(self, source: Source) -> None:
        queue = await self._catalog.find_to_change(source.queue)
        url = await self._own_dead_letters(queue) if source.dead_letters else queue.url
        await self._purge(url)
        self._locks.remove_all(url)

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        found = await self._catalog.find_to_change(queue)
        await self._own_dead_letters(found)
        redrive = SqsRedrive(found, message_ids, self._poller, self._settler, self._now())
        return await redrive.run(self._catalog)

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request
    ) -> NoReturn:
        _refuse("cancel_scheduled")

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> NoReturn:
        _refuse("defer")

    async def peek(self, source: Source, max_messages: int, from_sequence_number: int) -> NoReturn:
        _refuse("peek")

    async def get_session_state(self, source: Source) -> NoReturn:
        _refuse("session_state")

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request
    ) -> NoReturn:
        _refuse("session_state")

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> NoReturn:
        _refuse("named_sessions")

    async def _receive_in_session(self, source: Source) -> list[ReceivedMessage]:
        """No later message can come to this holder, so there is nothing to wait for."""
        await asyncio.sleep(0)
        lock = self._locks.of_session(source)
        message, lock.unseen = lock.unseen, None
        if message is None:
            return []
        message.locked_until = self._locked_until(lock)
        return [message]

    async def _take(self, queue: Queue, most: int, wait: float) -> list[Arrival]:
        """Receive messages that can be delivered. Delay, dead-letter or discard the others."""
        require_possible_without_state(queue.definition)
        loop = asyncio.get_running_loop()
        end = loop.time() + wait
        lock_duration = queue.definition.lock_duration
        while arrivals := await self._poller.poll(queue.url, most, wait, lock_duration):
            reasons = {arrival: self._reason_to_withhold(queue, arrival) for arrival in arrivals}
            fit = [arrival for arrival in arrivals if reasons[arrival] is None]
            try:
                for arrival, reason in reasons.items():
                    if reason is not None:
                        await self._withhold(Lock("", queue, queue.url, arrival), reason)
            except asyncio.CancelledError:
                self._poller.put_back(queue.url, fit)
                raise
            if fit or loop.time() > end + SEARCH_SECONDS:
                return fit
            wait = max(0, end - loop.time())
        return []

    def _reason_to_withhold(self, queue: Queue, arrival: Arrival) -> str | None:
        now = self._now()
        if not arrival.readable:
            return UNREADABLE
        arrival.reset_if_redriven()
        if (arrival.fields.due or 0) > now + 0.001 and not queue.fifo:
            return _NOT_DUE
        if arrival.has_expired(queue.definition, now):
            return EXPIRED
        # A relayed message gets one delivery here even if it has used them all elsewhere.
        most = queue.definition.max_delivery_count
        used_up = most is not None and arrival.delivery_count > most
        return MAX_DELIVERIES if used_up and arrival.receive_count > 1 else None

    async def _withhold(self, lock: Lock, reason: str) -> None:
        """If this fails, the message is received again when its lock expires."""
        arrival = lock.arrival
        try:
            if reason == _NOT_DUE:
                delay = max(0, sending.delay_seconds(arrival.fields.due or 0, self._now()))
                await self._settler.move(lock, lock.url, arrival.copy() | {"DelaySeconds": delay})
            elif reason == EXPIRED and not lock.queue.definition.dead_letter_on_expiry:
                await self._settler.discard(lock)
            else:
                await self._settler.dead_letter(lock, reason, delivered=False)
        except QueueError as error:
            log.warning("could not move message %r (%s): %s", arrival.message_id, reason, error)

    def _message(self, lock: Lock) -> ReceivedMessage:
        message = lock.arrival.received(lock.queue.definition, dead=lock.dead)
        message.receipt = lock.receipt
        message.locked_until = self._locked_until(lock)
        return message

    def _locked_until(self, lock: Lock) -> datetime:
        left = lock.arrival.deadline - self._uptime()
        return datetime.fromtimestamp(self._api.clock.local.now() + left, UTC)


def _refuse(feature: str) -> NoReturn:
    DIRECT.require(feature)
    raise AssertionError(f"{feature} is supported")
