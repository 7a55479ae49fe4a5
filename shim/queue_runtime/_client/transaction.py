"""A transaction: steps that the client collects, and then commits in one call."""

from collections.abc import Iterable
from typing import Any, Literal, NoReturn, Self, TypeVar

from queue_runtime._client.connection import Connection
from queue_runtime._client.queue import Queue
from queue_runtime._client.receivers import (
    Receiver,
    SequenceNumbers,
    Session,
    batch_of,
    check_locked,
    dead_lettering,
    sequence_numbers_of,
    source_of,
    state_bytes,
)
from queue_runtime._client.settling import COMPLETE
from queue_runtime._client.topic import Topic
from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.failures import abandoning
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.steps import CancelStep, SendStep, SettleStep, StateStep, Step
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument

Handle = TypeVar("Handle", bound=Receiver | Topic)

Destination = Queue | Topic | str
"""What can be sent to. `destination_of` is the one place that tells the kinds apart."""


class _Buffered:
    """What a buffered call returns in place of None, so that awaiting it gets a clear error."""

    def __await__(self) -> NoReturn:
        raise InvalidArgument(
            "do not await this call: it only adds a step, which takes effect with the commit"
        )

    def __repr__(self) -> str:
        return "<buffered until the commit>"


BUFFERED: object = _Buffered()


def destination_of(connection: Connection, given: object) -> tuple[str, Queue]:
    """The destination's full name, and the handle that prepares messages for it."""
    if isinstance(given, str):
        given = Queue(connection, given, None)
    if isinstance(getattr(given, "_async", given), Topic):
        queue = _own(connection, given, Topic, "a topic")._as_queue
    else:
        queue = _own(connection, given, Queue, "a queue, a topic or the name of either")
    return source_of(queue).queue, queue


def _own(connection: Connection, given: object, kind: type[Handle], wanted: str) -> Handle:
    # A handle of `qr.sync` wraps an async one.
    handle = getattr(given, "_async", given)
    if not isinstance(handle, kind):
        raise InvalidArgument(f"expected {wanted}, not {type(given).__name__}")
    if handle._connection is not connection:
        raise InvalidArgument(f"{given!r} belongs to another client; take it from this one")
    return handle


class Transaction:
    """What `client.transaction()` returns. Its methods are not awaited: each adds a step.

    Leaving `async with` commits every step, or raises and does nothing. An exception inside the
    block discards the steps.
    """

    def __init__(self, connection: Connection) -> None:
        connection.capabilities.require("transactions")
        self._connection = connection
        self._steps: list[Step] = []
        self._items = 0
        self._in_sessions: list[tuple[Session, Settlement]] = []
        self._stage: Literal["new", "open", "ended"] = "new"
        self._results: list[SendResult] | None = None

    def __repr__(self) -> str:
        return f"<Transaction {self._stage if self._results is None else 'committed'}>"

    async def __aenter__(self) -> Self:
        self._begin()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        steps, self._steps, self._stage = self._steps, [], "ended"
        if kind is not None:
            return
        if not steps:
            self._results = []
            return
        provider = await self._connection.provider()
        for session, _settlement in self._in_sessions:
            await session._progress.before_settling()
        try:
            with self._connection.requests.borrow() as request:
                self._results = await provider.transact(steps, request)
        finally:
            for session, settlement in self._in_sessions:
                session._progress.after_settling(settlement)

    def __enter__(self) -> NoReturn:
        raise InvalidArgument("write `async with client.transaction() as tx`")

    def __exit__(self, *_: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    def __await__(self) -> NoReturn:
        self.__enter__()

    @property
    def results(self) -> list[SendResult]:
        """After the commit: one result for each message sent, in the order of sending."""
        if self._results is None:
            raise InvalidArgument("a transaction has results only once it has committed")
        return self._results

    def send(self, queue: Destination, message: Message | bytes | str) -> object:
        """Send a message, as it is now."""
        name, handle = destination_of(self._connection, queue)
        return self._add(SendStep(name, [handle._prepared(message)]), 1)

    def send_batch(self, queue: Destination, messages: Iterable[Message | bytes | str]) -> object:
        name, handle = destination_of(self._connection, queue)
        batch = handle._prepared_batch(messages)
        return self._add(SendStep(name, batch), len(batch))

    def cancel_scheduled(self, queue: Destination, sequence_numbers: SequenceNumbers) -> object:
        """Withdraw messages that are not yet due."""
        name, _ = destination_of(self._connection, queue)
        numbers = sequence_numbers_of(sequence_numbers)
        return self._add(CancelStep(name, numbers), len(numbers))

    def complete(self, receiver: Receiver, message: ReceivedMessage) -> object:
        """`receiver` is the queue, dead letters or session that the message came from."""
        return self._settle(receiver, [message], COMPLETE)

    def complete_batch(self, receiver: Receiver, messages: Iterable[ReceivedMessage]) -> object:
        return self._settle(receiver, batch_of("messages", messages), COMPLETE)

    def abandon(
        self,
        receiver: Receiver,
        message: ReceivedMessage,
        delay: Duration = 0,
        reason: str | BaseException | None = None,
    ) -> object:
        return self._settle(receiver, [message], abandoning(delay, reason))

    def release(self, receiver: Receiver, message: ReceivedMessage) -> object:
        return self._settle(receiver, [message], Settlement(Action.RELEASE))

    def dead_letter(
        self,
        receiver: Receiver,
        message: ReceivedMessage,
        reason: str,
        description: str | None = None,
    ) -> object:
        return self._settle(receiver, [message], dead_lettering(reason, description))

    def defer(self, receiver: Receiver, message: ReceivedMessage) -> object:
        return self._settle(receiver, [message], Settlement(Action.DEFER))

    def set_state(self, session: Session, state: bytes | str | None) -> object:
        """Replace a held session's state. None clears it."""
        held = _own(self._connection, session, Session, "an accepted session")
        return self._add(StateStep(source_of(held), state_bytes(state)), 1)

    def _begin(self) -> None:
        if self._stage != "new":
            raise InvalidArgument("a transaction is used once; call client.transaction() again")
        self._stage = "open"

    def _settle(self, receiver: object, messages: list[Any], settlement: Settlement) -> object:
        wanted = "the queue, dead letters or session that the message came from"
        own = _own(self._connection, receiver, Receiver, wanted)
        for message in messages:
            check_locked(message)
        receipts = [message.receipt for message in messages]
        self._add(SettleStep(source_of(own), receipts, settlement, messages), len(messages))
        if messages and isinstance(own, Session):
            self._in_sessions.append((own, settlement))
        return BUFFERED

    def _add(self, step: Step, items: int) -> object:
        if self._stage == "new":
            raise InvalidArgument(
                "the transaction has not begun: write `async with client.transaction() as tx`, "
                "or `with` on a sync client"
            )
        if self._stage == "ended":
            raise InvalidArgument("the transaction has ended; call client.transaction() again")
        if self._items + items > MAX_BATCH_MESSAGES:
            raise InvalidArgument(
                f"a transaction takes at most {MAX_BATCH_MESSAGES:,} sends, settlements and "
                "other changes"
            )
        if items:
            self._items += items
            append_step(self._steps, step)
        return BUFFERED


def append_step(steps: list[Step], step: Step) -> None:
    """Neighbouring sends to one queue become one step, which the broker decides as a batch."""
    last = steps[-1] if steps else None
    if isinstance(step, SendStep) and isinstance(last, SendStep) and last.queue == step.queue:
        last.messages += step.messages
    else:
        steps.append(step)
