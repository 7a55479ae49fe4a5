"""Sends completed messages again, in the order in which they were first sent.

A replay goes in steps. Its cursor holds the range of the log, the next sequence number and a
random run id, so any server can take the next step. A repeated step has the same request id as
the first attempt, and so sends nothing twice.
"""

import secrets
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from queue_runtime._crypto.envelope import is_encrypted
from queue_runtime._model.arguments import Request
from queue_runtime._model.history import Replayed, ReplayQuery, ReplayStep
from queue_runtime._model.limits import MIB
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import DataDamaged, InvalidArgument, MessageNotFound, MessageTooLarge
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import NewMessage, Send
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.content import Content, decode_content, encode_content
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.log import events_of
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.long_reads import long_reads_of
from queue_runtime_broker.times import time_of

STEP_MESSAGES = 250
STEP_BYTES = 8 * MIB

_BUCKET_SHIFT = 12
_EVENT_TAGS = (b'"completed"', b'"removed"', b'"dead_lettered"', b'"redriven"')


async def replay_step(engine: Engine, queue: str, query: ReplayQuery, actor: str) -> ReplayStep:
    log = await QueueLog.of(engine, queue)
    target = log.queue if query.to is None else (await QueueLog.of(engine, query.to)).queue
    if query.cursor is None:
        return await _begin(log, query)
    after, last, until, start, run_id = log.read_cursor(query.cursor, 5)
    if not after <= last <= log.head or until > log.now + 86_400_000:
        raise InvalidArgument("the cursor is not one that this call returned")

    long_reads, cache_key = long_reads_of(engine), (log.stream, after, last)
    if (completed := long_reads.pop(cache_key)) is None:
        async with long_reads.slot():
            completed = await _completed_between(log, after, last)
    long_reads.put(cache_key, completed)

    first = bisect_left(completed, start)
    numbers = await _fitting_one_step(log, completed[first : first + STEP_MESSAGES])
    contents = await _contents(log, numbers)
    new_messages = _copies(log, contents, query.session_id, engine.now())
    for new_message in new_messages.values():
        _check_fit(new_message, target.name, target.settings)
    if new_messages and not query.dry_run:
        send = Send(
            list(new_messages.values()), relayed=True, request=Request(f"replay {run_id:x}", start)
        )
        await engine.queue(target.name, actor).run(send)
    messages = [
        Replayed(n, new_message.message_id, new_message.session_id)
        for n, new_message in new_messages.items()
    ]
    encrypted = sum(is_encrypted(contents[number].body) for number in new_messages)
    if first + len(numbers) == len(completed):
        return ReplayStep(messages, log.time_of(until), None, encrypted)
    cursor = log.cursor(after, last, until, numbers[-1] + 1, run_id)
    return ReplayStep(messages, log.time_of(until), cursor, encrypted)


async def read_sent(engine: Engine, queue: str, numbers: Sequence[int]) -> list[ReceivedMessage]:
    """One step's messages, for a client that must encrypt them again."""
    log = await QueueLog.of(engine, queue)
    if len(numbers) > STEP_MESSAGES or len(await _fitting_one_step(log, numbers)) < len(numbers):
        raise InvalidArgument("these messages are more than one step of a replay")
    # A session's state is stored under a number too, but has no message id.
    if unknown := set(numbers) - {
        n for n, id_ in (await log.message_ids(log.stream, numbers)).items() if id_
    }:
        raise MessageNotFound(f"the history of {queue!r} has no message {min(unknown)}")
    return [
        ReceivedMessage(
            content.body,
            content.message_id,
            content.session_id,
            content.correlation_id,
            content.content_type,
            content.subject,
            content.reply_to,
            content.properties,
            content.ttl_ms / 1000 if content.ttl_ms else None,
            None,
            None,
            sequence_number=number,
            delivery_count=0,
            enqueued_at=time_of(content.sent_at),
        )
        for number, content in (await _contents(log, numbers)).items()
    ]


async def _begin(log: QueueLog, query: ReplayQuery) -> ReplayStep:
    after = await log.position_before(query.since)
    until = log.now if query.until is None else max(0, min(log.ms_of(query.until), log.now))
    last = max(after, log.head if query.until is None else await log.position_at(until))
    cursor = log.cursor(after, last, until, query.from_sequence_number, secrets.randbits(63))
    return ReplayStep([], log.time_of(until), cursor)


async def _completed_between(log: QueueLog, after: int, last: int) -> Sequence[int]:
    """Ascending sequence numbers. Dead letters are left out, as completing one discards it."""
    replica = await log.replica_before(after, ("dead",))
    is_dead: dict[int, bool] = {}
    # Arrays take eight bytes a message. Small ones can be sorted without stalling the event loop.
    buckets: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def was_dead(sequence: int) -> bool:
        return is_dead.pop(sequence) if sequence in is_dead else bool(replica.state.find(sequence))

    async for row in log.rows(replica.head.position, last):
        for event in events_of(row) if any(tag in row.events for tag in _EVENT_TAGS) else ():
            if isinstance(event, ev.DeadLettered | ev.Redriven):
                is_dead.update(dict.fromkeys(event.sequences, isinstance(event, ev.DeadLettered)))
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


async def _fitting_one_step(log: QueueLog, numbers: Sequence[int]) -> Sequence[int]:
    sizes = {label.number: label.size for label in await log.store.read_labels(log.stream, numbers)}
    total = 0
    for count, number in enumerate(numbers):
        total += sizes.get(number, 0)
        if count and total > STEP_BYTES:
            return numbers[:count]
    return numbers


async def _contents(log: QueueLog, numbers: Sequence[int]) -> dict[int, Content]:
    """Erased messages are left out."""
    payloads = await read_payloads(log.store, log.stream, numbers)
    missing = [number for number in numbers if (number, 0) not in payloads]
    labels = await log.store.read_labels(log.stream, missing) if missing else []
    erased = {label.number for label in labels if not label.size}
    contents = {}
    for number in numbers:
        if number in erased:
            continue
        if (payload := payloads.get((number, 0))) is None:
            raise DataDamaged(
                f"the body of message {number} in queue {log.queue.name!r} is pruned or damaged"
            )
        contents[number] = decode_content(payload)
    return contents


def _copies(
    log: QueueLog, contents: dict[int, Content], session_id: str | None, now: int
) -> dict[int, NewMessage]:
    new_messages = {}
    for number, content in contents.items():
        if session_id is None or content.session_id == session_id:
            content.sent_at, content.scheduled_for, content.origin = now, 0, None
            new_messages[number] = encode_content(content, detect_duplicates=False)
            # Protocols measure properties differently, and this message fitted when first sent.
            limit = max(len(content.body), log.queue.settings.max_message_bytes)
            new_messages[number].size = min(new_messages[number].size, limit)
    return new_messages


def _check_fit(message: NewMessage, queue: str, settings: Settings) -> None:
    """Raise the errors that the send would, so that a dry run reports them too."""
    if settings.sessions and message.session_id is None:
        raise InvalidArgument(
            f"queue {queue!r} has sessions, and message {message.message_id!r} has no session_id"
        )
    if message.size > settings.max_message_bytes:
        raise MessageTooLarge(
            f"message {message.message_id!r} is {message.size:,} bytes; "
            f"the max_message_bytes of queue {queue!r} is {settings.max_message_bytes:,}"
        )
