"""Finds what one queue stores of a message or a session, and where it sent copies."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from queue_runtime._model.limits import MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MIB
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import Describe, Peek
from queue_runtime_broker.core.tokens import session_hash
from queue_runtime_broker.engine.content import Content, decode_content
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.log import events_of, mark_of
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.sessions import members_of
from queue_runtime_broker.store.protocol import LogRow

_ALL = 2**63 - 1
_READ_BYTES = 4 * MIB
_ROWS_AT_ONCE = 200


class Selection(NamedTuple):
    """Exactly one of the two is set."""

    message_id: str | None
    session_id: str | None

    def matches(self, content: Content) -> bool:
        if self.session_id is None:
            return content.message_id == self.message_id
        return content.session_id == self.session_id


@dataclass(slots=True)
class Departures:
    """Where some messages of a queue went, by the name of each queue that they went to."""

    moved: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """Their sequence numbers in the queue that they left."""
    copies: dict[str, dict[int, bytes]] = field(default_factory=lambda: defaultdict(dict))
    """The sequence number of each copy that a topic made, and the id of the commit that made it."""


def batches_of(numbers: Sequence[int]) -> Iterator[Sequence[int]]:
    for start in range(0, len(numbers), MAX_BATCH_MESSAGES):
        yield numbers[start : start + MAX_BATCH_MESSAGES]


class Search:
    """Each call of `advance` goes on from where the last one ended."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._position: int | None = None
        self._last_number = 0

    async def advance(self, log: QueueLog) -> list[int]:
        """Stored numbers, some of which may be erased already. A negative one is a state."""
        message_id, session_id = self._selection
        if session_id is None:
            return await with_id(log, message_id or "")
        if log.queue.settings.sessions:
            return await self._in_log(log, session_id)
        return await self._in_bodies(log)

    async def _in_log(self, log: QueueLog, session_id: str) -> list[int]:
        found: list[int] = []
        if self._position is None or self._position < log.base:
            replica = await log.replica_before(log.base, ("members", "dead", "sessions"))
            found += await members_of(replica.state, session_id)
            if session := replica.state.sessions.get(session_hash(session_id)):
                found.append(session.state_number)
            self._position = replica.head.position
        encoded_id = msgspec.json.encode(session_id)
        async for row in log.rows(self._position, log.head):
            for event in events_of(row) if encoded_id in row.events else ():
                if isinstance(event, ev.Sent):
                    sent = enumerate(event.messages, event.first)
                    found += (number for number, each in sent if each.session == session_id)
                elif isinstance(event, ev.SessionStateSet) and event.session == session_id:
                    found.append(event.number)
        self._position = log.head
        return list(filter(None, found))

    async def _in_bodies(self, log: QueueLog) -> list[int]:
        """The log of a topic, or of a queue without sessions, holds no session ids."""
        found: list[int] = []
        end = (await log.engine.queue(log.queue.name).run(Describe())).next_sequence
        while numbers := await log.store.body_numbers(
            log.stream, self._last_number, end, MAX_BATCH_MESSAGES
        ):
            found += [
                n async for n, each in contents(log, numbers) if self._selection.matches(each)
            ]
            self._last_number = numbers[-1]
        return found


async def with_id(log: QueueLog, message_id: str) -> list[int]:
    return await log.store.find_messages(log.stream, message_id, _ALL)


async def contents(log: QueueLog, numbers: Sequence[int]) -> AsyncIterator[tuple[int, Content]]:
    """Those of the messages that can be read, a few megabytes at a time."""
    pacer = Pacer()
    for step in batches_of(numbers):
        labels = await log.store.read_labels(log.stream, step)
        while labels:
            batch, size = [], 0
            while labels and size < _READ_BYTES:
                label = labels.pop()
                batch.append(label.number)
                size += label.size
            payloads = await read_payloads(log.store, log.stream, batch)
            for (number, revision), payload in payloads.items():
                if not revision:
                    yield number, decode_content(payload)
            await pacer.throttle()


async def not_erased(log: QueueLog, numbers: Collection[int]) -> list[int]:
    """Those that have data, or that are still in the queue although their data is lost."""
    left: set[int] = set()
    for number in numbers:
        if number < 0:
            left.update(await log.store.body_numbers(log.stream, number - 1, number + 1, 1))
    queue = log.engine.queue(log.queue.name)
    for step in batches_of([number for number in numbers if number > 0]):
        left.update(
            each.number for each in await log.store.read_labels(log.stream, step) if each.size
        )
        if empty := [number for number in step if number not in left]:
            for dead in (False, True):
                everything = len(empty) * MAX_BATCH_BYTES
                peek = Peek(len(empty), dead=dead, sequences=empty, max_bytes=everything)
                left.update(ref.entry.sequence for ref in await queue.run(peek))
    return sorted(left)


async def departures_of(log: QueueLog, numbers: Collection[int]) -> Departures:
    found = Departures()
    async for row in _rows_about(log, numbers):
        departs = b'"moved"' in row.events or b'"published"' in row.events
        for event in events_of(row) if departs else ():
            if isinstance(event, ev.Removed) and event.to is not None:
                for number in event.sequences:
                    if number in numbers:
                        found.moved[event.to].append(number)
            elif isinstance(event, ev.Published):
                for routed in event.routed:
                    for number, copy in zip(routed.sequences, routed.copies, strict=False):
                        if number in numbers:
                            found.copies[routed.queue][copy] = row.commit_id
    return found


async def made_by(log: QueueLog, commits: dict[int, bytes]) -> list[int]:
    """Those of a topic's copies that their commits sent here.

    Any other number is that of a duplicate's original, or from an earlier queue of this name.
    """
    made: list[int] = []
    commit_ids = set(commits.values())
    async for row in _rows_about(log, commits):
        for event in events_of(row) if row.commit_id in commit_ids else ():
            if isinstance(event, ev.Sent):
                sent = range(event.first, event.first + len(event.messages))
                made += (number for number in sent if commits.get(number) == row.commit_id)
    return made


async def forwarded(source: QueueLog, numbers: Collection[int], target: QueueLog) -> list[int]:
    """The sequence numbers that these messages got when they were forwarded to `target`."""
    found = []
    for message_id in sorted(set((await source.message_ids(source.stream, numbers)).values())):
        async for number, content in contents(target, await with_id(target, message_id)):
            origin = content.origin
            if origin and origin.queue == source.queue.name and origin.sequence in numbers:
                found.append(number)
    return found


async def _rows_about(log: QueueLog, numbers: Collection[int]) -> AsyncIterator[LogRow]:
    pacer = Pacer()
    for mark in sorted({mark_of(number) for number in numbers if number > 0}):
        start = 0
        while rows := await log.store.read_marked(log.stream, mark, start, _ROWS_AT_ONCE):
            for row in rows:
                yield row
            start = rows[-1].position + 1
            await pacer.throttle()
