"""Turns stored events into `HistoryEvent`s, one for each message that an event names.

Only the fields listed here are copied, so lock digests, salts, request slots and duplicate keys
never leave the log.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from queue_runtime._model.history import HistoryEvent
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.engine.persistence.log import events_of
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.publishes import copies_by_sequence, describe_publishes
from queue_runtime_broker.history.rule_text import action_text, filter_text
from queue_runtime_broker.history.transactions import describe_transactions
from queue_runtime_broker.store.protocol import LogRow
from queue_runtime_broker.times import time_of

_TYPES: dict[type[ev.Event], str] = {
    ev.Configured: "configured",
    ev.DuplicatesReset: "duplicates_reset",
    ev.Sent: "sent",
    ev.Suppressed: "duplicate",
    ev.Locked: "delivered",
    ev.Renewed: "renewed",
    ev.Completed: "completed",
    ev.Abandoned: "abandoned",
    ev.LockExpired: "lock_expired",
    ev.Released: "released",
    ev.Deferred: "deferred",
    ev.Activated: "activated",
    ev.TtlExtended: "ttl_extended",
    ev.Amended: "amended",
    ev.DeadLettered: "dead_lettered",
    ev.Redriven: "redriven",
    ev.Erased: "erased",
    ev.SessionErased: "session_erased",
    ev.SessionAccepted: "session_accepted",
    ev.SessionRenewed: "session_renewed",
    ev.SessionClosed: "session_closed",
    ev.SessionExpired: "session_expired",
    ev.SessionStateSet: "session_state_set",
    ev.TransactionCommitted: "transaction",
    ev.Published: "published",
    ev.SubscriptionSet: "subscription_set",
    ev.SubscriptionRemoved: "subscription_removed",
    ev.RuleSet: "rule_set",
    ev.RuleRemoved: "rule_removed",
}
_TOPIC_SETTINGS = ("ttl", "duplicate_window", "max_message_bytes", "max_messages", "max_bytes")
FINAL_TYPES = frozenset(
    ["completed", "consumed", "expired", "cancelled", "purged", "moved", "published", "erased"]
)
"""The event types after which a message is no longer in its queue."""


def history_events(
    row: LogRow,
    skew: int,
    sequences: Container[int] | None = None,
    session: str | None = None,
    queue: str = "",
) -> Iterator[HistoryEvent]:
    """The row's events. With `sequences`, only those about these messages or about `session`.

    `queue` is the row's own, since a transaction may name the same session in another queue.
    """
    everything = sequences is None
    events = events_of(row)
    for index, event in enumerate(events):
        if isinstance(event, ev.Sent):
            for sequence, message in enumerate(event.messages, event.first):
                in_session = session is not None and message.session == session
                if sequences is None or in_session or sequence in sequences:
                    yield _sent_event(row, skew, event, sequence, message)
        elif isinstance(event, ev.TransactionCommitted):
            # It is shown once, however many messages it has, because it lists them itself.
            own = [n for n in event.sequences if sequences is None or n in sequences]
            in_session = session is not None and any(
                (part.queue, part.session) == (queue, session) for part in event.parts
            )
            if everything or own or in_session:
                only = own[0] if len(set(own)) == 1 else None
                yield _history_event(row, skew, event, sequence_number=only)
        elif isinstance(event, ev.Published):
            own = [n for n in event.sequences if sequences is None or n in sequences]
            for sequence, copies in copies_by_sequence(event, own).items():
                details = {"copies": copies, "position": row.position}
                yield _history_event(row, skew, event, sequence_number=sequence, details=details)
        elif isinstance(event, ev.Erased) and event.outbox_rows:
            if everything:
                yield _history_event(row, skew, event, details={"outbox_rows": event.outbox_rows})
        elif isinstance(event, ev.MessageEvent):
            # A reason is stored as an amendment, which is not shown separately.
            if _is_dead_letter_reason(events, index) or _failures_at(events, index):
                continue
            with_reason = _failures_at(events, index + 1)
            for sequence in event.sequences:
                if sequences is None or sequence in sequences:
                    details = {"reason": None} if sequence in with_reason else {}
                    yield _history_event(
                        row, skew, event, sequence_number=sequence, details=details
                    )
        elif isinstance(event, ev.SessionEvent):
            if everything or event.session == session:
                yield _history_event(row, skew, event, session_id=event.session)
        elif everything and type(event) in _TYPES:
            yield _history_event(row, skew, event)


def _is_dead_letter_reason(events: Sequence[ev.Event], index: int) -> bool:
    match events[index : index + 2]:
        case [ev.Amended(), ev.DeadLettered(explained=True)]:
            return True
    return False


def _failures_at(events: Sequence[ev.Event], index: int) -> set[int]:
    """The messages whose failed delivery this event explains, if it is such an amendment."""
    match events[max(0, index - 1) : index + 1]:
        case [ev.Abandoned() as abandoned, ev.Amended() as amended]:
            if not _is_dead_letter_reason(events, index):
                return set(abandoned.sequences) & set(amended.sequences)
    return set()


def unread_details(event: HistoryEvent) -> list[str]:
    """The details that are stored with the body, and that only a message's own history reads."""
    return [name for name in ("reason", "description") if event.details.get(name, "") is None]


def _sent_event(
    row: LogRow, skew: int, event: ev.Sent, sequence: int, message: ev.SentMessage
) -> HistoryEvent:
    result = _history_event(row, skew, event, sequence_number=sequence, session_id=message.session)
    result.details["size"] = message.size
    if message.due:
        result.until = time_of(message.due - skew)
    if message.ttl:
        result.details["ttl"] = message.ttl / 1000
    if message.deliveries:
        result.details["delivery_count"] = message.deliveries
    return result


def _history_event(row: LogRow, skew: int, event: ev.Event, **subject: Any) -> HistoryEvent:
    protocol, _, access_key = event.by.partition(":")
    kind = event.cause if isinstance(event, ev.Removed) else _TYPES[type(event)]
    result = HistoryEvent(
        time_of(row.time - skew), kind, protocol or None, access_key or None, **subject
    )
    if until := getattr(event, "until", 0):
        result.until = time_of(until - skew)
    if isinstance(event, ev.DeadLettered):
        result.details["reason"] = event.reason
        if event.explained:
            result.details["description"] = None
        if event.halts:
            result.details["halts_session"] = True
    elif isinstance(event, ev.Removed) and event.to is not None:
        result.details["to"] = event.to
    elif isinstance(event, ev.TtlExtended) and event.ttl:
        result.details["ttl"] = event.ttl / 1000
    elif isinstance(event, ev.SessionStateSet):
        result.details["size"] = event.size if event.number else None
    elif isinstance(event, ev.TransactionCommitted):
        result.details = {"id": event.id, "parts": event.parts}
    elif isinstance(event, ev.Configured):
        result.details = asdict(event.settings.definition("queue"))
        del result.details["name"]
        if event.settings.is_topic:
            result.details = {name: result.details[name] for name in _TOPIC_SETTINGS}
    elif isinstance(event, ev.SubscriptionSet):
        result.details = {
            "subscription": event.subscription.name,
            "queue": event.subscription.queue,
        }
    elif isinstance(event, ev.SubscriptionRemoved):
        result.details = {"subscription": event.name}
    elif isinstance(event, ev.RuleSet):
        rule = event.rule
        result.details = {"subscription": event.subscription, "rule": rule.name}
        result.details |= {"filter": filter_text(rule), "action": action_text(rule)}
    elif isinstance(event, ev.RuleRemoved):
        result.details = {"subscription": event.subscription, "rule": event.name}
    return result


def pruned_event(log: QueueLog) -> HistoryEvent:
    """The event that opens a history whose earlier events have been pruned."""
    return HistoryEvent(log.time_of(log.earliest), "pruned")


class DeliveryCounter:
    """Adds a delivery count to each delivery, since the log does not store one."""

    def __init__(self) -> None:
        self._counts: dict[int | None, int] = {}
        self._dead: set[int | None] = set()
        self._imported: set[int | None] = set()
        """Messages just sent with a delivery count. Deferring one on arrival refunds nothing."""

    def count(self, event: HistoryEvent) -> None:
        sequence, kind, counts = event.sequence_number, event.type, self._counts
        just_sent = sequence in self._imported
        self._imported.discard(sequence)
        if kind in ("sent", "redriven"):
            counts[sequence] = event.details.get("delivery_count", 0)
            if counts[sequence]:
                self._imported.add(sequence)
            self._dead.discard(sequence)
        elif kind == "dead_lettered":
            counts.pop(sequence, None)
            self._dead.add(sequence)
        elif kind in FINAL_TYPES:
            counts.pop(sequence, None)
            if sequence in self._dead:
                self._dead.remove(sequence)
                event.details["dead_letter"] = True
        elif kind == "delivered" and sequence in self._dead:
            event.details["dead_letter"] = True
        elif kind == "delivered" and sequence in counts:
            event.details["delivery_count"] = counts[sequence] = counts[sequence] + 1
        elif kind in ("released", "deferred") and counts.get(sequence) and not just_sent:
            counts[sequence] -= 1


async def add_message_ids(
    log: QueueLog, events: list[HistoryEvent], *, explain: bool = False
) -> None:
    """Fill in message ids, which are stored with the bodies and not in the log.

    This also hides the queues that the reader may not know of, so every page needs it.
    """
    await describe_transactions(log, events)
    await describe_publishes(log, events, explain)
    numbers = {event.sequence_number for event in events if event.sequence_number}
    ids = await log.message_ids(log.stream, numbers)
    for event in events:
        event.message_id = ids.get(event.sequence_number or 0)
        for name in unread_details(event):
            del event.details[name]
