"""Sending completed messages again, in the order in which they were first sent.

A cursor holds the stretch of log, the next sequence number and a random name for the run. So any
server can take the next step, and a repeated step is a repeated request, which sends nothing twice.
"""

import secrets
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from queue_runtime._model.history import Replayed, ReplayQuery, ReplayStep
from queue_runtime._model.limits import MIB
from queue_runtime._providers.protocol import Request
from queue_runtime.errors import DataDamaged, InvalidArgument, MessageTooLarge
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import NewMessage, Send
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.content import decode_content, encode_content
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.log import events_of
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.workspace import workspace_of

STEP_MESSAGES = 250
STEP_BYTES = 8 * MIB

_BUCKET_SHIFT = 12
_CLUES = (b'"completed"', b'"removed"', b'"dead_lettered"', b'"redriven"')


async def replay_step(engine: Engine, queue: str, query: ReplayQuery, actor: str) -> ReplayStep:
    log = await QueueLog.of(engine, queue)
    target = log.queue if query.to is None else (await QueueLog.of(engine, query.to)).queue
    if query.cursor is None:
        return await _begin(log, query)
    after, last, until, start, run = log.read_cursor(query.cursor, 5)
    if not after <= last <= log.head or until > log.now + 86_400_000:
        raise InvalidArgument("the cursor is not one that this call returned")

    workspace, key = workspace_of(engine), (log.stream, after, last)
    if (completed := workspace.take(key)) is None:
        async with workspace.turn():
            completed = await _completed_between(log, after, last)
    workspace.keep(key, completed)

    first = bisect_left(completed, start)
    numbers = await _within_a_step(log, completed[first : first + STEP_MESSAGES])
    new_messages = await _drafts(log, numbers, query.session_id, engine.now())
    for new_message in new_messages.values():
        _check_fit(new_message, target.name, target.settings)
    if new_messages and not query.dry_run:
        send = Send(list(new_messages.values()), request=Request(f"replay {run:x}", start))
        await engine.queue(target.name, actor).run(send)
    messages = [
        Replayed(n, new_message.message_id, new_message.session_id)
        for n, new_message in new_messages.items()
    ]
    if first + len(numbers) == len(completed):
        return ReplayStep(messages, log.time_of(until), None)
    cursor = log.cursor(after, last, until, numbers[-1] + 1, run)
    return ReplayStep(messages, log.time_of(until), cursor)


async def _begin(log: QueueLog, query: ReplayQuery) -> ReplayStep:
    after = await log.position_before(query.since)
    until = log.now if query.until is None else max(0, min(log.ms_of(query.until), log.now))
    last = max(after, log.head if query.until is None else await log.position_at(until))
    cursor = log.cursor(after, last, until, query.from_sequence_number, secrets.randbits(63))
    return ReplayStep([], log.time_of(until), cursor)


async def _completed_between(log: QueueLog, after: int, last: int) -> Sequence[int]:
    """Ascending. Completing a dead letter only discards it, so those are left out."""
    replica = await log.replica_before(after, ("dead",))
    died: dict[int, bool] = {}
    # Small buckets keep eight bytes a message, and each sorts within a turn of the event loop.
    buckets: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def was_dead(sequence: int) -> bool:
        return died.pop(sequence) if sequence in died else bool(replica.state.find(sequence))

    async for row in log.rows(replica.head.position, last):
        for event in events_of(row) if any(clue in row.events for clue in _CLUES) else ():
            if isinstance(event, ev.DeadLettered | ev.Redriven):
                died.update(dict.fromkeys(event.sequences, isinstance(event, ev.DeadLettered)))
            elif isinstance(event, ev.Completed | ev.Removed):
                counts = isinstance(event, ev.Completed) or event.cause == "consumed"
                for sequence in event.sequences:
                    if not was_dead(sequence) and counts and row.position > after:
                        buckets[sequence >> _BUCKET_SHIFT].append(sequence)
    completed, pacer = array("q"), Pacer()
    for bucket in sorted(buckets):
        completed.extend(sorted(buckets.pop(bucket)))
        await pacer.throttle()
    return completed


async def _within_a_step(log: QueueLog, numbers: Sequence[int]) -> Sequence[int]:
    sizes = {label.number: label.size for label in await log.store.read_labels(log.stream, numbers)}
    total = 0
    for count, number in enumerate(numbers):
        total += sizes.get(number, 0)
        if count and total > STEP_BYTES:
            return numbers[:count]
    return numbers


async def _drafts(
    log: QueueLog, numbers: Sequence[int], session_id: str | None, now: int
) -> dict[int, NewMessage]:
    payloads = await read_payloads(log.store, log.stream, numbers)
    new_messages = {}
    for number in numbers:
        if (payload := payloads.get((number, 0))) is None:
            raise DataDamaged(
                f"the body of message {number} in queue {log.queue.name!r} is pruned or damaged"
            )
        content = decode_content(payload)
        if session_id is None or content.session_id == session_id:
            content.sent_at, content.scheduled_for, content.origin = now, 0, None
            new_messages[number] = encode_content(content, detect_duplicates=False)
            # The protocol that sent it counted its properties in its own way, and they fitted.
            most = max(len(content.body), log.queue.settings.max_message_bytes)
            new_messages[number].size = min(new_messages[number].size, most)
    return new_messages


def _check_fit(message: NewMessage, queue: str, settings: Settings) -> None:
    """What the send would refuse, so that a dry run finds it too."""
    if settings.sessions and message.session_id is None:
        raise InvalidArgument(
            f"queue {queue!r} has sessions, and message {message.message_id!r} has no session_id"
        )
    if message.size > settings.max_message_bytes:
        raise MessageTooLarge(
            f"message {message.message_id!r} is {message.size:,} bytes; "
            f"the max_message_bytes of queue {queue!r} is {settings.max_message_bytes:,}"
        )
