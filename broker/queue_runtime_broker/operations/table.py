"""The table of operations: the `@entry` methods of `BrokerOperations`, here and in `topics.py`.

The embedded provider, the console, and the native socket and HTTP API call them. The SQS and
Service Bus front ends do not: they build the core's commands themselves.

A new operation goes in four files. Declare it on `Provider` in the shim's `_providers/protocol.py`,
with an unused code; retries, encryption, tracing and the socket follow from its signature. Add an
`@entry` method here, which names its right and HTTP route, checks the arguments and runs an engine
command. Then give the client a method, and list that in `sync.py`. If no command does what it
needs, declare one beside its decision in `core/decisions/`, which makes five files.

An operation with message bodies needs more: `EncryptingProvider` must encrypt them, and its JSON
needs a route in `frontends/native/routes.py`. A cloud provider overrides the member, or inherits
the body of the declaration.
"""

from collections.abc import Coroutine, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from queue_runtime._model import validation
from queue_runtime._model.arguments import Relay, Request, SessionLock, Settlement, Source
from queue_runtime._model.broker_capabilities import BROKER_CAPABILITIES, AfterUpgrade
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, QueueStats, differences_from
from queue_runtime._model.history import (
    HistoryPage,
    HistoryQuery,
    PastQueue,
    ReplayQuery,
    ReplayStep,
)
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._model.steps import CancelStep, SendStep, Step
from queue_runtime._protocols.native.values import refuse_unknown_settings
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.administration import Purge, Redrive
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.commit.loading import no_such_queue
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.engine.outbox_health import outbox_health
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.engine.turns import in_turns
from queue_runtime_broker.history.erasure import Erasure
from queue_runtime_broker.history.erasure_search import Selection
from queue_runtime_broker.history.reading import read_history
from queue_runtime_broker.history.replay import read_sent, replay_step
from queue_runtime_broker.history.travel import summary_at
from queue_runtime_broker.operations import decoding, queue_details
from queue_runtime_broker.operations.entries import entry
from queue_runtime_broker.operations.replies import messages_of, send_results, stats_of
from queue_runtime_broker.operations.topics import TopicOperations
from queue_runtime_broker.times import time_of

R = TypeVar("R")

_MAX_KEPT_HANDLES = 1_000
_AT_LEVEL_1 = AfterUpgrade(BROKER_CAPABILITIES.provider, limits=BROKER_CAPABILITIES.limits)


class BrokerOperations(TopicOperations):
    """`actor` names the caller in the log. Rights are checked by the native front end."""

    def __init__(
        self, engine: Engine, actor: str = "embedded", reply_quota: Quota | None = None
    ) -> None:
        self.engine = engine
        self._actor = actor
        self._reply_quota = reply_quota
        self._handles: dict[str, QueueHandle] = {}

    @property
    def capabilities(self) -> Capabilities:
        return _AT_LEVEL_1 if self.engine.store.format_level == 1 else BROKER_CAPABILITIES

    async def resolve_to_change(self, name: str) -> str:
        await self._require_topics_for(name)
        return await self.engine.directory.resolve_to_change(name, Dialect.NATIVE)

    async def queue(self, name: str) -> QueueHandle:
        """With no exact match, `orders` reaches the SQS queue `orders.fifo`."""
        if not self.engine.is_loaded(name):
            await self._require_topics_for(name)
            name = await self.engine.directory.resolve(name, Dialect.NATIVE)
        if (handle := self._handles.get(name)) is None:
            if len(self._handles) >= _MAX_KEPT_HANDLES:
                self._handles.clear()
            handle = self._handles[name] = self.engine.queue(name, self._actor, self._reply_quota)
        return handle

    async def _require_topics_for(self, name: str) -> None:
        if names.is_topic(name):
            await self.engine.store.require_level(2, "topics")

    async def _queue_of_step(self, step: Step) -> str:
        """A send may give a topic's plain name. It means the topic only if no queue has it."""
        try:
            return (await self.queue(step.queue)).name
        except QueueNotFound:
            topic = names.with_topic_prefix(step.queue)
            sends = isinstance(step, SendStep | CancelStep)
            if sends and (found := await self.engine.directory.find(topic, Dialect.NATIVE)):
                return found.name
            raise

    async def _run(self, queue: str, command: cmd.Command[R]) -> R:
        return await (await self.queue(queue)).run(command)

    async def _run_once(self, queue: str, command: cmd.Command[R], request: Request | None) -> R:
        """Run the command unless `request` is a retry, which gets the first attempt's outcome."""
        command.request = request
        return await (await self.queue(queue)).run(command)

    def _recorded(self, request: Request | None) -> Request | None:
        """The request under which the log records the outcome of a call that takes locks."""
        return request

    # Queues

    @entry("manage")
    async def create_queue(self, definition: QueueDefinition) -> None:
        await self._create(definition, Settings().with_definition(definition))

    @entry("manage")
    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        """The queues that `details` name must exist."""
        targets = await self._linked(details.dead_letter_queue, details.forward_to)
        settings = queue_details.settings_with(definition, details, *targets)
        await self._create(settings.definition(definition.name), settings)

    @entry(None)
    async def get_queue_details(self, queue: str) -> QueueDetails:
        if info := await self.engine.directory.find(queue, Dialect.NATIVE):
            if info.settings.is_topic:
                return await self._topic_details(info)
            if info.settings.topic:
                return await self._subscription_details(info.settings.topic, info)
            return queue_details.details_of(info.settings)
        raise no_such_queue(queue)

    async def _create(self, definition: QueueDefinition, settings: Settings) -> None:
        name = definition.name
        existing = await self.engine.directory.find(name, Dialect.NATIVE)
        if existing is None:
            try:
                await self.engine.create_queue(name, settings, self._actor)
                return
            except QueueExists:
                if (existing := await self.engine.directory.find(name, Dialect.NATIVE)) is None:
                    raise
        if differences := differences_from(definition, existing.settings.definition(name)):
            raise QueueExists(f"queue {existing.name!r} exists with other settings: {differences}")
        await self.engine.directory.adopt(name, existing, self._actor)

    @entry("manage")
    async def update_queue(self, definition: QueueDefinition) -> None:
        await self.engine.update_queue(
            await self.resolve_to_change(definition.name),
            lambda settings: settings.with_definition(definition),
            self._actor,
        )

    @entry("manage")
    async def change_queue(self, queue: str, settings: dict[str, Any]) -> QueueDefinition:
        refuse_unknown_settings(settings)
        if settings.get("name", queue) != queue:
            raise InvalidArgument(f"name must be {queue!r} or left out")
        info = await self.engine.update_queue(
            await self.resolve_to_change(queue),
            lambda old: old.with_definition(replace(old.definition(queue), **settings)),
            self._actor,
        )
        return info.settings.definition(queue)

    @entry("manage")
    async def delete_queue(self, queue: str) -> None:
        await self.engine.delete_queue(await self.resolve_to_change(queue), self._actor)

    @entry(None)
    async def get_queue(self, queue: str) -> QueueDefinition:
        if info := await self.engine.directory.find(queue, Dialect.NATIVE):
            return info.settings.definition(queue)
        raise no_such_queue(queue)

    @entry(None, large_reply=True)
    async def list_queues(self) -> list[QueueDefinition]:
        queues = await self.engine.list_queues()
        return [info.settings.definition(info.name) async for info in in_turns(queues)]

    @entry(None, route="GET stats")
    async def stats(self, queue: str) -> QueueStats:
        """Count a queue's messages in each state."""
        return stats_of(await self._run(queue, cmd.Describe()))

    @entry("manage", route="POST purge")
    async def purge(self, source: Source, state: str | None = None) -> int:
        """Remove a queue's messages, only those in one `state`, or its dead letters."""
        statuses = None if state is None else decoding.statuses_of(state, source)
        queue = self.engine.queue(await self.resolve_to_change(source.queue), self._actor)
        if statuses is not None:
            return await queue.purge_by_status(statuses)
        return await queue.purge(dead=source.dead_letters)

    @entry("manage")
    async def purge_state(self, queue: str, state: str) -> int:
        return await self.purge(Source(queue), state)

    @entry("manage")
    async def purge_selected(self, queue: str, sequence_numbers: Sequence[int]) -> int:
        decoding.check_sequence_numbers(sequence_numbers)
        name = await self.resolve_to_change(queue)
        return await self._run(name, Purge(dead=True, sequences=sequence_numbers))

    @entry("manage")
    async def redrive_selected(self, queue: str, sequence_numbers: Sequence[int]) -> int:
        decoding.check_sequence_numbers(sequence_numbers)
        name = await self.resolve_to_change(queue)
        return len(await self._run(name, Redrive(sequences=sequence_numbers)))

    @entry("manage", route="POST erase")
    async def erase(
        self, queue: str, message_id: str | None = None, session_id: str | None = None
    ) -> int:
        """Erase a message or a session for good, with its history's content and its copies."""
        validation.one_id(message_id, session_id)
        name = await self.resolve_to_change(queue)
        if await self.engine.find_queue(name) is None:
            raise no_such_queue(queue)
        selection = Selection(message_id, session_id)
        return await Erasure(self.engine, selection, self._actor, self.may_manage).run(name)

    def may_manage(self, queue: str) -> bool:
        return True

    @entry("manage")
    async def redrive(self, queue: str, message_ids: Sequence[str] | None) -> int:
        for message_id in message_ids or ():
            decoding.check_id("a message id", message_id)
        name = await self.resolve_to_change(queue)
        return await self.engine.queue(name, self._actor).redrive(message_ids)

    # Messages

    @entry("send")
    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request | None,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        command = decoding.send_command(messages, relays, self.engine.now())
        return send_results(command, await self._run_once(queue, command, request))

    @entry("send", route="POST cancel-scheduled")
    async def cancel_scheduled(
        self, queue: str, sequence_numbers: Sequence[int], request: Request | None
    ) -> None:
        """Remove scheduled messages before they are due."""
        decoding.check_sequence_numbers(sequence_numbers)
        await self._run_once(queue, cmd.CancelScheduled(sequence_numbers), request)

    @entry("listen", locks=True)
    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request | None
    ) -> list[ReceivedMessage]:
        """The client checks the count and the wait, and so does the native front end."""
        session = decoding.session_lock(source) if source.session else None
        # In a session, the next receive repeats a cancelled one, so it is always recorded.
        request = request if session else self._recorded(request)
        command = cmd.Receive(max_messages, None, source.dead_letters, session, request=request)
        deliveries = await (await self.queue(source.queue)).receive(command, wait)
        return messages_of(deliveries, source)

    @entry("listen", locks=True)
    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request | None
    ) -> list[ReceivedMessage]:
        decoding.check_sequence_numbers(sequence_numbers)
        command = cmd.Receive(
            dead=source.dead_letters,
            session=decoding.session_lock(source) if source.session else None,
            deferred=sequence_numbers,
            request=self._recorded(request),
        )
        deliveries = await (await self.queue(source.queue)).receive(command)
        return messages_of(deliveries, source)

    @entry("listen", large_reply=True)
    async def peek(
        self, source: Source, max_messages: int, from_sequence_number: int
    ) -> list[ReceivedMessage]:
        decoding.check_source(source)
        decoding.check_count("max_messages", max_messages)
        validation.whole_number(
            "from_sequence_number", from_sequence_number, 0, decoding.MAX_SEQUENCE_NUMBER
        )
        session_id = source.session.session_id if source.session else None
        command = cmd.Peek(max_messages, from_sequence_number, source.dead_letters, session_id)
        deliveries = await (await self.queue(source.queue)).peek(command)
        return messages_of(deliveries, source)

    @entry("listen", name="settle")
    def settle_receipts(
        self,
        source: Source,
        receipts: Sequence[str | None],
        settlement: Settlement,
        request: Request | None,
    ) -> Coroutine[Any, Any, None]:
        decoding.check_source(source)
        command = decoding.settle_command(receipts, settlement, self.engine.now())
        return self._run_once(source.queue, command, request)

    @entry("listen", name="renew")
    async def renew_receipt(self, source: Source, receipt: str | None) -> datetime:
        decoding.check_source(source)
        return time_of(await self._run(source.queue, cmd.Renew([decoding.lock_token(receipt)])))

    # Sessions

    @entry("listen", locks=True)
    async def accept_session(
        self, queue: str, session_id: str | None, wait: float, request: Request | None
    ) -> SessionLock | None:
        decoding.check_id("session_id", session_id)
        decoding.check_wait(wait)
        command = cmd.AcceptSession(session_id, request=self._recorded(request))
        held = await (await self.queue(queue)).accept_session(command, wait)
        if held is None:
            return None
        return SessionLock(held.key.session_id, held.key.token.hex(), time_of(held.locked_until))

    @entry("listen")
    async def renew_session(self, source: Source) -> datetime:
        command = cmd.RenewSession(decoding.session_lock(source))
        return time_of(await self._run(source.queue, command))

    @entry("listen")
    async def close_session(self, source: Source, failed: bool, request: Request | None) -> None:
        # Closing twice is harmless, so this request need not be recorded.
        await self._run(source.queue, cmd.CloseSession(decoding.session_lock(source), failed))

    @entry("listen", large_reply=True)
    async def get_session_state(self, source: Source) -> bytes | None:
        session = decoding.session_lock(source)
        return await (await self.queue(source.queue)).session_state(session)

    @entry("listen")
    async def set_session_state(
        self, source: Source, state: bytes | None, request: Request | None
    ) -> None:
        command = cmd.SetSessionState(decoding.session_lock(source), state)
        await self._run_once(source.queue, command, request)

    @entry("listen", large_reply=True)
    async def list_sessions(
        self, queue: str, after: str | None, limit: int, halted: bool = False
    ) -> list[str]:
        decoding.check_count("limit", limit)
        decoding.check_id("after", after)
        sessions = await self._run(queue, cmd.ListSessions(limit, after, halted=halted))
        return [session.session_id for session in sessions]

    # Transactions

    @entry(None)
    async def transact(self, steps: Sequence[Step], request: Request | None) -> list[SendResult]:
        """Each step needs its own right. The request is recorded even when embedded, so that a
        retry after `OutcomeUnknown` learns the outcome."""
        if not steps:
            return []
        now = self.engine.now()
        commands = [
            cmd.Step(await self._queue_of_step(step), decoding.step_command(step, now))
            for step in steps
        ]
        transaction = cmd.Transaction(commands, request=request)
        replies = await self.engine.transact(transaction, self._actor)
        results = []
        for (_, command), reply in zip(commands, replies, strict=True):
            if isinstance(command, cmd.Send):
                results += send_results(command, reply)
        return results

    # History

    @entry("listen", large_reply=True)
    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage:
        return await read_history(self.engine, queue, query, self.covers)

    @entry("listen")
    async def queue_at(self, queue: str, time: datetime) -> PastQueue:
        validation.aware_time("time", time)
        past = await summary_at(self.engine, queue, time)
        return PastQueue(time_of(past.time), past.settings.definition(queue), stats_of(past))

    @entry("manage", large_reply=True)
    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep:
        return await replay_step(self.engine, queue, query, self._actor)

    @entry("manage", large_reply=True)
    async def read_sent(self, queue: str, sequence_numbers: Sequence[int]) -> list[ReceivedMessage]:
        decoding.check_sequence_numbers(sequence_numbers)
        return await read_sent(self.engine, queue, sequence_numbers)

    # Health

    @entry(None)
    async def ping(self) -> None:
        await self.engine.ping()

    @entry(None)
    async def clock_warning(self) -> str:
        await self.engine.log_clock.refresh()
        return self.engine.log_clock.warning() or ""

    @entry(None)
    async def outbox_health(self) -> list[OutboxHealth]:
        return await outbox_health(self.engine.store)

    @entry(None)
    async def check_room(self) -> None:
        await self.engine.disk.measure()
        self.engine.disk.check()
