"""One message's history. The log's marks index it, so the cost does not grow with the log."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from queue_runtime._model import properties
from queue_runtime._model.history import HistoryEvent, HistoryPage
from queue_runtime_broker.engine.content import decode_amendment, decode_failure
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.log import mark_of
from queue_runtime_broker.history.events import (
    DeliveryCounter,
    add_message_ids,
    history_events,
    pruned_event,
    unread_details,
)
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.publishes import add_sources

MAX_SENDS = 100
"""If more messages than this share an id, only the latest are shown."""
PAGE_EVENTS = 2_000
PAGE_ROWS = 20_000
RENEWAL_BYTES = 16 * 1024 * 1024
"""How much of the log is scanned for a session's renewals, which have no marks."""

_ROWS_AT_ONCE = 200

PositionedEvents = list[tuple[int, HistoryEvent]]
"""Events, each with the position of its row."""


async def message_page(log: QueueLog, sequences: Sequence[int], after: int) -> HistoryPage:
    found, last = await _marked_events(log, sequences, after)
    found += await _session_renewals(log, found, last)
    events = [event for _, event in sorted(found, key=lambda pair: pair[0])]
    sent = {event.sequence_number: event for event in events if event.type == "sent"}
    deliveries = DeliveryCounter()
    for event in events:
        deliveries.count(event)
        if send := sent.get(event.sequence_number):
            event.session_id = send.session_id
    for sequence in filter(None, sent):
        await _add_amendments(log, sequence, [e for e in events if e.sequence_number == sequence])
    await add_message_ids(log, events, explain=True)
    await add_sources(log, events)
    if after == log.base > 0 and last == log.head and len(sent) < len(sequences):
        events.insert(0, pruned_event(log))
    return HistoryPage(events, log.cursor(last), last < log.head)


async def _marked_events(
    log: QueueLog, sequences: Sequence[int], after: int
) -> tuple[PositionedEvents, int]:
    """The events, and the position up to which they are complete."""
    by_mark: dict[int, set[int]] = defaultdict(set)
    for sequence in sequences:
        by_mark[mark_of(sequence)].add(sequence)
    found: PositionedEvents = []
    last = log.head
    for mark, wanted in by_mark.items():
        more, last = await _events_with_mark(log, mark, wanted, after, last, len(by_mark))
        found += more
    return [pair for pair in found if pair[0] <= last], last


async def _events_with_mark(
    log: QueueLog, mark: int, wanted: set[int], after: int, last: int, mark_count: int
) -> tuple[PositionedEvents, int]:
    # Rows are searched as bytes before decoding. A send lists only its first sequence number.
    patterns = [b'"sent"', *(b"%d" % sequence for sequence in wanted)]
    found: PositionedEvents = []
    pacer = Pacer()
    for _ in range(max(1, PAGE_ROWS // _ROWS_AT_ONCE // mark_count)):
        rows = await log.store.read_marked(log.stream, mark, after + 1, _ROWS_AT_ONCE)
        for row in rows:
            if row.position > last:
                return found, last
            after = row.position
            if any(pattern in row.events for pattern in patterns):
                found += ((after, event) for event in history_events(row, log.skew, wanted))
                if len(found) * mark_count >= PAGE_EVENTS:
                    return found, after
                await pacer.throttle()
        if len(rows) < _ROWS_AT_ONCE:
            return found, last
    return found, after


async def _session_renewals(log: QueueLog, found: PositionedEvents, last: int) -> PositionedEvents:
    """A message delivered in a session stays locked by the renewals of that session."""
    sessions = {e.sequence_number: e.session_id for _, e in found if e.type == "sent"}
    held: dict[int | None, int] = {}
    spans = []
    for position, event in found:
        sequence = event.sequence_number
        if event.type == "delivered" and event.until is None:
            held[sequence] = position
        elif sequence in held and event.type not in ("duplicate", "amended"):
            spans.append((sequence, held.pop(sequence), position - 1))
    spans += ((sequence, position, last) for sequence, position in held.items())

    renewals: PositionedEvents = []
    budget = RENEWAL_BYTES
    for sequence, start, end in spans:
        if (session := sessions.get(sequence)) is None:
            continue
        encoded_id = msgspec.json.encode(session)
        async for row in log.rows(start, end):
            if (budget := budget - len(row.events)) < 0:
                return renewals
            if b'"session_renewed"' in row.events and encoded_id in row.events:
                events = history_events(row, log.skew, (), session)
                renewals += ((row.position, e) for e in events if e.type == "session_renewed")
    return renewals


async def _add_amendments(log: QueueLog, sequence: int, events: list[HistoryEvent]) -> None:
    """Full reasons, descriptions and changed properties are stored as revisions of the body."""
    amending = [e for e in events if e.type == "amended" or unread_details(e)]
    if not amending:
        return
    payloads = await read_payloads(log.store, log.stream, [sequence])
    for revision, event in enumerate(amending, 1):
        if (payload := payloads.get((sequence, revision))) is None:
            continue
        if event.type == "abandoned":
            event.details["reason"] = decode_failure(payload)
        changed, reason, description = decode_amendment(payload)
        if changed:
            event.details["properties"] = properties.to_json(changed)
        if event.type == "dead_lettered":
            event.details |= {"reason": reason or "", "description": description}
