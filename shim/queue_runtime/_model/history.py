"""History queries and their results, and the methods of a provider that supports `history`."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Protocol

from queue_runtime._model import validation
from queue_runtime._model.definitions import QueueDefinition, QueueStats, checked_queue_name
from queue_runtime._model.limits import MAX_ID_LENGTH
from queue_runtime.errors import ConnectionFailed, InvalidArgument, QueueError

_MAX_CURSOR_LENGTH = 200


@dataclass(slots=True)
class HistoryEvent:
    """One thing that happened. `protocol` and `key` are None if the broker itself did it."""

    time: datetime
    type: str
    protocol: str | None = None
    key: str | None = None
    sequence_number: int | None = None
    message_id: str | None = None
    session_id: str | None = None
    until: datetime | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class HistoryPage:
    """Events in order. Pass `cursor` to go on; `more` is false once the log's end is reached."""

    events: list[HistoryEvent]
    cursor: str
    more: bool


@dataclass(frozen=True, slots=True)
class PastQueue:
    """A queue's settings and counts as they were at `time`."""

    time: datetime
    definition: QueueDefinition
    stats: QueueStats


@dataclass(frozen=True, slots=True)
class HistoryQuery:
    """The events of one message, of one session, or with neither of the whole queue."""

    message_id: str | None = None
    session_id: str | None = None
    since: datetime | None = None
    cursor: str | None = None

    def __post_init__(self) -> None:
        if self.message_id is not None and self.session_id is not None:
            raise InvalidArgument("give a message id or a session id, not both")
        _check_texts(self.cursor, message_id=self.message_id, session_id=self.session_id)
        if self.since is not None:
            validation.aware_time("since", self.since)


@dataclass(frozen=True, slots=True)
class ReplayQuery:
    """One step of a replay.

    The first step has no cursor and sends nothing: it only fixes the range of messages, so that
    every step can be retried.
    """

    since: datetime
    until: datetime | None = None
    session_id: str | None = None
    to: str | None = None
    dry_run: bool = False
    from_sequence_number: int = 0
    cursor: str | None = None

    def __post_init__(self) -> None:
        validation.aware_time("since", self.since)
        if self.until is not None and validation.aware_time("until", self.until) < self.since:
            raise InvalidArgument("until is earlier than since")
        if self.to is not None:
            checked_queue_name(self.to)
        validation.flag("dry_run", self.dry_run)
        validation.whole_number("from_sequence_number", self.from_sequence_number, 0, 2**63 - 1)
        _check_texts(self.cursor, session_id=self.session_id)


@dataclass(frozen=True, slots=True)
class Replayed:
    """A message that was sent again, with the sequence number that it first had."""

    sequence_number: int
    message_id: str
    session_id: str | None


@dataclass(frozen=True, slots=True)
class ReplayStep:
    """One batch of a replay, and the time at which the whole replay ends."""

    messages: list[Replayed]
    until: datetime
    cursor: str | None
    """None after the last step."""
    still_encrypted: int | None = None
    """How many of `messages` keep their old ciphertext. None if the server is too old to say."""


class HistoryProvider(Protocol):
    async def read_history(self, queue: str, query: HistoryQuery) -> HistoryPage: ...

    async def queue_at(self, queue: str, time: datetime) -> PastQueue: ...

    async def replay(self, queue: str, query: ReplayQuery) -> ReplayStep: ...


def _check_texts(cursor: str | None, **ids: str | None) -> None:
    if cursor is not None:
        validation.text("cursor", cursor, _MAX_CURSOR_LENGTH)
    for name, value in ids.items():
        if value is not None:
            validation.text(name, value, MAX_ID_LENGTH)


async def pages(
    provider: HistoryProvider, queue: str, query: HistoryQuery
) -> AsyncIterator[HistoryPage]:
    while True:
        yield (page := await provider.read_history(queue, query))
        if not page.more:
            return
        query = replace(query, cursor=page.cursor)


async def replay_steps(
    provider: HistoryProvider, queue: str, query: ReplayQuery
) -> AsyncIterator[ReplayStep]:
    """Run a replay to its end. An error says how far it got."""
    step = await provider.replay(queue, query)
    count = last = 0
    while step.cursor is not None:
        try:
            step = await provider.replay(queue, replace(query, cursor=step.cursor))
        except QueueError as error:
            if query.dry_run or not count:
                raise
            doubt = ", and perhaps one more batch" if isinstance(error, ConnectionFailed) else ""
            raise type(error)(
                f"{str(error).rstrip('.')}. The replay had sent {count:,}{doubt}: go on from "
                f"sequence number {last + 1}, until {step.until.isoformat(timespec='milliseconds')}"
            ) from error
        if step.messages:
            count, last = count + len(step.messages), step.messages[-1].sequence_number
            yield step
