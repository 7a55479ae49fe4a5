"""The shim's `Provider` on an engine in this process. The native front end serves it too."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, QueueStats, differences_from
from queue_runtime._model.history import (
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
)
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult, carried_size
from queue_runtime._providers.broker_capabilities import BROKER_CAPABILITIES
from queue_runtime._providers.protocol import (
    Action,
    Provider,
    ProviderOptions,
    Relay,
    Request,
    SessionLock,
    Settlement,
    Source,
)
from queue_runtime.errors import InvalidArgument, LockLost, OutcomeUnknown, QueueExists
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.settings import Settings, milliseconds
from queue_runtime_broker.core.state.records import DELAYED, SCHEDULED
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.content import Content, Delivery, encode_amendment, encode_content
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.history.reading import read_history
from queue_runtime_broker.history.replay import replay_step
from queue_runtime_broker.history.times import ms_of as ms_of
from queue_runtime_broker.history.times import time_of as time_of
from queue_runtime_broker.history.travel import summary_at
from queue_runtime_broker.store.opening import open_store

R = TypeVar("R")


async def open_provider(url: str, options: ProviderOptions) -> "EmbeddedProvider":
    engine = Engine(await open_store(url, options.clock), clock=options.clock)
    await engine.start()
    return _InProcessProvider(engine)


class EmbeddedProvider(Provider):
    def __init__(self, engine: Engine, actor: str = "embedded") -> None:
        self.engine = engine
        self._actor = actor

    @property
    def capabilities(self) -> Capabilities:
        return BROKER_CAPABILITIES

    async def resolve(self, name: str) -> str:
        """With no exact match, `orders` reaches the SQS queue `orders.fifo`."""
        return await self.engine.directory.resolve(name, Dialect.NATIVE)

    async def resolve_to_change(self, name: str) -> str:
        return await self.engine.directory.resolve_to_change(name, Dialect.NATIVE)

    async def queue(self, name: str) -> QueueHandle:
        if not self.engine.is_loaded(name):
            name = await self.resolve(name)
        return self.engine.queue(name, self._actor)

    def _logged(self, request: Request | None) -> Request | None:
        return request

    async def _once(self, queue: str, command: cmd.Command[R], request: Request | None) -> R:
        command.request = request
        return await (await self.queue(queue)).run(command)

    async def create_queue(self, definition: QueueDefinition) -> None:
        name = definition.name
        existing = await self.engine.directory.find(name, Dialect.NATIVE)
        if existing is None:
            try:
                await self.engine.create_queue(
                    name, Settings().with_definition(definition), self._actor
                )
                return
            except QueueExists:
                if (existing := await self.engine.directory.find(name, Dialect.NATIVE)) is None:
                    raise
        if differences := differences_from(definition, existing.settings.definition(name)):
            raise QueueExists(f"queue {existing.name!r} exists with other settings: {differences}")
        await self.engine.directory.adopt(name, existing, self._actor)

    async def update_queue(self, definition: QueueDefinition) -> None:
        await self.engine.update_queue(
            await self.resolve_to_change(definition.name),
            lambda settings: settings.with_definition(definition),
            self._actor,
        )

    async def change_queue(self, queue: str, settings: dict[str, Any]) -> QueueDefinition:
        info = await self.engine.update_queue(
            await self.resolve_to_change(queue),
            lambda old: old.with_definition(replace(old.definition(queue), **settings)),
            self._actor,
        )
        return info.settings.definition(queue)

    async def delete_queue(self, queue: str) -> None:
        await self.engine.delete_queue(await self.resolve_to_change(queue), self._actor)

    async def get_queue(self, queue: str) -> QueueDefinition:
        if info := await self.engine.directory.find(queue, Dialect.NATIVE):
            return info.settings.definition(queue)
        raise no_such_queue(queue)

    async def list_queues(self) -> list[QueueDefinition]:
        return [info.settings.definition(info.name) for info in await self.engine.list_queues()]

    async def stats(self, queue: str) -> QueueStats:
        return stats_of(await (await self.queue(queue)).run(cmd.Describe()))

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request | None,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        now = self.engine.now()
        new_messages = [_draft(message, now) for message in messages]
        if relays is not None:
            if len(relays) != len(new_messages):
                raise InvalidArgument("relays must have one entry per message")
            for new_message, message, relay in zip(new_messages, messages, relays, strict=True):
                new_message.size = carried_size(message)
                _place(new_message, relay)
        accepted = await self._once(queue, cmd.Send(new_messages), request)
        return [
            SendResult(new_message.message_id, sent.sequence, sent.duplicate)
            for new_message, sent in zip(new_messages, accepted, strict=True)
        ]

    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request | None
    ) -> None:
        await self._once(queue, cmd.CancelScheduled(sequence_numbers), request)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request | None
    ) -> list[ReceivedMessage]:
        session = _held(source) if source.session else None
        # In a session, the next receive repeats a cancelled one, so as not to overtake it.
        request = request if session else self._logged(request)
        command = cmd.Receive(max_messages, None, source.dead_letters, session, request=request)
        deliveries = await (await self.queue(source.queue)).receive(command, wait)
        return [received_of(delivery) for delivery in deliveries]

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request | None
    ) -> list[ReceivedMessage]:
        command = cmd.Receive(
            dead=source.dead_letters,
            session=_held(source) if source.session else None,
            deferred=sequence_numbers,
            request=self._logged(request),
        )
        deliveries = await (await self.queue(source.queue)).receive(command)
        return [received_of(delivery) for delivery in deliveries]

    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        session_id = source.session.session_id if source.session else None
        command = cmd.Peek(max_messages, from_sequence_number, source.dead_letters, session_id)
        deliveries = await (await self.queue(source.queue)).peek(command)
        return [received_of(delivery) for delivery in deliveries]

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request | None,
    ) -> None:
        tokens = [_token(message.receipt) for message in messages]
        command = cmd.Settle(tokens, settlement.action)
        if settlement.delay:
            command.delay_ms = milliseconds(settlement.delay)
        if settlement.action is Action.DEAD_LETTER:
            command.note = encode_amendment(settlement.reason, settlement.description)
        await self._once(source.queue, command, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        command = cmd.Renew([_token(message.receipt)])
        return time_of(await (await self.queue(source.queue)).run(command))

    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request | None
    ) -> SessionLock | None:
        command = cmd.AcceptSession(session_id, request=self._logged(request))
        held = await (await self.queue(queue)).accept_session(command, wait)
        if held is None:
            return None
        return SessionLock(held.key.session_id, held.key.token.hex(), time_of(held.locked_until))

    async def renew_session(self, source: Source) -> datetime:
        return time_of(await (await self.queue(source.queue)).run(cmd.RenewSession(_held(source))))

    async def close_session(self, source: Source, failed: bool, request: Request | None) -> None:
        # Closing twice is harmless, so this request need not be remembered.
        await (await self.queue(source.queue)).run(cmd.CloseSession(_held(source), failed))

    async def get_session_state(self, source: Source) -> bytes | None:
        return await (await self.queue(source.queue)).session_state(_held(source))

    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request | None
    ) -> None:
        await self._once(source.queue, cmd.SetSessionState(_held(source), state), request)

    async def list_sessions(self, queue: str, after: str | None, limit: int) -> list[str]:
        sessions = await (await self.queue(queue)).run(cmd.ListSessions(limit, after))
        return [session.session_id for session in sessions]

    async def purge(self, source: Source) -> int:
        name = await self.resolve_to_change(source.queue)
        return await self.engine.queue(name, self._actor).purge(dead=source.dead_letters)

    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        name = await self.resolve_to_change(queue)
        return await self.engine.queue(name, self._actor).redrive(message_ids)

    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage:
        return await read_history(self.engine, queue, query)

    async def queue_at(self, queue: str, time: datetime) -> PastQueue:
        past = await summary_at(self.engine, queue, time)
        return PastQueue(time_of(past.time), past.settings.definition(queue), stats_of(past))

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        return await replay_step(self.engine, queue, query, self._actor)

    async def ping(self) -> None:
        await self.engine.ping()

    async def clock_warning(self) -> str:
        await self.engine.log_clock.refresh()
        return self.engine.log_clock.warning() or ""

    async def check_room(self) -> None:
        await self.engine.disk.measure()
        self.engine.disk.check()

    async def close(self) -> None:
        """The engine is its maker's to close."""


class _InProcessProvider(EmbeddedProvider):
    """No reply gets lost on its way within a process, so most requests stay out of the log.

    The engine gives up on a commit only after trying for long to learn its fate. A retry of that
    request is then told the same, rather than risk doing it twice.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._doubts: dict[str, tuple[int, str]] = {}

    def _logged(self, request: Request | None) -> None:
        return None

    async def _once(self, queue: str, command: cmd.Command[R], request: Request | None) -> R:
        if request and (doubt := self._doubts.get(request.slot)) and doubt[0] == request.number:
            raise OutcomeUnknown(doubt[1])
        if not self.engine.is_loaded(queue):
            queue = await self.resolve(queue)
        try:
            return await self.engine.queue(queue, self._actor).run(command)
        except OutcomeUnknown as error:
            if request:
                self._doubts[request.slot] = request.number, str(error)
            raise

    async def close(self) -> None:
        await self.engine.close()


def _token(receipt: str | None) -> bytes:
    if receipt is None:
        raise InvalidArgument("a peeked message has no receipt; receive it to settle it")
    try:
        return bytes.fromhex(receipt)
    except ValueError:
        raise LockLost("the receipt is not one that this broker issued") from None


def _held(source: Source) -> cmd.SessionLock:
    if source.session is None:
        raise InvalidArgument("this call needs an accepted session")
    return cmd.SessionLock(source.session.session_id, _token(source.session.token))


def _draft(message: Message, now: int) -> cmd.NewMessage:
    content = Content(
        message.body,
        message.message_id or "",
        now,
        message.session_id,
        message.properties,
        message.correlation_id,
        message.content_type,
        message.subject,
        message.reply_to,
        None if message.ttl is None else milliseconds(message.ttl),
        0 if message.scheduled_for is None else max(1, ms_of(message.scheduled_for)),
    )
    delay_ms = milliseconds(message.delay) if message.delay else 0
    if delay_ms:
        # Once it is due, only this shows that it took its place in line late.
        content.scheduled_for = now + delay_ms
    return encode_content(content, delay_ms=delay_ms)


def _place(new_message: cmd.NewMessage, relay: Relay) -> None:
    new_message.keys = [(f"relay {relay.key}", milliseconds(relay.window))]
    new_message.detect_duplicates = relay.detect_duplicates
    new_message.enqueued_at = 0 if relay.enqueued_at is None else ms_of(relay.enqueued_at)
    new_message.deliveries = relay.deliveries_used
    new_message.deferred = relay.deferred
    if relay.dead_letter_reason is not None:
        new_message.dead_letter = encode_amendment(
            relay.dead_letter_reason, relay.dead_letter_description
        )


def received_of(delivery: Delivery) -> ReceivedMessage:
    entry, content, token = delivery.entry, delivery.content, delivery.token
    reason, description = delivery.dead_letter_reason, delivery.dead_letter_description
    if content.origin is not None and not entry.dead:
        reason, description = content.origin.reason, content.origin.description
    due = entry.due if entry.status in (SCHEDULED, DELAYED) else content.scheduled_for
    return ReceivedMessage(
        content.body,
        content.message_id,
        content.session_id,
        content.correlation_id,
        content.content_type,
        content.subject,
        content.reply_to,
        content.properties,
        entry.ttl / 1000 if entry.ttl else None,
        None,
        time_of(due) if due else None,
        entry.sequence,
        entry.deliveries,
        time_of(entry.enqueued_at),
        time_of(delivery.locked_until) if token else None,
        token.hex() if token else None,
        reason,
        description,
        "locked" if token else delivery.state,
    )


def stats_of(summary: cmd.Summary) -> QueueStats:
    return QueueStats(
        summary.active,
        summary.locked,
        summary.scheduled,
        summary.deferred,
        summary.dead_lettered,
        summary.sessions,
    )
