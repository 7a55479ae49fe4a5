"""Decisions that admit messages."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

from queue_runtime._model import limits, validation
from queue_runtime.errors import (
    InvalidArgument,
    MessageNotFound,
    MessageTooLarge,
    QueueFull,
)
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import (
    Actor,
    BodyWrite,
    CancelScheduled,
    Command,
    Decision,
    NewMessage,
    Send,
    SendFromOutbox,
    SendReply,
)
from queue_runtime_broker.core.decisions.guards import (
    LONGEST_MS,
    check_batch,
    check_sending,
    check_session_room,
    find_all,
)
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.settings import MAX_DUPLICATE_KEYS
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import DUPLICATE_RECORD, SCHEDULED, deadline_of
from queue_runtime_broker.core.tokens import name_digest, session_hash

_size = attrgetter("size")


@decides(Send)
@decides(SendFromOutbox)
def send(state: QueueState, command: Send, now: int, actor: Actor) -> Decision[list[SendReply]]:
    check_sending(state.settings)
    check_batch(command.new_messages, "messages", command.max_messages)
    if state.settings.topic and not command.relayed:
        raise InvalidArgument("a subscription gets its messages from its topic, so send to that")
    return admit_all(state, command.new_messages, now)


def admit_all(
    state: QueueState, new_messages: Sequence[NewMessage], now: int
) -> Decision[list[SendReply]]:
    first = sequence = state.totals.next_sequence
    admitted: list[ev.SentMessage] = []
    replies: list[SendReply] = []
    writes: list[BodyWrite] = []
    placements: list[ev.Event] = []
    new_keys: dict[bytes, tuple[int, int]] = {}
    # A new message must not overtake scheduled ones that are due and still await activation.
    behind_schedules = state.totals.statuses[SCHEDULED] and state.is_overdue(now)
    for new_message in new_messages:
        message = _admit(state, new_message, now)
        if behind_schedules and not (
            new_message.enqueued_at
            or new_message.deferred
            or new_message.dead_letter
            or message.rank
        ):
            message.due = message.due or now
        if message.duplicate_keys:
            if original := _original(
                state, message, len(new_message.duplicate_keys), new_keys, now
            ):
                replies.append(SendReply(original, True))
                continue
            for digest, _ in message.duplicate_keys:
                new_keys[digest] = sequence, message.enqueued_at or now
        admitted.append(message)
        replies.append(SendReply(sequence))
        writes.append(
            BodyWrite(
                sequence, 0, new_message.message_id, new_message.payload, new_message.payload_id
            )
        )
        if note := new_message.dead_letter:
            writes.append(BodyWrite(sequence, 1, None, note.payload))
            placements += ev.Amended([sequence]), ev.DeadLettered([sequence], note.reason, True)
        elif new_message.deferred:
            placements.append(ev.Deferred([sequence]))
        sequence += 1

    events: list[ev.Event] = []
    if admitted:
        _check_room(state, admitted, len(new_keys), now)
        events += ev.Sent(first, admitted), *placements
    if len(admitted) < len(replies):
        events.append(ev.Suppressed([reply.sequence for reply in replies if reply.duplicate]))
    return Decision(events, replies, writes)


def _admit(state: QueueState, new_message: NewMessage, now: int) -> ev.SentMessage:
    settings = state.settings
    if new_message.size > settings.max_message_bytes:
        raise MessageTooLarge(
            f"message {new_message.message_id!r} is {new_message.size:,} bytes; "
            f"the queue's max_message_bytes is {settings.max_message_bytes:,}"
        )
    message = ev.SentMessage(new_message.size)
    if settings.sessions:
        # A subscription dead-letters a copy that has no session, and a migration moves that too.
        if new_message.session_id is None and not new_message.dead_letter:
            raise InvalidArgument("this queue has sessions, so each message needs a session_id")
        message.session = new_message.session_id or ""
        if new_message.replaces and settings.halt_sessions:
            original = state.find(new_message.replaces)
            if original and original.dead and original.session == session_hash(message.session):
                message.rank = original.rank
    elif new_message.tenant:
        message.tenant = new_message.tenant
    if new_message.ttl_ms is not None or settings.ttl_ms:
        own = LONGEST_MS if new_message.ttl_ms is None else new_message.ttl_ms
        longest = LONGEST_MS if settings.ttl_ms is None else settings.ttl_ms
        message.ttl = max(1, min(own, longest, LONGEST_MS))
        message.inherits_ttl = new_message.ttl_ms is None
    if new_message.delay_ms or new_message.scheduled_for:
        due = new_message.scheduled_for or now + new_message.delay_ms
        if due > now + LONGEST_MS:
            raise InvalidArgument("a message can be scheduled at most 100 years ahead")
        message.due = due if due > now else 0
    if new_message.enqueued_at or new_message.deliveries:
        message.enqueued_at = max(0, min(new_message.enqueued_at, now))
        validation.whole_number(
            "deliveries used", new_message.deliveries, 0, limits.MAX_DELIVERY_COUNT
        )
        # Whatever it went through elsewhere, a live message gets one delivery here.
        most = None if new_message.dead_letter else settings.max_delivery_count
        message.deliveries = (
            new_message.deliveries if most is None else min(new_message.deliveries, most - 1)
        )
    if new_message.duplicate_keys or settings.duplicate_window_ms:
        message.duplicate_keys = _duplicate_keys(state, new_message)
    return message


def _duplicate_keys(state: QueueState, new_message: NewMessage) -> list[tuple[bytes, int]]:
    epoch = state.totals.duplicate_epoch
    keys = []
    for key, own_window in new_message.duplicate_keys:
        keys.append((_key_digest(state, key), max(0, min(own_window, LONGEST_MS))))
    if new_message.detect_duplicates and (window := state.settings.duplicate_window_ms):
        keys.append((name_digest(f"id {epoch}", new_message.message_id), window))
    return keys


def _key_digest(state: QueueState, key: str) -> bytes:
    return name_digest(f"key {state.totals.duplicate_epoch}", key)


class FindByKeys(Command[list[int]]):
    """Replies with the sequence number that each duplicate key was sent with, or zero."""

    keys: Sequence[str]


@decides(FindByKeys)
def find_by_keys(
    state: QueueState, command: FindByKeys, now: int, actor: Actor
) -> Decision[list[int]]:
    check_batch(command.keys, "sequence numbers")
    records = [state.duplicate_keys.get(_key_digest(state, key)) for key in command.keys]
    return Decision([], [DUPLICATE_RECORD.unpack(one)[2] if one else 0 for one in records])


def _original(
    state: QueueState,
    message: ev.SentMessage,
    own_keys: int,
    batch: dict[bytes, tuple[int, int]],
    now: int,
) -> int:
    """The sequence number of the message that this one repeats, or zero."""
    for index, (digest, window) in enumerate(message.duplicate_keys):
        if digest in batch:
            sequence, enqueued_at = batch[digest]
        elif known := state.duplicate_keys.get(digest):
            _, until, sequence, enqueued_at = DUPLICATE_RECORD.unpack(known)
            if until <= now:
                continue
        else:
            continue
        # Migrated messages with one id are duplicates only if they were first sent close together.
        by_id = index == own_keys and message.enqueued_at
        if not by_id or abs(message.enqueued_at - enqueued_at) < window:
            return sequence
    return 0


def _check_room(state: QueueState, admitted: list[ev.SentMessage], new_keys: int, now: int) -> None:
    settings = state.settings
    size = sum(map(_size, admitted))
    if size > limits.MAX_BATCH_BYTES:
        raise MessageTooLarge(
            f"the batch is {size:,} bytes; the limit is {limits.MAX_BATCH_BYTES:,}"
        )
    if state.message_count() + len(admitted) > settings.max_messages:
        raise QueueFull(
            f"the queue would pass its max_messages of {settings.max_messages:,}, "
            "which counts dead letters too"
        )
    if settings.max_bytes is not None and state.totals.size + size > settings.max_bytes:
        raise QueueFull(f"the queue would pass its max_bytes of {settings.max_bytes:,}")
    if settings.sessions:
        check_session_room(state, [message.session or "" for message in admitted])
    if new_keys and (over := state.duplicate_keys.count + new_keys - MAX_DUPLICATE_KEYS) > 0:
        excess = min(new_keys, over)
        oldest = islice(state.duplicate_expiry.scan(), excess)
        if sum(deadline_of(record) <= now for record in oldest) < excess:
            raise QueueFull(
                f"the queue remembers {MAX_DUPLICATE_KEYS:,} ids for duplicate detection, "
                "which is the limit; shorten its duplicate_window"
            )


@decides(CancelScheduled)
def cancel_scheduled(
    state: QueueState, command: CancelScheduled, now: int, actor: Actor
) -> Decision[None]:
    found = find_all(state, command.sequences)
    for sequence, entry in found.items():
        if entry is None or entry.status != SCHEDULED:
            raise MessageNotFound(f"no scheduled message has the sequence number {sequence}")
    return Decision([ev.Removed(list(found), "cancelled")], None)
